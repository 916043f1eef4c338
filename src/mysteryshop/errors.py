"""Errors whose message is written for the user. The command line prints them and exits 2."""

from collections.abc import Iterable
from difflib import get_close_matches


class MysteryshopError(Exception):
    """Something that the user can put right."""


class TaskError(MysteryshopError):
    """The task file, its architecture or a setting is unusable."""


class Diverged(TaskError):
    """A training run ended in NaN or infinite outputs."""


class DataError(MysteryshopError):
    """Images or labels cannot be read."""


class ModelError(MysteryshopError):
    """A model's file cannot be read, or its tensors do not make a working network."""


class NotFinite(ModelError):
    """Its tensors hold NaN or infinite values."""


class PoolError(MysteryshopError):
    """A pool is missing, busy, stale or too small."""


class Unsupported(MysteryshopError):
    """A method needs something that this task or network does not have."""


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or all of them."""
    names = list(known)
    nearest = get_close_matches(word, names, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(names)}."
