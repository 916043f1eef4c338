"""Every group of tensors in a delivery, be it a file, an archive, a folder or a set of shards."""

import hashlib
import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from posixpath import basename, dirname, join
from typing import Any

import safetensors.torch
from torch import Tensor

from mysteryshop.errors import ModelError
from mysteryshop.files import digest_of
from mysteryshop.models.checkpoints import archives
from mysteryshop.models.checkpoints.archives import Entry
from mysteryshop.models.checkpoints.configs import ADAPTER_CONFIG, CONFIG, PROCESSOR_CONFIGS
from mysteryshop.models.checkpoints.formats import Format, NotWeights, excerpt, identify, identify_zip
from mysteryshop.models.checkpoints.limits import MAX_ARCHIVE_NESTING, MAX_DESCRIPTION_BYTES, MEBIBYTE, Limits
from mysteryshop.models.checkpoints.pickles import PickleReader
from mysteryshop.models.checkpoints.pytorch_files import Group, groups_in, load_zip_format

_READABLE = {Format.SAFETENSORS, Format.PYTORCH_LEGACY, Format.PICKLE, Format.ZIP, Format.TAR, *archives.DECOMPRESSORS}
_CONFIGS = (CONFIG, ADAPTER_CONFIG, *PROCESSOR_CONFIGS)
_INDEX = re.compile(r"(.*\.(?:safetensors|bin))\.index(\.\w+)?\.json")
_RESUME_POINT = re.compile(r"(.*?)(?<![^/])checkpoint-\d+/")  # where transformers' Trainer keeps earlier steps
_MODEL_NAMES = re.compile(
    r"(?i).*\.(safetensors|p(t|th|tl|te|t2|b)|bin|ckpt|th|onnx|ort|h5|keras|tflite|msgpack|gguf|engine|plan|trt|mlmodel"
    r"|pdparams|pdmodel|caffemodel|distcp|hef|rknn|dlc|mnn|data-\d+-of-\d+)"
    r"|\.?(best_|final_)?(model|weights|model_weights)\.(npz|npy|pkl|pickle|joblib)"
)


