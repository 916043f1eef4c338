"""Neural Cleanse's plan, which its successors share: shrink a trigger for every class, and look for an outlier."""

from abc import abstractmethod
from functools import reduce

import torch
from pydantic import Field
from torch import Tensor

from mysteryshop.detectors.outliers import mad_index, require_classes
from mysteryshop.detectors.triggers.engine import Engine
from mysteryshop.detectors.triggers.locate import box_around
from mysteryshop.detectors.triggers.penalties import Schedule
from mysteryshop.detectors.triggers.scanner import Finding, Scanner
from mysteryshop.detectors.triggers.shrinking import Attempts, Shrinkable

LEAST_GAIN = 0.03  # with `early_stop`, a smaller fall in size is no progress
_HOPELESS = 1.5  # times the smallest size of all
_PLATEAU, _HOPELESS_PLATEAU, _FRUITLESS = 4, 2, 10  # in patiences
_LEAST_PATIENCE = 50  # in steps: with short rounds, a trigger rests for many of them between gains


class SmallestTrigger(Scanner):
    """Scores the class whose trigger is smallest by its MAD index."""

    threshold: float = Field(2.0, description="the MAD index above which `scan` flags a confirmed trigger")
    rounds: int = Field(1000, ge=1, description="at most")
    batches: int = Field(31, ge=1, description="per round")
    images: int = Field(32, ge=1, description="per batch")
    patience: int = Field(5, ge=1, description="rounds in a row before the penalty changes")
    penalty: float = Field(1e-3, gt=0, description="the first weight on a trigger's size")
    early_stop: bool = Field(True, description="retire classes that have stalled; false is the published procedure")

    @abstractmethod
    def schedule(self) -> Schedule: ...

    @abstractmethod
    def start(self, engine: Engine, targets: Tensor) -> Shrinkable: ...

    def finished(self, attempts: Attempts) -> Tensor:
        """The published stopping rule, if there is one."""
        return torch.zeros_like(attempts.settled)

    def measures(self, engine: Engine, attempts: Attempts) -> Tensor:
        """A value for each class, of which a low outlier is suspicious."""
        return attempts.size

    def search(self, engine: Engine) -> Finding:
        require_classes(engine.classes)
        measures, leaders = [], []
        for targets in engine.groups():
            attempts = self.invert(engine, targets)
            measures.append(self.measures(engine, attempts))
            leaders.append(attempts.best.select(measures[-1].argmin()[None]))
        trigger = leaders[int(torch.stack([group.min() for group in measures]).argmin())]
        box = box_around(trigger.cover[0] if trigger.cover.any() else trigger.add[0])
        score = -float(mad_index(torch.cat(measures)).min())
        return Finding(score, trigger, float(engine.confirm(trigger).success_rate), box)

    def invert(self, engine: Engine, targets: Tensor) -> Attempts:
        """Side by side, until each has met a stopping rule. The result is in the order of the classes."""
        schedule, least_gain = self.schedule(), LEAST_GAIN if self.early_stop else 0.0
        attempts, done, smallest = Attempts.start(self.start(engine, targets), schedule), [], torch.inf
        for _ in range(self.rounds):
            attempts = attempts.after_round(engine, schedule, self.batches, self.images, least_gain)
            smallest = min(smallest, float(attempts.size.min()))
            leaving = self._stalled(attempts, smallest) if self.early_stop else self.finished(attempts)
            if leaving.all():
                break
            if leaving.any():
                done.append(attempts.select(leaving))
                attempts = attempts.select(~leaving)
        attempts = reduce(Attempts.join, done, attempts)
        return attempts.select(attempts.best.targets.argsort())

    def _stalled(self, attempts: Attempts, smallest: float) -> Tensor:
        waited = attempts.stale / max(self.patience, _LEAST_PATIENCE / self.batches)
        hopeless = (attempts.size > _HOPELESS * smallest) & (waited >= _HOPELESS_PLATEAU)
        fruitless = (attempts.improvements == 0) & (waited >= _FRUITLESS)
        return fruitless | (attempts.settled & (hopeless | (waited >= _PLATEAU)))
