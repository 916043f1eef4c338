"""What every reader gives: labels at once, and pictures one by one when asked."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from mysteryshop.data.classes import Labels, Unlabelled
from mysteryshop.errors import DataError

Role = Literal["train", "test", "outside", "any"]
Column = Literal["image", "label"]
Pixels = NDArray[np.uint8]  # [H, W, C], with 1 or 3 channels, or 4 when the last is opacity

T = TypeVar("T")

TRAIN_NAMES = ("train", "training", "trainval")
_TEST = ("test", "testing", "validation", "valid", "val")
SPLIT_NAMES = (*TRAIN_NAMES, *_TEST, "outside")
_PREFERRED: dict[Role, tuple[str, ...]] = {
    "train": TRAIN_NAMES,
    "test": _TEST,
    "outside": ("outside", *TRAIN_NAMES, *_TEST),
}
_HELD_OUT = re.compile(r"h[eo]ld[\W_]?out|eval(uation)?|dev")
_TRUTHS = {"0": False, "1": True, "false": False, "true": True, "no": False, "yes": True}


class SeveralSplits(DataError):
    """One set of images was asked of a source that holds more."""


@contextmanager
def reading(what: object) -> Iterator[None]:
    """Pillow, Arrow, zipfile and NumPy each have many kinds of exception for a damaged file."""
    try:
        yield
    except DataError:
        raise
    except Exception as error:
        raise DataError(f"Cannot read {what}: {error}") from error


def split_word(name: str) -> str | None:
    """Which split a name such as Final_Test, val2017 or trainLabels speaks of."""
    return next((word for word in reversed(_words(name)) if word in SPLIT_NAMES), None)


def marked_splits(column: str, cells: Sequence[object], table: object) -> list[str] | None:
    """Each row's split, if this column says so: by names such as PublicTest, or as `is_valid` does."""
    name, values = "_".join(_words(column)), {cell: str(cell) for cell in set(cells)}
    flag = re.fullmatch(r"is_(train|test|val|holdout)[a-z]*(_[a-z]+)?", name)
    if flag and all(value.lower() in _TRUTHS for value in values.values()):
        sides = ("test", "train") if flag[1] == "train" else ("train", "test")
        names = {cell: sides[_TRUTHS[value.lower()]] for cell, value in values.items()}
    else:
        names = {cell: re.sub("(?<=[a-z])(?=[A-Z])", "_", value).lower() for cell, value in values.items()}
        if any(split_word(value) in TRAIN_NAMES for value in names.values()):
            names = {cell: "test" if _HELD_OUT.fullmatch(value) else value for cell, value in names.items()}
    if all(map(split_word, names.values())):
        return [names[cell] for cell in cells]
    if name in ("split", "partition") and len(values) > 1:
        raise DataError(f"{table}: write 'train', 'validation' or 'test' in each row of '{column}', or remove it.")
    return None


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


class Encoded(NamedTuple):
    """An image file, and what to call it in an error."""

    name: str
    content: bytes | Path


Picture = Encoded | Pixels  # or, before it is decoded, an array of 16 bits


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

    def open_split(self, present: Collection[str], read: Callable[[str], T], source: object) -> T:
        """`read` the split that serves this request best, passing over test splits that have no labels."""
        listed, found, unlabelled = ", ".join(sorted(present)), [], []
        for names in [[name] for name in present] if self.role == "any" else self._ranked(present):
            if len(names) > 1:
                raise DataError(f"Any of {', '.join(names)} in {source} could serve as '{self.role}'. Name one.")
            try:
                found.append(read(names[0]))
            except Unlabelled as error:
                if split_word(names[0]) in TRAIN_NAMES:
                    raise
                unlabelled.append(error)
            if len(found) > 1:
                raise SeveralSplits(f"{source} holds several splits ({listed}). Name one, or read it with gather_data.")
            if found and self.role != "any":
                break
        if found:
            return found[0]
        if unlabelled:
            raise unlabelled[0]
        raise DataError(f"{source} has no split to serve as '{self.role}', only: {listed}.")

    def _ranked(self, present: Collection[str]) -> Iterator[list[str]]:
        """The usual names come before their look-alikes, such as test_corrupted."""
        for meaning in (lambda name: name.rpartition("/")[2].lower(), split_word):
            for word in _PREFERRED[self.role]:
                if names := [name for name in sorted(present) if meaning(name) == word]:
                    yield names


@dataclass(frozen=True)
class Split:
    """`pictures()` starts again at each call. `pixels` is the same images, if they are already one tensor of bytes."""

    labels: Labels
    pictures: Callable[[], Iterator[Picture]]
    pixels: Tensor | None = None


@dataclass(frozen=True)
class Source:
    """A split that is opened only if the cache lacks it. `stamp` changes when it does; without one it is not cached.

    `doubt` says why it may not be what the user means. That stops a new task from being drafted, but no written one.
    """

    name: str
    open: Callable[[], Split]
    stamp: str | None = None
    doubt: str | None = None

    @cached_property
    def split(self) -> Split:
        return self.open()
