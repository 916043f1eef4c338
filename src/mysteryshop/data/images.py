"""Labelled images, held as one tensor of bytes."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from mysteryshop.files import digest_of
from mysteryshop.train_script import to_floats as to_floats
from mysteryshop.train_script import trim as trim

Shape = tuple[int, int, int]  # channels, height, width
Box = tuple[int, int, int, int]  # top, left, bottom, right; the last two exclusive

_VALUES_PER_BATCH = 800_000  # about 250 images at 32 px: activations then stay in the CPU's cache
_GPU_BYTES_PER_VALUE = 6000  # of an input: enough for the backward pass of a wide ResNet


@dataclass(frozen=True, eq=False)
class Images:
    """`pixels` is uint8 [N, H, W, C], perhaps memory-mapped; `labels` is int64 [N] and indexes `classes`.

    `pixels` has a `margin` on every side for random crops to reach into. `shape`, `floats` and `batches` leave it out.
    """

    pixels: Tensor = field(repr=False)
    labels: Tensor = field(repr=False)
    classes: tuple[str, ...]
    margin: int = 0

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def shape(self) -> Shape:
        _, height, width, channels = self.pixels.shape
        return channels, height - 2 * self.margin, width - 2 * self.margin

    @cached_property
    def digest(self) -> str:
        """Identifies the pixels, labels and class names, however they were stored."""
        content = hashlib.sha256(self.pixels.contiguous().numpy().data)
        content.update(self.labels.contiguous().numpy().data)
        return digest_of(content.hexdigest(), self.shape, self.classes)

    def __getstate__(self) -> dict[str, object]:
        # A pickled slice would otherwise carry the whole tensor that it was cut from.
        is_slice = self.pixels.untyped_storage().nbytes() > self.pixels.nbytes
        return vars(self) | {"pixels": self.pixels.clone() if is_slice else self.pixels}

    def select(self, index: Tensor | slice) -> Self:
        return type(self)(self.pixels[index], self.labels[index], self.classes, self.margin)

    def floats(self, index: Tensor | slice = slice(None)) -> Tensor:
        return to_floats(trim(self.pixels[index], self.margin))

    def batches(self, index: Tensor | None = None) -> Iterator[Tensor]:
        """The images, or those at `index`, as floats a few at a time."""
        for part in (torch.arange(len(self)) if index is None else index).split(batch_size_for(self.shape)):
            yield self.floats(part)


def with_margin(shape: Shape, margin: int) -> Shape:
    return shape[0], shape[1] + 2 * margin, shape[2] + 2 * margin


def to_pixels(images: Tensor) -> Tensor:
    return images.mul(255).round_().clamp_(0, 255).byte().permute(0, 2, 3, 1).contiguous()


def batch_size_for(shape: Shape, device: torch.device | None = None) -> int:
    values = 3 * shape[1] * shape[2]
    size = max(8, _VALUES_PER_BATCH // values)
    if device is None or device.type != "cuda":
        return size
    return max(size, torch.cuda.get_device_properties(device).total_memory // (_GPU_BYTES_PER_VALUE * values))
