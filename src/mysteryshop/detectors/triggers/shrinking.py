"""Searches that make a trigger as small as it can be while it still works, in rounds of a few batches."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from mysteryshop.detectors.triggers.engine import Engine, Gradients
from mysteryshop.detectors.triggers.stamps import Adam, Candidates, Rows, Stamps

_LEAST_GAIN = 0.03  # with `early_stop`, a smaller fall in size is no progress


@dataclass(frozen=True)
class Parameterisation(Candidates):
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
class MaskedPatterns(Parameterisation):
    """A free mask and pattern, as Neural Cleanse and its successors search for them. Its size is the mask's sum."""

    adam: Adam  # [N, 1 + C, H, W]: the mask and then the pattern, before tanh

    @classmethod
    def of(cls, targets: Tensor, mask_and_pattern: Tensor) -> Self:
        return cls(targets, Adam.start(((2 * mask_and_pattern - 1) * (1 - 1e-6)).atanh()))

    @classmethod
    def random(cls, engine: Engine, targets: Tensor) -> Self:
        channels, height, width = engine.shape
        return cls.of(targets, engine.random(len(targets), 1 + channels, height, width))

    def mask_and_pattern(self) -> tuple[Tensor, Tensor]:
        values = (2 * self.adam.values).sigmoid_()  # the same as tanh / 2 + 0.5
        return values[:, :1], values[:, 1:]

    def stamps(self) -> Stamps:
        mask, pattern = self.mask_and_pattern()
        return Stamps(self.targets, mask, mask * pattern)

    def sizes(self) -> Tensor:
        return self.mask_and_pattern()[0].sum((2, 3))

    def shrink(self, engine: Engine, gradients: Gradients, weight: Tensor) -> Self:
        return self.step(replace(gradients, cover=gradients.cover - weight))

    def step(self, gradients: Gradients, rate: float = 0.1) -> Self:
        """Ascend the gradients. A penalty on the mask belongs in `gradients.cover`."""
        return replace(self, adam=self.adam.ascend(self.raw_gradient(gradients), rate))

    def raw_gradient(self, gradients: Gradients) -> Tensor:
        """With respect to the variables before tanh."""
        mask, pattern = self.mask_and_pattern()
        mask_gradient = gradients.cover + (gradients.add * pattern).sum(1, keepdim=True)
        return 2 * torch.cat([mask_gradient * mask * (1 - mask), gradients.add * mask * pattern * (1 - pattern)], 1)


@dataclass(frozen=True)
class Schedule:
    success_rate: float  # from which a round counts as successful
    first: float
    up: float
    down: float
    patience: int  # rounds in a row before the weight changes
    delay: int  # successful rounds in a row before there is any weight


@dataclass(frozen=True)
class Penalties(Rows):
    """The weight on a trigger's size: it rises while the trigger keeps working, and falls while it keeps failing."""

    weight: Tensor
    streak: Tensor  # successful rounds in a row, or minus the failed ones
    rose: Tensor
    fell: Tensor

    @classmethod
    def start(cls, targets: Tensor, schedule: Schedule) -> Self:
        zeros = torch.zeros_like(targets)
        return cls(zeros + (0.0 if schedule.delay else schedule.first), zeros, zeros.bool(), zeros.bool())

    def after(self, succeeded: Tensor, schedule: Schedule) -> Self:
        streak = torch.where(succeeded, self.streak.clamp_min(0) + 1, self.streak.clamp_max(0) - 1)
        begun = self.weight > 0
        begins = ~begun & (streak >= schedule.delay)
        up, down = begun & (streak >= schedule.patience), begun & (streak <= -schedule.patience)
        weight = self.weight * torch.where(up, schedule.up, 1.0) * torch.where(down, schedule.down, 1.0)
        return type(self)(
            weight.masked_fill(begins, schedule.first),
            streak.masked_fill(up | down | begins, 0),
            self.rose | up,
            self.fell | down,
        )


@dataclass(frozen=True)
class Attempts(Rows):
    """Searches, each with its penalty and its smallest successful trigger."""

    row: Tensor  # among the searches that started together
    searches: Parameterisation
    penalties: Penalties
    best: Stamps  # the latest trigger, until a round has succeeded
    best_sizes: Tensor  # infinite until then
    best_rate: Tensor
    rounds: Tensor
    improvements: Tensor
    stale: Tensor  # rounds since the best size last fell by a gain that counts
    size_then: Tensor

    @classmethod
    def start(cls, searches: Parameterisation, schedule: Schedule) -> Self:
        penalties, zeros = Penalties.start(searches.targets, schedule), torch.zeros_like(searches.targets)
        rows, sizes = torch.arange(len(zeros), device=zeros.device), torch.full_like(searches.sizes(), torch.inf)
        return cls(rows, searches, penalties, searches.stamps(), sizes, zeros.float(), zeros, zeros, zeros, sizes[:, 0])

    @property
    def size(self) -> Tensor:
        """In pixels. A search that never succeeded counts as covering the whole image."""
        return self.best_sizes[:, 0].clamp_max(self.best.cover.shape[2:].numel())

    @property
    def settled(self) -> Tensor:
        """Whether the penalty has moved both ways, and so has found the weight that the trigger can just bear."""
        return self.penalties.rose & self.penalties.fell

    def run_until(self, finished: Callable[[Self], Tensor], one_round: Callable[[Self], Self]) -> Self:
        """Side by side, and each search drops out once it has finished. They come back in their first order."""
        running, done = self, []
        while len(running):
            running = one_round(running)
            if (leaving := finished(running)).any():
                done.append(running.select(leaving))
                running = running.select(~leaving)
        together = reduce(type(self).join, done)
        return together.select(together.row.argsort())

    def after_round(
        self,
        engine: Engine,
        schedule: Schedule,
        batches: int,
        images: int,
        early_stop: bool,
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
        gained = improved & (sizes[:, 0] < (1 - _LEAST_GAIN * early_stop) * self.size_then)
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
