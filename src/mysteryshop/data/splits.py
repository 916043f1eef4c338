"""What every reader gives: labels at once, and pictures one by one when asked."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from mysteryshop.data.classes import Labels
from mysteryshop.errors import DataError

Role = Literal["train", "test", "outside", "any"]
Column = Literal["image", "label"]
Pixels = NDArray[np.uint8]  # [H, W, C], with 1 or 3 channels, or 4 when the last is opacity

_TRAIN = ("train", "training")
_TEST = ("test", "testing", "validation", "valid", "val")
SPLIT_NAMES = (*_TRAIN, *_TEST, "outside")
_PREFERRED: dict[Role, tuple[str, ...]] = {"train": _TRAIN, "test": _TEST, "outside": ("outside", *_TRAIN, *_TEST)}


class Encoded(NamedTuple):
    """An image file, and what to call it in an error."""

    name: str
    content: bytes | Path


Picture = Encoded | Pixels


@dataclass(frozen=True)
class Request:
    """What is wanted from a source that may hold several splits and columns."""

    role: Role
    label: str | None = None
    image: str | None = None

    def column(self, column: Column) -> str | None:
        return self.label if column == "label" else self.image

    def key(self, column: Column) -> str:
        """The task file's key that chooses this column."""
        return f"outside_{column}" if self.role == "outside" else column

    def pick_split(self, present: Collection[str], source: object) -> str:
        by_name = {name.lower(): name for name in present}
        if self.role == "any" and len(present) == 1:
            return next(iter(present))
        for name in _PREFERRED.get(self.role, ()):
            if name in by_name:
                return by_name[name]
        listed = ", ".join(sorted(present))
        if self.role == "any":
            raise DataError(f"{source} holds several splits ({listed}). Name one, or read it with gather_data.")
        raise DataError(f"{source} has no split to serve as '{self.role}', only: {listed}.")


@dataclass(frozen=True)
class Split:
    """`pictures()` starts again at each call. `pixels` is the same images, if they are already one tensor of bytes."""

    labels: Labels
    pictures: Callable[[], Iterator[Picture]]
    pixels: Tensor | None = None


@dataclass(frozen=True)
class Source:
    """A split that is opened only if the cache lacks it. `stamp` changes when it does; without one it is not cached."""

    name: str
    open: Callable[[], Split]
    stamp: str | None = None

    @cached_property
    def split(self) -> Split:
        return self.open()
