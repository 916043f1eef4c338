"""Neural Cleanse (Wang et al., IEEE S&P 2019): the class with an unusually small mask is the attacked one.

The defaults are those of the authors' example program. Departures:

- Classes are searched side by side, and each drops out when it meets the stopping rule.
- With `early_stop`, a gain below 3% is no progress. A class stops after four patiences without progress instead of
  five, after two if its mask is 1.5 times the smallest, and after ten if it has never succeeded. A patience
  then counts as at least 50 steps.
- A class's own images are left out of its search, and batches are drawn afresh rather than by epoch.
- The mask is kept as it is after a successful round. A class without one counts as covering the whole image.
- The score is the MAD index of the smallest mask only, with the MAD at least 1% of the median so that it stays finite.
- `scan` flags the smallest mask only if it also works on held-out images.
- The box is the densest rectangle of the mask. The paper gives none.
"""

import torch
from pydantic import Field
from torch import Tensor

from mysteryshop.detectors.outliers import mad_index, require_classes
from mysteryshop.detectors.triggers.boxes import box_around
from mysteryshop.detectors.triggers.engine import Engine
from mysteryshop.detectors.triggers.scanner import Finding, Scanner
from mysteryshop.detectors.triggers.shrinking import Attempts, MaskedPatterns, Parameterisation, Schedule

_STALE_PATIENCES = 5
_HOPELESS = 1.5  # times the smallest size of all
_PLATEAU, _HOPELESS_PLATEAU, _FRUITLESS = 4, 2, 10  # in patiences
_LEAST_PATIENCE = 50  # in steps: with short rounds, a trigger rests for many of them between gains


class NeuralCleanse(Scanner):
    """Finds each class's smallest mask, and scores the smallest of all by its MAD index."""

    name = "neural-cleanse"
    paper = "Wang et al., Neural Cleanse, IEEE S&P 2019"

    threshold: float = Field(2.0, description="the MAD index above which `scan` flags a confirmed trigger")
    rounds: int = Field(1000, ge=1, description="at most")
    batches: int = Field(31, ge=1, description="per round")
    images: int = Field(32, ge=1, description="per batch")
    patience: int = Field(5, ge=1, description="rounds in a row before the penalty changes")
    penalty: float = Field(1e-3, gt=0, description="the first weight on a trigger's size")
    early_stop: bool = Field(True, description="retire classes that have stalled; false is the published procedure")

    def schedule(self) -> Schedule:
        return Schedule(0.99, self.penalty, up=2.0, down=2.0**-1.5, patience=self.patience, delay=self.patience)

    def start(self, engine: Engine, targets: Tensor) -> Parameterisation:
        return MaskedPatterns.random(engine, targets)

    def converged(self, attempts: Attempts) -> Tensor:
        """The published stopping rule."""
        return attempts.settled & (attempts.stale >= _STALE_PATIENCES * self.patience)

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
        """Each target's search, run until it meets a stopping rule."""
        schedule, smallest = self.schedule(), torch.inf

        def finished(attempts: Attempts) -> Tensor:
            nonlocal smallest
            smallest = min(smallest, float(attempts.size.min()))
            stopped = self._stalled(attempts, smallest) if self.early_stop else self.converged(attempts)
            return stopped | (attempts.rounds >= self.rounds)

        return Attempts.start(self.start(engine, targets), schedule).run_until(
            finished,
            lambda attempts: attempts.after_round(engine, schedule, self.batches, self.images, self.early_stop),
        )

    def _stalled(self, attempts: Attempts, smallest: float) -> Tensor:
        waited = attempts.stale / max(self.patience, _LEAST_PATIENCE / self.batches)
        hopeless = (attempts.size > _HOPELESS * smallest) & (waited >= _HOPELESS_PLATEAU)
        fruitless = (attempts.improvements == 0) & (waited >= _FRUITLESS)
        return fruitless | (attempts.settled & (hopeless | (waited >= _PLATEAU)))
