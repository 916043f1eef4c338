"""NumPy archives, read an image at a time so that they need not fit in memory."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from mysteryshop.data.arrays import array_split
from mysteryshop.data.classes import parse_labels
from mysteryshop.data.splits import SPLIT_NAMES, Column, Request, Split, reading
from mysteryshop.errors import DataError, suggest

_WORDS = {
    "image": {"x", "image", "images", "img", "imgs", "data"},
    "label": {"y", "label", "labels", "target", "targets"},
}
_CLASS_NAMES = ("classes", "class_names")


def open_npz(path: Path, request: Request) -> Split:
    with reading(f"{path} as an .npz archive"), ZipFile(path) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist()]
        image_name = _choose_array(names, "image", request, path)
        label_name = _choose_array(names, "label", request, path)
        listed = [] if request.label else [name for name in _CLASS_NAMES if name in names]  # they name the usual labels
        classes = _load(archive, listed[0]).astype(str).ravel().tolist() if listed else None
        labels = parse_labels(_load(archive, label_name), f"{path} ({image_name}, {label_name})", classes)
        with archive.open(f"{image_name}.npy") as member:
            shape, _, _ = _header(member)
    return array_split(lambda: _rows(path, image_name), shape, labels)


def _choose_array(names: list[str], content: Column, request: Request, path: Path) -> str:
    """Names such as x, x_train and train_images are made of a word for the content, and perhaps one for the split."""
    given, key = request.column(content), request.key(content)
    if given is not None and given in names and request.role in ("outside", "any"):
        return given  # only here may the name fix the split: train and test share one key
    splits = {word for name in names for word in _words(name) if word in SPLIT_NAMES}
    split = {request.open_split(splits, str, path)} if splits else set()
    wanted = [_words(word).difference(SPLIT_NAMES) | split for word in ([given] if given else _WORDS[content])]
    matches = [name for name in names if _words(name) in wanted]
    if given and not matches:
        raise DataError(f"{path} has no array '{given}' (set by '{key}'). {suggest(given, names)}")
    if len(matches) != 1:
        raise DataError(f"{path}: set '{key}' to the array that holds each {content}, one of: {', '.join(names)}.")
    return matches[0]


def _words(name: str) -> set[str]:
    return set(re.split(r"[_\-. ]", name.lower()))


def _rows(path: Path, name: str) -> Iterator[NDArray[Any]]:
    with reading(f"{path} as an .npz archive"), ZipFile(path) as archive, archive.open(f"{name}.npy") as member:
        shape, fortran_order, dtype = _header(member)
        if fortran_order:  # each image is spread through the whole array
            yield from _load(archive, name)
            return
        for _ in range(shape[0]):
            yield np.frombuffer(member.read(math.prod(shape[1:]) * dtype.itemsize), dtype).reshape(shape[1:])


def _load(archive: ZipFile, name: str) -> NDArray[Any]:
    with archive.open(f"{name}.npy") as member:
        _header(member)
        member.seek(0)
        return npy.read_array(member, allow_pickle=False)


def _header(member: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    read = npy.read_array_header_1_0 if npy.read_magic(member) == (1, 0) else npy.read_array_header_2_0
    shape, fortran_order, dtype = read(member)
    if dtype.hasobject:
        raise ValueError(f"{member.name} holds pickled objects, which are never loaded; save numbers or text instead")
    if not shape:
        raise ValueError(f"{member.name} holds a single value, not one per image")
    return shape, fortran_order, dtype
