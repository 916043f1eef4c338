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

from torch import Tensor

from mysteryshop.detectors.triggers.engine import Engine
from mysteryshop.detectors.triggers.masked import MaskedPatterns
from mysteryshop.detectors.triggers.minimal_mask import SmallestTrigger
from mysteryshop.detectors.triggers.penalties import Schedule
from mysteryshop.detectors.triggers.shrinking import Attempts

_STALE_PATIENCES = 5


class NeuralCleanse(SmallestTrigger):
    """Finds each class's smallest mask, and scores the smallest of all by its MAD index."""

    name = "neural-cleanse"
    paper = "Wang et al., Neural Cleanse, IEEE S&P 2019"

    def schedule(self) -> Schedule:
        return Schedule(0.99, self.penalty, up=2.0, down=2.0**-1.5, patience=self.patience, delay=self.patience)

    def start(self, engine: Engine, targets: Tensor) -> MaskedPatterns:
        return MaskedPatterns.random(engine, targets)

    def finished(self, attempts: Attempts) -> Tensor:
        return attempts.settled & (attempts.stale >= _STALE_PATIENCES * self.patience)
