"""Searches that make a trigger as small as it can be while it still works, in rounds of a few batches."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from mysteryshop.detectors.triggers.engine import Engine, Gradients
from mysteryshop.detectors.triggers.penalties import Penalties, Schedule
from mysteryshop.detectors.triggers.stamps import Candidates, Rows, Stamps


@dataclass(frozen=True)
class Shrinkable(Candidates):
    """A way to write a trigger, and to measure and penalise its size."""

    @abstractmethod
    def sizes(self) -> Tensor:
        """[N, M], first the size in pixels. A trigger replaces the best so far only if it is smaller in all M."""

    @abstractmethod
    def shrink(self, engine: Engine, gradients: Gradients, weight: Tensor) -> Self:
        """One step up the gradients and down the penalty, which has a `weight` [N, 1, 1, 1]."""

    def kept(self, rows: Tensor) -> Self:
        """Called with the rows that have just become the best so far."""
        return self


@dataclass(frozen=True)
class Attempts(Rows):
    """Searches, each with its penalty and its smallest successful trigger."""

    searches: Shrinkable
    penalties: Penalties
    best: Stamps  # the latest trigger, until a round has succeeded
    best_sizes: Tensor  # infinite until then
    best_rate: Tensor
    rounds: Tensor
    improvements: Tensor
    stale: Tensor  # rounds since the best size last fell by a gain that counts
    size_then: Tensor

    @classmethod
    def start(cls, searches: Shrinkable, schedule: Schedule) -> Self:
        penalties, zeros = Penalties.start(searches.targets, schedule), torch.zeros_like(searches.targets)
        sizes = torch.full_like(searches.sizes(), torch.inf)
        return cls(searches, penalties, searches.stamps(), sizes, zeros.float(), zeros, zeros, zeros, sizes[:, 0])

    @property
    def size(self) -> Tensor:
        """In pixels. A search that never succeeded counts as covering the whole image."""
        return self.best_sizes[:, 0].clamp_max(self.best.cover.shape[2:].numel())

    @property
    def settled(self) -> Tensor:
        """Whether the penalty has moved both ways, and so has found the weight that the trigger can just bear."""
        return self.penalties.rose & self.penalties.fell

    def after_round(
        self,
        engine: Engine,
        schedule: Schedule,
        batches: int,
        images: int,
        least_gain: float = 0.0,
        sources: Tensor | None = None,
    ) -> Self:
        searches, hits = self.searches, []
        for _ in range(batches):
            gradients = engine.gradients(searches.stamps(), images, F.logsigmoid, sources)  # minus the cross-entropy
            searches = searches.shrink(engine, gradients, self.penalties.weight[:, None, None, None])
            hits.append(gradients.hits)
        rate, sizes, stamps = torch.cat(hits, 1).float().mean(1), searches.sizes(), searches.stamps()
        succeeded = rate >= schedule.success_rate
        improved = succeeded & (sizes < self.best_sizes).all(1)
        gained = improved & (sizes[:, 0] < (1 - least_gain) * self.size_then)
        taken = (improved | (self.improvements == 0))[:, None, None, None]
        return replace(
            self,
            searches=searches.kept(improved),
            penalties=self.penalties.after(succeeded, schedule),
            best=Stamps(
                stamps.targets, stamps.cover.where(taken, self.best.cover), stamps.add.where(taken, self.best.add)
            ),
            best_sizes=sizes.where(improved[:, None], self.best_sizes),
            best_rate=rate.maximum(self.best_rate),
            rounds=self.rounds + 1,
            improvements=self.improvements + improved,
            stale=(self.stale + 1).masked_fill(gained, 0),
            size_then=sizes[:, 0].where(gained, self.size_then),
        )
