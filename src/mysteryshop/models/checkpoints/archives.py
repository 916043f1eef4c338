"""The entries of folders, zips and tars. Archives are unpacked in memory, so nothing is ever written."""

import bz2
import gzip
import io
import lzma
import re
import stat
import tarfile
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO, Any, Self

from mysteryshop.errors import ModelError
from mysteryshop.models.checkpoints.formats import HEAD_BYTES, Format, excerpt, identify
from mysteryshop.models.checkpoints.limits import MAX_NAME_LENGTH, MEBIBYTE, Allowance, Limits

DECOMPRESSORS: dict[Format, Callable[..., Any]] = {Format.GZIP: gzip.open, Format.BZIP2: bz2.open, Format.XZ: lzma.open}

_MAX_TAR_HEADER_BYTES = 4096
# What tools keep for themselves. Any other hidden file may be a model.
_LITTER = re.compile(
    r"(^|/)(\.(git|dvc|venv|cache/huggingface|ipynb_checkpoints|DS_Store|_[^/]*)|__MACOSX|__pycache__)(/|$)"
)


@dataclass(frozen=True)
class Entry:
    """A file that has not been read yet."""

    size: int
    open: Callable[[], IO[bytes]]

    @classmethod
    def on_disk(cls, path: Path) -> Self:
        return cls(path.stat().st_size, lambda: path.open("rb"))

    def format(self) -> Format:
        with self.open() as stream:
            return identify(stream.read(HEAD_BYTES))

    def read(self, allowance: Allowance) -> bytes:
        allowance.spend(self.size)
        with self.open() as stream:
            return stream.read(self.size)  # without a size, a zip that understates it would be inflated whole


def folder_entries(folder: Path, limits: Limits) -> dict[str, Entry]:
    """Links to files are followed, as the Hugging Face cache is made of them. Links to folders must stay inside."""
    entries, waiting = {}, [folder]
    while waiting:
        for path in waiting.pop().iterdir():
            limits.entries.spend(1)
            if _LITTER.search(name := path.relative_to(folder).as_posix()):
                continue
            if path.is_file():
                entries[name] = Entry.on_disk(path)
            elif path.is_dir() and not path.is_symlink():
                waiting.append(path)
            elif path.is_dir() and not path.resolve().is_relative_to(folder.resolve()):
                raise ModelError(f"'{excerpt(path.name)}' is a link to another folder, which may hold another model.")
            elif not path.is_dir():  # on another machine, or later, it may lead to a model or a configuration
                raise ModelError(f"'{excerpt(name)}' is a broken link or a special file. Restore it, or remove it.")
    return entries


def open_zip(content: bytes, limits: Limits) -> zipfile.ZipFile:
    limits.entries.spend(content.count(b"PK\x01\x02"))  # counted first: opening a zip lists every entry
    archive = zipfile.ZipFile(io.BytesIO(content))
    for entry in archive.infolist():
        if entry.flag_bits & 1:
            raise ModelError("The zip is encrypted. Unpack it first.")
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # the others inflate without bound
            raise ModelError("The zip uses a compression other than deflate. Unpack it first.")
    return archive


def zip_entries(archive: zipfile.ZipFile) -> dict[str, Entry]:
    for link in (entry for entry in archive.infolist() if stat.S_ISLNK(entry.external_attr >> 16)):
        raise _not_a_plain_file(link.filename)
    files = (entry for entry in archive.infolist() if not entry.is_dir())
    return _by_name((entry.filename, Entry(entry.file_size, partial(archive.open, entry))) for entry in files)


def tar_entries(content: bytes, limits: Limits) -> dict[str, Entry]:
    files, links = [], {}
    archive: Any = tarfile.TarFile(fileobj=io.BytesIO(content), tarinfo=_ShortHeader)
    for entry in archive:
        limits.entries.spend(1)
        if entry.islnk() or entry.issym():
            start = PurePosixPath(entry.name).parent if entry.issym() else PurePosixPath()
            links[entry.name] = str(start / entry.linkname)
        elif entry.isfile() and not entry.issparse():
            if not 0 <= entry.size <= len(content) - entry.offset_data:
                raise ModelError(f"The archive is truncated: it ends inside '{excerpt(entry.name)}'.")
            files.append((entry.name, Entry(entry.size, partial(archive.extractfile, entry))))
        elif not entry.isdir():
            raise _not_a_plain_file(entry.name)
    entries = _by_name(files)
    for name, target in links.items():  # timm's trainer gives its best and last checkpoints a second name
        if target in entries:
            files.append((name, entries[target]))
        elif not _LITTER.search(str(inside_path(name))):
            raise _not_a_plain_file(name)
    return _by_name(files)


def decompress(content: bytes, kind: Format, limits: Limits) -> bytes:
    unpacked = io.BytesIO()
    with DECOMPRESSORS[kind](io.BytesIO(content)) as stream:
        while chunk := stream.read(MEBIBYTE):
            limits.unpacked.spend(len(chunk))
            unpacked.write(chunk)
    return unpacked.getvalue()


def inside_path(name: str) -> PurePosixPath:
    """An entry's or a shard's name, which must stay inside its folder on every system."""
    path = PurePosixPath(name.replace("\\", "/"))
    if len(name) > MAX_NAME_LENGTH:
        raise ModelError(f"The path '{excerpt(name)}' is longer than {MAX_NAME_LENGTH} characters.")
    if PureWindowsPath(name).anchor or ".." in path.parts:
        raise ModelError(f"The path '{excerpt(name)}' leaves the delivery's folder.")
    return path


def _by_name(files: Iterable[tuple[str, Entry]]) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for name, entry in files:
        path = inside_path(name)
        if str(path) in entries:  # programs disagree on which copy counts
            raise ModelError(f"The archive holds '{excerpt(path)}' twice.")
        if not _LITTER.search(str(path)):
            entries[str(path)] = entry
    return entries


def _not_a_plain_file(name: str) -> ModelError:
    return ModelError(f"The archive's entry '{excerpt(name)}' is a link or a special file, not a plain file.")


class _ShortHeader(tarfile.TarInfo):
    """Python before 3.11.10 takes quadratic time over a long extended header."""

    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> Self:
        header = super().frombuf(buf, encoding, errors)
        if not header.isfile() and not 0 <= header.size <= _MAX_TAR_HEADER_BYTES:
            raise ModelError(f"The archive has a header of more than {_MAX_TAR_HEADER_BYTES} bytes.")
        return header