class Contents:
    """`choose` may name a file or a folder within it, and the others are then left unread."""

    def __init__(self, path: Path, limits: Limits, choose: str | None, whole: bool) -> None:
        self.limits, self.choose = limits, choose
        self.whole = whole  # whether a model that cannot be read is an error, even beside one that can
        self.configs: dict[str, Any] = {}  # by their paths
        self.code: dict[str, bytes] = {}  # likewise
        self._digests: dict[str, str] = {}  # of the very bytes that were parsed, for the files on disk
        with explaining("unreadable"):
            if path.is_dir():
                self.groups = self._entries(archives.folder_entries(path, limits), "", depth=0)
            elif not path.is_file():
                raise ModelError("It is not a plain file or a folder." if path.exists() else "There is no such file.")
            elif _INDEX.fullmatch(path.name):
                self.groups = [Group(self._shards(path.name, archives.folder_entries(path.parent, limits), depth=0)[0])]
            else:
                self.groups = self._file("", Entry.on_disk(path), depth=0)
        self.sha256 = self._digests.get("") or digest_of(self._digests)

    def _file(self, place: str, entry: Entry, depth: int) -> list[Group]:
        if (kind := entry.format()) not in _READABLE:
            raise NotWeights(kind)
        return self._content(self._read(place, entry, depth), place, depth)

    def _entries(self, entries: dict[str, Entry], place: str, depth: int) -> list[Group]:
        groups: list[Group] = []
        names = self._in_use(entries, place)
        for index in list(filter(_INDEX.fullmatch, names)):
            tensors, shards = self._shards(index, entries, depth)
            groups.append(Group(tensors, join(place, _INDEX.sub(r"\1\2", index))))
            names = [name for name in names if name != index and name not in shards]
        unread: list[str] = []
        for name in names:
            try:
                if basename(name) in _CONFIGS:
                    if isinstance(config := self._json(name, entries[name], depth, "configuration"), dict):
                        self.configs[join(place, name)] = config
                elif name.endswith(".py"):
                    self.code[join(place, name)] = self._read(name, entries[name], depth)
                else:
                    groups += self._file(join(place, name), entries[name], depth)
            except NotWeights as error:
                if error.kind.may_hold_a_model or _MODEL_NAMES.fullmatch(basename(name)):
                    unread.append(f"{excerpt(name)}: {error}")
            except ModelError as error:
                several = " If it holds many checkpoints, name one with --weights NAME." if groups else ""
                raise ModelError(f"{excerpt(name)}: {error}{several if 'far beyond' in str(error) else ''}") from error
        if unread and (self.whole or not groups):
            advice = " It might be used in place of the weights beside it; if not, name those with --weights NAME."
            raise ModelError(unread[0] + (advice if groups else ""))
        return groups

    def _in_use(self, entries: dict[str, Entry], place: str) -> list[str]:
        """The files that a loader might open."""
        names = sorted(entries)
        weights = [name for name in names if _INDEX.fullmatch(name) or entries[name].format() in _READABLE]
        paths = {name: "/" + join(place, _INDEX.sub(r"\1\2", name)) + "/" for name in weights}
        choice = f"/{self.choose}/" if self.choose else "//"
        chosen = [name for name, path in paths.items() if path.startswith(choice) or choice.startswith(path)]
        chosen = chosen or [name for name, path in paths.items() if choice in path]
        folders = set(map(dirname, chosen))
        if chosen and not any(join(folder, ADAPTER_CONFIG) in entries for folder in folders):
            beside = (name for name in names if dirname(name) in folders)
            return chosen + [name for name in beside if basename(name) in _CONFIGS or name.endswith(".py")]
        # `from_pretrained` looks no deeper than a folder that has a configuration and weights.
        final = {dirname(name) for name in weights if re.match(r"(pytorch_|adapter_)?model\W", basename(name))}
        final &= {dirname(name) for name in names if basename(name) in (CONFIG, ADAPTER_CONFIG)}
        earlier = {name: found[1].rstrip("/") for name in names if (found := _RESUME_POINT.match(name))}
        return [name for name in names if earlier.get(name) not in final or dirname(name) in folders]

    def _shards(self, index: str, entries: dict[str, Entry], depth: int) -> tuple[dict[str, Tensor], set[str]]:
        with explaining("a damaged shard index"):
            listed = set(self._json(index, entries[index], depth, "shard index")["weight_map"].values())
            self.limits.entries.spend(len(listed))
            shards = {str(PurePosixPath(index).parent / archives.inside_path(name)) for name in listed}
        tensors: dict[str, Tensor] = {}
        for shard in sorted(shards):
            if shard not in entries:
                raise ModelError(f"The shard '{excerpt(shard)}' is missing.")
            try:
                parts = self._file(shard, entries[shard], depth)
            except ModelError as error:
                raise ModelError(f"{excerpt(shard)}: {error}") from error
            for part in parts:
                if part.key or part.module or part.file != shard:
                    raise ModelError(f"The shard '{excerpt(shard)}' is not a plain dictionary of tensors.")
                if repeated := tensors.keys() & part.tensors.keys():
                    raise ModelError(f"The tensor '{excerpt(min(repeated))}' is in two shards.")
                tensors |= part.tensors
        return tensors, shards

    def _json(self, name: str, entry: Entry, depth: int, purpose: str) -> Any:
        _check_description(purpose, entry.size)
        with explaining(f"a damaged {purpose}"):
            return json.loads(self._read(name, entry, depth))

    def _read(self, name: str, entry: Entry, depth: int) -> bytes:
        content = entry.read(self.limits.unpacked if depth else self.limits.read)
        if not depth:
            self._digests[name] = hashlib.sha256(content).hexdigest()
        return content

    def _content(self, content: bytes, place: str, depth: int) -> list[Group]:
        if depth > MAX_ARCHIVE_NESTING:
            raise ModelError(f"Its archives are nested more than {MAX_ARCHIVE_NESTING} deep.")
        kind, limits = identify(content), self.limits
        with explaining(f"truncated or damaged, although it starts like {kind.description}"):
            if kind is Format.SAFETENSORS:
                header_size = int.from_bytes(content[:8], "little")
                _check_description("header", header_size)
                limits.steps.spend(header_size // 16)
                return [Group(safetensors.torch.load(content), place)]
            if kind is Format.PYTORCH_LEGACY:
                return groups_in(PickleReader(limits).load_legacy(content), place, limits)
            if kind is Format.PICKLE:  # without weights or calls, it is only a history, a list of classes or such
                groups = groups_in((reader := PickleReader(limits)).load(io.BytesIO(content)), place, limits)
                if reader.has_tensors or any(group.has_layers for group in groups):
                    raise ModelError(str(NotWeights(kind)))
            if kind is Format.ZIP:
                archive = archives.open_zip(content, limits)
                kind = identify_zip(archive.namelist())
                if kind is Format.PYTORCH:
                    return groups_in(load_zip_format(content, archive, limits), place, limits)
                if kind is Format.ZIP:
                    return self._entries(archives.zip_entries(archive), place, depth + 1)
            if kind in archives.DECOMPRESSORS:  # a compressed tar counts as one archive
                content = archives.decompress(content, kind, limits)
                return self._content(content, place, depth + (identify(content) is not Format.TAR))
            if kind is Format.TAR:
                return self._entries(archives.tar_entries(content, limits), place, depth + 1)
        raise NotWeights(kind)


def _check_description(purpose: str, size: int) -> None:
    if size > MAX_DESCRIPTION_BYTES:
        raise ModelError(f"It declares a {purpose} of more than {MAX_DESCRIPTION_BYTES // MEBIBYTE} MiB.")


@contextmanager
def explaining(condition: str) -> Iterator[None]:
    """Parsers that are given hostile bytes raise errors of every type."""
    try:
        yield
    except ModelError:
        raise
    except Exception as error:
        detail = excerpt(str(error).partition("\n")[0])
        raise ModelError(f"It is {condition} ({type(error).__name__}: {detail}).") from error
