"""Data as a notebook holds it: tensors, arrays and `Dataset` objects."""

import os
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, IterableDataset, Subset

from mysteryshop.data.arrays import array_split, channel_axis, channels_last, to_bytes, white_of
from mysteryshop.data.classes import parse_labels
from mysteryshop.data.images import Images
from mysteryshop.data.sources import find_source, hugging_face_source
from mysteryshop.data.splits import Picture, Request, Source, Split
from mysteryshop.errors import DataError
from mysteryshop.progress import track

_ITEMS_FOR_SCALE = 64


def object_source(data: Any, request: Request, size: tuple[int, int] | None) -> Source:
    if isinstance(data, str | os.PathLike):
        return find_source(os.fspath(data), Path.cwd(), request)
    name = "the data" if request.role == "any" else f"the {request.role} data"
    return Source(name, lambda: _open(data, name, request, size))


def _open(data: Any, name: str, request: Request, size: tuple[int, int] | None) -> Split:
    if isinstance(data, Images):
        labels = parse_labels(data.labels.numpy(), name, data.classes)
        return Split(labels, lambda: iter(data.pixels.numpy()), data.pixels)
    if isinstance(data, DataLoader):
        raise DataError(f"Give the DataLoader's dataset as {name}, or a Subset of it, instead of the DataLoader.")
    if hasattr(data, "with_format"):  # a Hugging Face data set, recognised without importing the package
        if not hasattr(data, "num_rows"):
            raise DataError(f"A streaming data set cannot serve as {name}. Load it with streaming=False.")
        return hugging_face_source(data, name, request).split
    if isinstance(data, tuple | list) and len(data) == 2 and not isinstance(data[0], tuple):
        images, targets = data
        if isinstance(images, np.ndarray | torch.Tensor):
            array = _as_array(images)
            return array_split(lambda: iter(array), array.shape, parse_labels(_as_array(targets), name))
        if len(images) != len(targets):
            raise DataError(f"{name} has {len(images)} images but {len(targets)} labels.")
        data = list(zip(images, targets, strict=True))
    if isinstance(data, np.ndarray | torch.Tensor | dict) or not (
        isinstance(data, Iterable) or hasattr(data, "__getitem__")
    ):
        raise DataError(
            f"Cannot read a {type(data).__name__} as {name}. Give a path, a Dataset or a pair (images, labels)."
        )
    return _read_items(data, name, size)


def _read_items(dataset: Any, name: str, size: tuple[int, int] | None) -> Split:
    """One pass only: a data set may shuffle or augment, so a second could pair other images with these labels."""
    from PIL import Image

    from mysteryshop.data.decoding import common_white, render

    items = _pairs(dataset, name)
    first = list(islice(items, _ITEMS_FOR_SCALE))
    arrays = [_as_array(image) for image, _ in first if not isinstance(image, Image.Image)]
    array_white = white_of(arrays, name) if arrays else 1
    picture_white = common_white(image for image, _ in first if isinstance(image, Image.Image))
    pictures: list[Picture] = []
    labels: list[object] = []
    for image, label in chain(first, items):
        if not isinstance(image, Image.Image):
            array, where = _as_array(image), f"{name}, image {len(labels)}"
            image = channels_last(to_bytes(array, array_white, where), channel_axis(array.shape, where))
        pictures.append(render(image, size, None, picture_white))
        labels.append(_as_array(label).tolist())
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return Split(parse_labels(labels, name, getattr(dataset, "classes", None)), lambda: iter(pictures))


def _pairs(dataset: Any, name: str) -> Iterator[tuple[Any, Any]]:
    items: Iterable[Any] = dataset
    if hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset):
        items = (dataset[index] for index in track(range(len(dataset)), f"Reading {name}", len(dataset)))
    for item in items:
        if not isinstance(item, tuple | list) or len(item) < 2:
            raise DataError(f"Each item of {name} must be a pair (image, label), not a {type(item).__name__}.")
        yield item[0], item[1]


def _as_array(values: Any) -> NDArray[Any]:
    if isinstance(values, torch.Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    return np.asarray(values)
