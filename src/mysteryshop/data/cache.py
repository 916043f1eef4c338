"""Decoded images on disk, mapped into memory.

An entry is one file: the pixels, the labels, a JSON record, and that record's length in eight bytes. The record comes
last because it holds the digest, which is known only once everything has been decoded.
"""

import atexit
import errno
import json
import math
import os
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, SupportsIndex

import numpy as np
import torch
from numpy.typing import NDArray
from platformdirs import user_cache_path

from mysteryshop.data.images import Images, Shape, content_digest, with_margin
from mysteryshop.errors import DataError
from mysteryshop.files import PARTIAL_SUFFIX, atomic_path, digest_of
from mysteryshop.progress import console

_VERSION = 1  # raise it when the same source would decode to other pixels, labels or classes
_SECOND = 10**9


@dataclass(frozen=True)
class Decoding:
    """Images on their way into the cache: `pictures` yields an [H, W, C] array for each label."""

    pictures: Iterable[NDArray[np.uint8]]
    labels: NDArray[np.int64]
    classes: tuple[str, ...]
    shape: Shape
    margin: int = 0


@dataclass(frozen=True, eq=False)
class MappedImages(Images):
    """Pickles as the name of its file, so workers share the pages. A selection has no file, and pickles by value."""

    file: Path | None = field(default=None, init=False)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        return (map_images, (self.file,)) if self.file else super().__reduce_ex__(protocol)


def cache_folder() -> Path:
    chosen = os.environ.get("MYSTERYSHOP_CACHE")
    return Path(chosen).expanduser().absolute() if chosen else user_cache_path("mysteryshop")


def stamp_files(files: Iterable[str | Path]) -> str:
    """Changes when any of the files does. The change time is included because, unlike mtime, it cannot be put back."""
    try:
        states = [(os.fspath(file), os.stat(file)) for file in files]  # noqa: PTH116 (a Path each doubles the time)
    except OSError as error:
        raise DataError(f"Cannot read {error.filename}: {error.strerror}.") from error
    # A second write within one tick of the file system's clock would leave the same stamp, so let the tick pass.
    newest = max((state.st_ctime_ns for _, state in states), default=0)
    tick = _SECOND // 50 if newest % _SECOND else 2 * _SECOND
    if 0 <= (age := time.time_ns() - newest) < tick:
        time.sleep((tick - age) / _SECOND)
    return digest_of([(name, state.st_size, state.st_mtime_ns, state.st_ctime_ns) for name, state in states])


def cached_json(key: object, compute: Callable[[], object]) -> Any:
    def write(path: Path) -> None:
        path.write_text(json.dumps(compute()))

    return _entry(key, lambda path: json.loads(path.read_bytes()), write)


def cached_images(key: object, decode: Callable[[], Decoding]) -> Images:
    images: Images = _entry(key, map_images, lambda path: _write_images(decode(), path))
    return images


def map_images(path: Path) -> MappedImages:
    try:
        content = np.memmap(path, np.uint8, mode="c")  # a stray write then harms neither the file nor the process
    except OSError as error:
        if error.errno != errno.ENOMEM:  # the system grants no more copy-on-write pages than it has memory
            raise
        content = np.memmap(path, np.uint8, mode="r")
    length = int.from_bytes(content[-8:].tobytes(), "little")
    record = json.loads(content[-8 - min(length, 2**26) : -8].tobytes())
    end = math.prod(record["dimensions"])
    labels = np.frombuffer(content[end : -8 - length], np.int64).reshape(record["dimensions"][0]).copy()
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch has no read-only tensors
        pixels = torch.from_numpy(content[:end].reshape(record["dimensions"]))
    images = MappedImages(pixels, torch.from_numpy(labels), tuple(record["classes"]), record.get("margin", 0))
    vars(images).update(file=path, digest=record["digest"])
    return images


def _write_images(decoding: Decoding, path: Path) -> None:
    channels, height, width = with_margin(decoding.shape, decoding.margin)
    dimensions = [len(decoding.labels), height, width, channels]
    needed, free = math.prod(dimensions), shutil.disk_usage(path.parent).free
    if needed > free:
        raise DataError(
            f"{dimensions[0]:,} images of {height}×{width} need {needed / 1e9:.1f} GB in {path.parent}, which has "
            f"{free / 1e9:.1f} GB free. Set a smaller 'size', or set MYSTERYSHOP_CACHE to another folder."
        )
    with path.open("wb") as file:

        def written() -> Iterator[memoryview]:
            for part in (decoding.pictures, [decoding.labels]):
                for array in part:
                    block = np.ascontiguousarray(array).data
                    file.write(block)
                    yield block

        digest = content_digest(written(), decoding.shape, decoding.classes)
        fields = {"dimensions": dimensions, "classes": decoding.classes, "digest": digest, "margin": decoding.margin}
        record = json.dumps(fields).encode()
        file.write(record + len(record).to_bytes(8, "little"))


def _entry(key: object, read: Callable[[Path], Any], write: Callable[[Path], None]) -> Any:
    name = Path("data", digest_of(_VERSION, key), "entry")
    path = cache_folder() / name
    if (found := _try_reading(path, read)) is not None:
        return found
    from filelock import FileLock

    if not _make_writable(path.parent):
        path = _temporary_cache(cache_folder()) / name
        path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(path.with_name("lock")):  # of several processes, one decodes and the others wait for it
            if (found := _try_reading(path, read)) is not None:
                return found
            for abandoned in path.parent.glob(f".*{PARTIAL_SUFFIX}"):
                abandoned.unlink()
            with atomic_path(path) as scratch:
                write(scratch)
            return read(path)
    except OSError as error:
        raise DataError(f"Cannot write to {path.parent}: {error}. Set MYSTERYSHOP_CACHE to another folder.") from error


def _try_reading(path: Path, read: Callable[[Path], Any]) -> Any:
    try:
        return read(path)
    except (OSError, ValueError):  # absent or damaged: either way it is made again
        return None


def _make_writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(folder, os.W_OK)


@cache
def _temporary_cache(instead_of: Path) -> Path:
    console.print(
        f"Cannot write to {instead_of}, so images are decoded at every run. Set MYSTERYSHOP_CACHE to keep them."
    )
    folder = tempfile.mkdtemp(prefix="mysteryshop-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
