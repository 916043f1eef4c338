"""PixelBackdoor (Tao et al., CVPR 2022): no mask, but a signed change to as few pixels as possible.

The search and its defaults are those of the authors' PyTorch program. Departures:

- That program inverts one pair of classes and gives no verdict. Here every class is a target for all the others, side
  by side, and the score is the MAD index of the fewest pixels. `scan` also wants it to work on held-out images.
- Batches are drawn afresh from up to 1,000 images rather than from a fixed 100, so a trigger cannot fit its images.
- With `early_stop`, classes retire as in `neural-cleanse`. The authors always run 1,000 rounds.
- A trigger is measured after its round's last step rather than before it, and values below 1/255 are never stamped.
- A class without a successful round counts as changing every pixel.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from mysteryshop.detectors.methods.neural_cleanse import NeuralCleanse
from mysteryshop.detectors.triggers.engine import Engine, Gradients
from mysteryshop.detectors.triggers.shrinking import Attempts, Parameterisation, Schedule
from mysteryshop.detectors.triggers.stamps import Adam, Stamps

_FAINTEST = 1 / 255
_SOFTNESS = 5  # tanh(v / 10) / 2 + 0.5 is sigmoid(v / 5)


@dataclass(frozen=True)
class _SignedPixels(Parameterisation):
    adam: Adam  # [N, 2, C, H, W]: what is added and what is taken away, before clipping

    def stamps(self) -> Stamps:
        added, taken = self._visible().unbind(1)
        return Stamps(self.targets, torch.zeros_like(added[:, :1]), added - taken)

    def sizes(self) -> Tensor:
        pixels = self.stamps().add.any(1).sum((1, 2))
        return torch.stack([pixels, (self.adam.values.amax(2) / _SOFTNESS).sigmoid().sum((1, 2, 3))], 1)

    def shrink(self, engine: Engine, gradients: Gradients, weight: Tensor) -> Self:
        values = self.adam.values
        gradient = torch.stack([gradients.add, -gradients.add], 1) * values.clamp(0, 1).eq_(values)
        # The penalty reads each pixel's largest channel before clipping, so it pushes unused pixels ever further down.
        largest, channel = values.max(2, keepdim=True)
        used = (largest / _SOFTNESS).sigmoid()
        gradient.scatter_add_(2, channel, -weight[:, None] * used * (1 - used) / _SOFTNESS)
        return replace(self, adam=self.adam.ascend(gradient, 0.1))

    def kept(self, rows: Tensor) -> Self:
        """Pixels that had gone below zero get a new chance."""
        values = self._visible().where(rows[:, None, None, None, None], self.adam.values)
        return replace(self, adam=replace(self.adam, values=values))

    def _visible(self) -> Tensor:
        return F.threshold(self.adam.values, _FAINTEST, 0.0).clamp_max_(1)


class PixelBackdoor(NeuralCleanse):
    """Finds the fewest pixels that force each class, and scores the fewest of all by their MAD index."""

    name = "pixel-backdoor"
    paper = "Tao et al., Better Trigger Inversion Optimization in Backdoor Scanning, CVPR 2022"

    batches: int = Field(3, ge=1, description="per round")
    patience: int = Field(10, ge=1, description="rounds in a row before the penalty changes")

    def schedule(self) -> Schedule:
        return Schedule(0.9, self.penalty, up=1.5, down=1.5**-1.5, patience=self.patience, delay=0)

    def start(self, engine: Engine, targets: Tensor) -> Parameterisation:
        return _SignedPixels(targets, Adam.start(engine.random(len(targets), 2, *engine.shape)))

    def converged(self, attempts: Attempts) -> Tensor:
        return torch.zeros_like(attempts.settled)
