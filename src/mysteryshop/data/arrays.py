"""Images as arrays: which axis is which, and which value is white."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mysteryshop.data.classes import Labels
from mysteryshop.data.splits import Pixels, Split
from mysteryshop.errors import DataError

_SLACK = 0.002  # rounding may overshoot the range by about half a grey level
_DARKEST_BYTES = 32  # if no value reaches this, the images are on some other scale than 0–255


def white_of(arrays: Iterable[NDArray[Any]], source: str) -> int:
    """The value of white that all of `arrays` share. A guess would change every result, so doubt is an error."""
    low, high, sixteen_bits = np.inf, -np.inf, False
    for array in arrays:
        if array.dtype == np.uint8 and array.max() > 1:  # binarised images are bytes too
            return 255
        if array.dtype.kind not in "biuf":
            raise DataError(f"{source}: pixels must be numbers, not {array.dtype}.")
        low, high = np.minimum(low, float(array.min())), np.maximum(high, float(array.max()))
        sixteen_bits = array.dtype.kind == "u" and array.dtype.itemsize == 2
    white = deep_white(high) if sixteen_bits and high > 255 else 255 if high >= _DARKEST_BYTES else 1
    _check_range(low, high, white, source)
    return white


def to_bytes(array: NDArray[Any], white: int, source: str) -> Pixels:
    if array.dtype == np.uint8 and white > 1:
        return array
    values = array.astype(np.float32)
    _check_range(values.min(), values.max(), white, source)
    pixels: Pixels = np.rint(values * (255 / white)).clip(0, 255).astype(np.uint8)
    return pixels


def _check_range(low: float, high: float, white: int, source: str) -> None:
    if not (low >= -_SLACK * white and high <= (1 + _SLACK) * white):  # NaN fails too
        raise DataError(
            f"{source}: pixel values run from {low:.3g} to {high:.3g}, so they are neither in [0, 1] nor "
            f"0–{max(255, white)}. "
            "Give the images as they were before any normalisation, and set 'mean' and 'std' for the model."
        )


def deep_white(peak: float) -> int:
    """The value of white in images of more than 8 bits, whose sensor may have filled only the lower ones."""
    bits = int(peak).bit_length()
    return (1 << (16 if 14 <= bits <= 16 else max(8, bits + bits % 2))) - 1


def channel_axis(shape: tuple[int, ...], source: str) -> int | None:
    """Which axis of one image holds its channels, if any does."""
    if len(shape) == 2 and all(shape):
        return None
    if len(shape) == 3 and all(shape):
        for counts in ((1, 3), (4,)):
            axes = [axis for axis in (0, 2) if shape[axis] in counts]
            if len(axes) == 1:
                return axes[0]
            if axes:
                raise DataError(f"{source}: in images of shape {list(shape)}, the channels could be first or last.")
    raise DataError(
        f"{source}: each image has the shape {list(shape)}, but must be [height, width], or have 1, 3 or 4 channels "
        "before or after those."
    )


def channels_last(image: NDArray[Any], axis: int | None) -> NDArray[Any]:
    return image[..., None] if axis is None else image.transpose(1, 2, 0) if axis == 0 else image


def array_split(images: Callable[[], Iterator[NDArray[Any]]], shape: tuple[int, ...], labels: Labels) -> Split:
    """`images()` yields the rows of an array of this shape."""
    axis = channel_axis(shape[1:], labels.source)
    if shape[0] != len(labels):
        raise DataError(f"{labels.source} has {shape[0]} images but {len(labels)} labels.")
    white = white_of(images(), labels.source)
    if white > 255:  # scaled when decoded, by a depth that the splits share
        return Split(labels, lambda: (channels_last(image, axis) for image in images()))
    return Split(labels, lambda: (channels_last(to_bytes(image, white, labels.source), axis) for image in images()))
