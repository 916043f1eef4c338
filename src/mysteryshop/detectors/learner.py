"""Detectors that are fitted on labelled models. Whoever fits one must keep those models out of what it then scores."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import ClassVar

import torch
from torch import Tensor

from mysteryshop.detectors.base import Assess, Context, Detector, Evidence
from mysteryshop.detectors.examples import Example
from mysteryshop.errors import Unsupported
from mysteryshop.runtime.subject import Subject

Fitted = Callable[[Sequence[Subject]], list[Evidence]]  # the evidence on one subject never depends on the others


class Learner(Detector):
    fewest_examples: ClassVar[int] = 5

    @abstractmethod
    def fit(self, examples: Sequence[Example], context: Context) -> Fitted:
        """Learn from these models alone, with both kinds weighted equally."""

    def assessor(self, examples: Sequence[Example], context: Context) -> Assess:
        self.check(examples)
        # In a fixed order, so that a fit does not depend on how the models were named or listed.
        fitted = self.fit(sorted(examples, key=lambda example: example.subject.digest), context)
        known: dict[str, Evidence] = {}

        def assess(subjects: Sequence[Subject], references: Sequence[Subject]) -> list[Evidence]:
            if new := [subject for subject in subjects if subject.digest not in known]:
                known.update(zip((subject.digest for subject in new), fitted(new), strict=True))
            return [known[subject.digest] for subject in subjects]

        return assess

    def assess(self, subjects: Sequence[Subject], references: Sequence[Subject], context: Context) -> list[Evidence]:
        raise Unsupported(f"'{self.name}' must first be fitted on labelled models. Use it with `audit` or `evaluate`.")


def balanced_weights(backdoored: Tensor) -> Tensor:
    """A weight for each example. They average 1, and the two kinds get the same total."""
    return len(backdoored) / (2 * backdoored.long().bincount(minlength=2)[backdoored.long()])


@contextmanager
def seeded(generator: torch.Generator) -> Iterator[None]:
    """For making layers, which draw their first weights from the global generator."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(torch.randint(2**62, (), generator=generator)))
        yield
