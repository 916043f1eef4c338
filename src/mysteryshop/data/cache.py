"""Decoded images on disk, mapped into memory. An entry is a folder: `pixels.npy`, and the rest in `record.json`."""

import atexit
import errno
import json
import math
import os
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import IO, Any, SupportsIndex, TypeVar

import numpy as np
import torch
from numpy.lib import format as npy
from numpy.typing import NDArray
from platformdirs import user_cache_path

from mysteryshop.data.images import Images
from mysteryshop.errors import DataError
from mysteryshop.files import PARTIAL_SUFFIX, atomic_path, digest_of, write_atomically
from mysteryshop.progress import console

_VERSION = 3  # raise it when the same source would decode to other pixels, labels or classes
_SECOND = 10**9

T = TypeVar("T")


@dataclass(frozen=True)
class Decoding:
    """Images on their way into the cache: `pictures` yields an array of `layout` for each label."""

    pictures: Iterable[NDArray[np.uint8]]
    labels: NDArray[np.int64]
    classes: tuple[str, ...]
    layout: tuple[int, int, int]  # height and width with the margin, then channels
    margin: int


@dataclass(frozen=True, eq=False)
class MappedImages(Images):
    """Pickles as the name of its entry, so workers share the pages. A selection has none, and pickles by value."""

    entry: Path | None = field(default=None, init=False)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        return (_map_images, (self.entry,)) if self.entry else super().__reduce_ex__(protocol)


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
    return digest_of([(name, one.st_ino, one.st_size, one.st_mtime_ns, one.st_ctime_ns) for name, one in states])


def cached_json(key: object, compute: Callable[[], object]) -> Any:
    return _entry(key, _read_record, lambda entry: _write_record(entry, compute()))


def cached_images(key: object, decode: Callable[[], Decoding]) -> Images:
    def read(entry: Path) -> Images:
        images = _map_images(entry)
        if vars(images).pop("digest") != images.digest:  # which is now computed from the pixels as they are
            raise ValueError("The pixels are damaged.")
        return images

    return _entry(key, read, lambda entry: _write_images(entry, decode()))


def write_npy(file: IO[bytes], dimensions: tuple[int, ...], pictures: Iterable[NDArray[np.uint8]]) -> None:
    """A picture at a time, because they need not fit in memory."""
    npy.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": dimensions})
    file.writelines(picture.tobytes() for picture in pictures)


def _read_record(entry: Path) -> Any:
    record, digest = json.loads((entry / "record.json").read_bytes())
    if digest_of(record) != digest:
        raise ValueError("The record is damaged.")
    return record


def _write_record(entry: Path, record: object) -> Any:
    write_atomically(entry / "record.json", json.dumps([record, digest_of(record)]))
    return _read_record(entry)


def _map_images(entry: Path, record: dict[str, Any] | None = None) -> MappedImages:
    record = record or _read_record(entry)
    try:
        content = np.load(entry / "pixels.npy", mmap_mode="c")  # a stray write then harms neither file nor process
    except OSError as error:
        if error.errno != errno.ENOMEM:  # the system grants no more copy-on-write pages than it has memory
            raise
        content = np.load(entry / "pixels.npy", mmap_mode="r")
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch has no read-only tensors
        pixels = torch.from_numpy(content)
    images = MappedImages(pixels, torch.tensor(record["labels"]), tuple(record["classes"]), record["margin"])
    vars(images).update(entry=entry, digest=record.get("digest") or images.digest)
    return images


def _write_images(entry: Path, decoding: Decoding) -> Images:
    count, height, width, _ = dimensions = (len(decoding.labels), *decoding.layout)
    needed, free = math.prod(dimensions), shutil.disk_usage(entry).free
    if needed > free:
        raise DataError(
            f"{count:,} images of {height}×{width} need {needed / 1e9:.1f} GB in {entry}, which has "
            f"{free / 1e9:.1f} GB free. Set a smaller 'size', or set MYSTERYSHOP_CACHE to another folder."
        )
    with atomic_path(entry / "pixels.npy") as scratch, scratch.open("wb") as file:
        write_npy(file, dimensions, decoding.pictures)
    record = {"labels": decoding.labels.tolist(), "classes": decoding.classes, "margin": decoding.margin}
    images = _map_images(entry, record)
    _write_record(entry, record | {"digest": images.digest})  # last, because it marks the entry as complete
    return images


def _entry(key: object, read: Callable[[Path], T], write: Callable[[Path], T]) -> T:
    name = Path("data", digest_of(_VERSION, key))
    entry = cache_folder() / name
    with suppress(Exception):  # absent, or damaged in any of the ways that JSON and NumPy report: it is made again
        return read(entry)
    from filelock import FileLock

    if not _make_writable(entry):
        entry = _temporary_cache(cache_folder()) / name
        entry.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(entry / "lock"):  # of several processes, one decodes and the others wait for it
            with suppress(Exception):
                return read(entry)
            for abandoned in entry.glob(f".*{PARTIAL_SUFFIX}"):
                abandoned.unlink()
            return write(entry)
    except OSError as error:
        raise DataError(f"Cannot write to {entry}: {error}. Set MYSTERYSHOP_CACHE to another folder.") from error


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
