"""What a detector is. It gives evidence; only calibration turns that into a verdict."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeVar

import torch
from torch import Tensor

from mysteryshop.data.images import Box
from mysteryshop.files import seed_from
from mysteryshop.pools.pool import Pool
from mysteryshop.registry import Method
from mysteryshop.runtime.subject import Subject
from mysteryshop.tasks.task import Task

Value = TypeVar("Value")
Need = Literal["outputs", "gradients", "inner layers", "weights", "references", "labelled models"]


@dataclass(frozen=True)
class Evidence:
    score: float  # higher is more suspicious
    target_class: int | None = None
    trigger_box: Box | None = None
    class_scores: Sequence[float] | None = None
    shares: dict[str, float] = field(default_factory=dict)  # of the score, by statistic
    conclusive: bool = False  # it points to a backdoor even if the model has left the recipe


@dataclass(frozen=True, eq=False)
class Context:
    """All that a detector may use besides the models."""

    task: Task
    secret: int = field(repr=False)
    outside_groups: Sequence[int] = ()  # labels of the outside groups that are never planted
    _remembered: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, pool: Pool) -> "Context":
        return cls(pool.task, pool.seed("probes"), pool.groups.split()[1])

    def remember(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """Share work among the many calls of one audit or evaluation."""
        if key not in self._remembered:
            self._remembered[key] = compute()
        value: Value = self._remembered[key]
        return value

    def generator(self, purpose: str) -> torch.Generator:
        """The same draws for every model, which nobody without the pool can foresee."""
        return torch.Generator().manual_seed(seed_from(self.secret, purpose))

    def sample(self, purpose: str, index: Tensor, count: int | None) -> Tensor:
        """At most `count` entries of `index`, in order."""
        if count is None or len(index) <= count:
            return index

        def draw() -> Tensor:
            return torch.randperm(len(index), generator=self.generator(purpose))[:count].sort().values

        return index[self.remember((purpose, len(index), count), draw)]


class Detector(Method):
    """Its fields are its settings."""

    paper: ClassVar[str]
    needs: ClassVar[tuple[Need, ...]]

    def prepare(self, subject: Subject, context: Context) -> None:
        """Do the slow work on one model ahead of `assess`, so that its progress can be shown."""

    @abstractmethod
    def assess(self, subjects: Sequence[Subject], references: Sequence[Subject], context: Context) -> list[Evidence]:
        """Evidence on each subject, against the references other than itself.

        It must not depend on the order of the references: the false-alarm rate rests on that.
        """
