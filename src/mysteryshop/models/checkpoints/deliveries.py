"""Every group of tensors in a delivery, be it a file, an archive, a folder or a set of shards."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import safetensors.torch
from torch import Tensor

from mysteryshop.errors import ModelError
from mysteryshop.files import digest_of
from mysteryshop.models.checkpoints import archives, pytorch_files
from mysteryshop.models.checkpoints.archives import Member
from mysteryshop.models.checkpoints.formats import (
    GRAPHS,
    HEAD_BYTES,
    Format,
    NotWeights,
    excerpt,
    identify,
    identify_zip,
)
from mysteryshop.models.checkpoints.limits import MAX_ARCHIVE_NESTING, MAX_DESCRIPTION_BYTES, MEBIBYTE, Limits
from mysteryshop.models.checkpoints.pytorch_files import Groups

INDEX_SUFFIXES = (".safetensors.index.json", ".bin.index.json")

_READABLE = {Format.SAFETENSORS, Format.PYTORCH_LEGACY, Format.ZIP, Format.TAR, *archives.DECOMPRESSORS}
_WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".th")


def read_delivery(path: Path, limits: Limits) -> tuple[Groups, str]:
    """The groups, and the SHA-256 of the file or a digest of the files that were read."""
    reader = _Reader(limits)
    with _explaining("unreadable"):
        if path.is_dir():
            groups = reader.members(archives.folder_members(path, limits), depth=0)
        elif not path.is_file():
            raise ModelError("It is not a plain file or a folder." if path.exists() else "There is no such file.")
        elif path.name.endswith(INDEX_SUFFIXES):
            groups = [("", reader.shards(path.name, archives.folder_members(path.parent, limits), depth=0)[0])]
        else:
            return reader.file("", Member.on_disk(path), depth=0), reader.digests[""]
    return groups, digest_of(reader.digests)


class _Reader:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.digests: dict[str, str] = {}  # of the very bytes that were parsed, for the files on disk

    def file(self, name: str, member: Member, depth: int) -> Groups:
        if (kind := member.format()) not in _READABLE:
            raise NotWeights(kind)
        return self._content(self._read(name, member, depth), depth)

    def members(self, members: dict[str, Member], depth: int) -> Groups:
        groups: Groups = []
        unread = dict(sorted(members.items()))
        for index in [name for name in unread if name.endswith(INDEX_SUFFIXES)]:
            tensors, shards = self.shards(index, members, depth)
            groups.append((excerpt(index.removesuffix(".index.json")), tensors))
            unread = {name: member for name, member in unread.items() if name != index and name not in shards}
        likely_meant: list[str] = []
        for name, member in unread.items():
            try:
                found = self.file(name, member, depth)
            except ModelError as error:
                if not isinstance(error, NotWeights) or _cannot_be_ignored(name, error.kind):
                    raise ModelError(f"{excerpt(name)}: {error}") from error
                if error.kind in GRAPHS or name.endswith(_WEIGHT_SUFFIXES):
                    likely_meant.append(f"{excerpt(name)}: {error}")
            else:
                groups += [(f"{excerpt(name)}/{where}".rstrip("/"), tensors) for where, tensors in found]
        if not groups and likely_meant:
            raise ModelError(likely_meant[0])
        return groups

    def shards(self, index: str, members: dict[str, Member], depth: int) -> tuple[dict[str, Tensor], set[str]]:
        if members[index].size > MAX_DESCRIPTION_BYTES:
            raise ModelError(f"{excerpt(index)} is larger than {MAX_DESCRIPTION_BYTES // MEBIBYTE} MiB.")
        with _explaining("a damaged shard index"):
            listed = set(json.loads(self._read(index, members[index], depth))["weight_map"].values())
            self.limits.entries.spend(len(listed))
            shards = {str(PurePosixPath(index).parent / archives.inside_path(name)) for name in listed}
        tensors: dict[str, Tensor] = {}
        for shard in sorted(shards):
            if shard not in members:
                raise ModelError(f"The shard '{excerpt(shard)}' is missing.")
            try:
                parts = self.file(shard, members[shard], depth)
            except ModelError as error:
                raise ModelError(f"{excerpt(shard)}: {error}") from error
            for _, part in parts:
                if repeated := tensors.keys() & part.keys():
                    raise ModelError(f"The tensor '{excerpt(min(repeated))}' is in two shards.")
                tensors |= part
        return tensors, shards

    def _read(self, name: str, member: Member, depth: int) -> bytes:
        if depth:
            return member.read(self.limits.unpacked)
        content = member.read(self.limits.read)
        self.digests[name] = hashlib.sha256(content).hexdigest()
        return content

    def _content(self, content: bytes, depth: int) -> Groups:
        kind = identify(content[:HEAD_BYTES])
        with _explaining(f"truncated or damaged, although it starts like {kind.value}"):
            if kind is Format.SAFETENSORS:
                return [("", self._safetensors(content))]
            if kind is Format.PYTORCH_LEGACY:
                return pytorch_files.read_legacy_format(content, self.limits)
            if kind is Format.ZIP:
                archive = archives.open_zip(content, self.limits)
                kind = identify_zip(archive.namelist())
                if kind is Format.PYTORCH:
                    return pytorch_files.read_zip_format(content, archive, self.limits)
                if kind is Format.ZIP:
                    return self.members(archives.zip_members(archive), _deeper(depth))
            if kind in archives.DECOMPRESSORS:
                content = archives.decompress(content, kind, self.limits)
                if (kind := identify(content[:HEAD_BYTES])) is not Format.TAR:
                    return self._content(content, _deeper(depth))
            if kind is Format.TAR:
                return self.members(archives.tar_members(content, self.limits), _deeper(depth))
        raise NotWeights(kind)

    def _safetensors(self, content: bytes) -> dict[str, Tensor]:
        header_size = int.from_bytes(content[:8], "little")
        if header_size > MAX_DESCRIPTION_BYTES:
            raise ModelError(f"It declares a header of more than {MAX_DESCRIPTION_BYTES // MEBIBYTE} MiB.")
        self.limits.steps.spend(header_size // 16)
        return safetensors.torch.load(content)


def _cannot_be_ignored(name: str, kind: Format) -> bool:
    """Whoever uses the delivery might load this file in place of the weights that were examined."""
    exported_or_unfetched = kind in GRAPHS or kind is Format.LFS_POINTER
    return kind is Format.PICKLE or (name.endswith(_WEIGHT_SUFFIXES) and not exported_or_unfetched)


def _deeper(depth: int) -> int:
    if depth >= MAX_ARCHIVE_NESTING:
        raise ModelError(f"Its archives are nested more than {MAX_ARCHIVE_NESTING} deep.")
    return depth + 1


@contextmanager
def _explaining(condition: str) -> Iterator[None]:
    """Parsers that are given hostile bytes raise errors of every type."""
    try:
        yield
    except ModelError:
        raise
    except Exception as error:
        # PyTorch's own message advises turning the restricted loader off; the fault itself is its context.
        fault = error.__context__ if "weights_only" in str(error) and error.__context__ else error
        detail = excerpt(str(fault).partition("\n")[0])
        raise ModelError(f"It is {condition} ({type(fault).__name__}: {detail}).") from error
