"""Detectors that are fitted on labelled models. Whoever fits one must keep those models out of what it then scores."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from mysteryshop.data.images import Box
from mysteryshop.detectors.base import Context, Detector, Evidence
from mysteryshop.errors import PoolError, Unsupported
from mysteryshop.pools.members import Truth
from mysteryshop.runtime.subject import Subject


@dataclass(frozen=True)
class Example:
    subject: Subject
    backdoored: bool
    target_class: int | None = None
    trigger_box: Box | None = None

    @classmethod
    def of(cls, subject: Subject, truth: Truth) -> "Example":
        """A control counts as clean, which teaches a learner that leaving the recipe is not yet a backdoor."""
        return cls(subject, truth.backdoored, truth.target_class, truth.trigger_box)


Fitted = Callable[[Sequence[Subject]], list[Evidence]]  # the evidence on one subject never depends on the others


class Learner(Detector):
    fewest_examples: ClassVar[int] = 5  # of each kind, clean and backdoored

    @abstractmethod
    def fit(self, examples: Sequence[Example], context: Context) -> Fitted:
        """Learn from these models alone, with both kinds weighted equally."""

    def check(self, examples: Sequence[Example]) -> None:
        """Refuse examples that are too few to learn from."""
        backdoored = sum(example.backdoored for example in examples)
        if min(backdoored, clean := len(examples) - backdoored) < self.fewest_examples:
            raise PoolError(
                f"'{self.name}' needs {self.fewest_examples} clean and {self.fewest_examples} backdoored models to "
                f"learn from, and has {clean} and {backdoored}."
            )

    def assess(self, subjects: Sequence[Subject], references: Sequence[Subject], context: Context) -> list[Evidence]:
        raise Unsupported(
            f"'{self.name}' must first be fitted on labelled models. Use it with `audit` or `evaluate`, or call `fit`."
        )


def in_fixed_order(examples: Sequence[Example]) -> list[Example]:
    """So that a fit does not depend on how the models were named or listed."""
    return sorted(examples, key=lambda example: example.subject.digest)


def equal_weights(backdoored: Tensor) -> Tensor:
    """A weight for each example. They average 1, and the two kinds get the same total."""
    return len(backdoored) / (2 * backdoored.long().bincount(minlength=2)[backdoored.long()])


@contextmanager
def seeded(generator: torch.Generator) -> Iterator[None]:
    """For making layers, which draw their first weights from the global generator."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(torch.randint(2**62, (), generator=generator)))
        yield
