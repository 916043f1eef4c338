"""Labels as sources hold them, and the one class list that a task's splits share."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mysteryshop.errors import DataError, suggest

MAX_CLASSES = 100_000
_WRAPPING = " []()'\""  # of a list that was written as text


class Unlabelled(DataError):
    """A split has no labels at all, as a contest's test images have none, so another may serve in its place."""


@dataclass(frozen=True)
class Labels:
    """One split's labels. `values` index `names`, or are bare numbers when the source names no classes.

    With `codes`, such numbers need not count from 0: people number classes from 1, or by a catalogue.
    With `text`, the names are what the cells held, and no list declares them to be classes.
    """

    source: str
    values: NDArray[np.int64]
    names: tuple[str, ...] | None
    codes: bool = False
    text: bool = False

    def __len__(self) -> int:
        return len(self.values)

    @property
    def used(self) -> list[int]:
        return [int(value) for value in np.unique(self.values)]

    def name(self, value: int) -> str:
        return str(value) if self.names is None else self.names[value]


def parse_labels(column: NDArray[Any] | Sequence[object], source: str, names: Sequence[str] | None = None) -> Labels:
    """Labels from whole numbers, one-hot rows or text, flat or as one column."""
    if not len(column):
        raise DataError(f"{source} holds no images.")
    try:
        values = np.asarray(column.tolist() if isinstance(column, np.ndarray) and column.dtype == object else column)
    except ValueError:
        raise DataError(f"{source}: each image needs exactly one label, but the labels differ in length.") from None
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if all(value in (None, -1, "") for value in values.flat):
        raise Unlabelled(f"{source} has no labels: each is blank or -1.")
    if is_text := values.ndim == 1 and values.dtype.kind in "US":
        text = np.char.decode(values, errors="replace") if values.dtype.kind == "S" else values
        found, values = np.unique(text, return_inverse=True)
        names = found.tolist()
    if values.ndim == 2 and np.isin(values, (0, 1)).all() and (values.sum(axis=1) == 1).all():
        values = values.argmax(axis=1)
    if values.ndim != 1:
        raise DataError(f"{source}: labels of shape {list(values.shape)} are neither one per image nor one-hot.")
    if values.dtype.kind not in "biuf":
        raise DataError(f"{source}: every image needs a label that is a number or text; some are missing or neither.")
    limit = MAX_CLASSES if names is None else len(names)
    numbers = values.astype(np.float64)
    wrong = np.flatnonzero(~((numbers >= 0) & (numbers < limit) & (numbers == numbers.round())))
    if len(wrong):
        raise DataError(
            f"{source}: image {wrong[0]} has the label {values[wrong[0]]}, not a class index from 0 to {limit - 1}."
        )
    return Labels(source, values.astype(np.int64), None if names is None else _distinct(_composed(names)), text=is_text)


@dataclass(frozen=True)
class ClassList:
    """With `numbers_are_names`, a bare label 7 means the class called '7'; otherwise the class at index 7."""

    names: tuple[str, ...]
    numbers_are_names: bool

    def index(self, labels: Labels) -> NDArray[np.int64]:
        """A split's labels as indices into this list."""
        used = labels.used
        if labels.names is None and not self.numbers_are_names:
            if used[-1] >= len(self.names):
                raise DataError(
                    f"{labels.source} has the label {used[-1]}, but the task has {len(self.names)} classes. "
                    "List them all in 'classes'."
                )
            return labels.values
        positions = {name: position for position, name in enumerate(_composed(self.names))}
        if labels.names is None:
            positions = {_unpadded(name): position for name, position in positions.items()} | positions
        table = np.zeros(used[-1] + 1, np.int64)
        for value in used:
            name = labels.name(value)
            if name not in positions:
                raise DataError(
                    f"{labels.source} has the class '{name}', but 'classes' does not. {suggest(name, positions)}"
                )
            table[value] = positions[name]
        return table[labels.values]


def shared_classes(splits: Sequence[Labels], given: tuple[str, ...] | None) -> ClassList:
    numbers = {value for labels in splits if labels.names is None for value in labels.used}
    codes = any(labels.codes for labels in splits) and (0 not in numbers or max(numbers) >= 2 * len(numbers))
    names = given or _merge(splits) or tuple(map(str, sorted(numbers) if codes else range(max(numbers) + 1)))
    for labels in splits:
        if labels.text and not given:
            _refuse_several(labels, names)
    return ClassList(names, numbers_are_names=set(map(str, numbers)) <= set(map(_unpadded, names)))


def groups_in(labels: Labels) -> ClassList:
    """The groups of an outside set. Those without images are left out, as they can be neither planted nor probed."""
    return ClassList(tuple(dict.fromkeys(map(labels.name, labels.used))), numbers_are_names=True)


def _refuse_several(labels: Labels, classes: Sequence[str]) -> None:
    """A cell lists labels if each of its parts is a class too. 'hot dog' beside 'dog' is just a name."""
    known = {name.strip(_WRAPPING) for name in classes}
    for name, separator in product(labels.names or (), ("[;,|/+]", r"[;,|/+\s]")):
        parts = {part.strip(_WRAPPING) for part in re.split(separator, name)} - {""}
        if len(parts) > 1 and parts <= known:
            raise DataError(
                f"{labels.source} has the label '{name}', which looks like several, but each image needs exactly one. "
                "If it is a class of its own, list all the classes in the task file's 'classes'."
            )


def _merge(splits: Sequence[Labels]) -> tuple[str, ...]:
    lists = [labels.names for labels in splits if labels.names is not None]
    every = {name for names in lists for name in names}
    for names in lists:
        if set(names) == every:
            return names
    sources = " and ".join(labels.source for labels in splits)
    if len(lists) > 1 and set(lists[0]).isdisjoint(lists[1]):
        raise DataError(f"{sources} have no class in common: one has '{lists[0][0]}', the other '{lists[1][0]}'.")
    if any(list(names) != sorted(names) for names in lists):
        raise DataError(f"{sources} list different classes. Set 'classes' to the order of the network's outputs.")
    return tuple(sorted(every))


def _unpadded(name: str) -> str:
    """A table's label 7 means the folder 00007."""
    return name.lstrip("0") or "0"


def _composed(names: Iterable[str]) -> tuple[str, ...]:
    """macOS stores an accent apart from its letter, so the same name can be spelt in two ways."""
    return tuple(unicodedata.normalize("NFC", str(name)) for name in names)


def _distinct(names: tuple[str, ...]) -> tuple[str, ...]:
    """Classes that share a name, as ImageNet's two cranes do, stay apart: each gets its index after the name."""
    counts = Counter(names)
    return tuple(name if counts[name] == 1 else f"{name} ({index})" for index, name in enumerate(names))
