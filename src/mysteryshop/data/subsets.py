"""Choosing part of a large published set by its labels, so that the rest is never decoded. No choice is random."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from mysteryshop.data.classes import Labels
from mysteryshop.data.spec import Subset
from mysteryshop.data.splits import Source, Split
from mysteryshop.errors import DataError
from mysteryshop.files import digest_of

Mask = NDArray[np.bool_]


def narrow_classes(train: Source, test: Source, subset: Subset) -> tuple[Source, Source]:
    """The chosen classes of both. With `test_share`, the two are one source, which is split."""
    if subset.classes or subset.least_images > 1:
        whole, key = train, train.stamp and [train.stamp, subset.classes, subset.least_images]
        names = cache(lambda: _chosen_classes(whole.split.labels, subset))
        train, test = (_part(one, lambda labels: _named(labels, names()), key) for one in (train, test))
    if share := subset.test_share:
        return (
            _part(train, lambda labels: ~_last_of_each_class(labels, share), ["train", share], all_names=True),
            _part(train, lambda labels: _last_of_each_class(labels, share), ["test", share], all_names=True),
        )
    return train, test


def narrow_groups(outside: Source, task: Source, count: int) -> Source:
    """At most `count` groups, none of which has the name of one of the task's classes."""

    def keep(labels: Labels) -> Mask:
        own = set(task.split.labels.names or ()) if labels.names else set()  # equal bare numbers mean nothing
        others = [name for name in map(labels.name, labels.used) if name not in own]
        return _named(labels, _evenly_spaced(others, count))

    return _part(outside, keep, task.stamp and [task.stamp, count])


def _chosen_classes(labels: Labels, subset: Subset) -> list[str]:
    large = [labels.name(int(value)) for value in np.flatnonzero(np.bincount(labels.values) >= subset.least_images)]
    if len(large) < (subset.classes or 2):
        raise DataError(
            f"{labels.source} has {len(large)} classes of at least {subset.least_images} images, and the task needs "
            f"{subset.classes or 2}. Lower 'subset.classes' or 'subset.least_images'."
        )
    return _evenly_spaced(large, subset.classes or len(large))


def _evenly_spaced(names: Sequence[str], count: int) -> list[str]:
    """Not the first few: neighbours in a published list are often alike, as ImageNet's fish are."""
    count = min(count, len(names))
    return [names[place * len(names) // count] for place in range(count)]


def _named(labels: Labels, names: Sequence[str]) -> Mask:
    wanted = set(names)
    return np.isin(labels.values, [value for value in labels.used if labels.name(value) in wanted])


def _last_of_each_class(labels: Labels, share: float) -> Mask:
    last = np.zeros(len(labels), bool)
    for value in labels.used:
        members = np.flatnonzero(labels.values == value)
        last[members[len(members) - round(share * len(members)) :]] = True
    return last


def _part(source: Source, choose: Callable[[Labels], Mask], key: object, *, all_names: bool = False) -> Source:
    """Classes that lose every image are dropped, unless `all_names` keeps them. Without a `key`, it is not cached."""

    def read() -> Split:
        whole = source.split
        labels, kept = whole.labels, choose(whole.labels)
        if not kept.any():
            raise DataError(f"'subset' leaves no image of {source.name}.")
        values, names = labels.values[kept], labels.names
        if not all_names:
            used, values = np.unique(values, return_inverse=True)
            names = tuple(labels.name(int(value)) for value in used)
        return Split(replace(labels, values=values, names=names), lambda: compress(whole.pictures(), kept))

    return Source(source.name, read, digest_of(source.stamp, key) if source.stamp and key else None)
