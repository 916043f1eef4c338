"""A free mask and a free pattern, as Neural Cleanse and its successors search for them."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from mysteryshop.detectors.triggers.engine import Engine, Slopes
from mysteryshop.detectors.triggers.stamps import Candidates, Stamps

_BETAS = (0.5, 0.9)


@dataclass(frozen=True)
class MaskedPatterns(Candidates):
    """Adam is written out, because its state has to be dropped along with a search."""

    raw: Tensor  # [N, 1 + C, H, W]: the mask and then the pattern, before tanh
    mean_slope: Tensor
    squared_slope: Tensor
    steps: Tensor

    @classmethod
    def random(cls, engine: Engine, targets: Tensor) -> Self:
        channels, height, width = engine.shape
        raw = ((2 * engine.random(len(targets), 1 + channels, height, width) - 1) * (1 - 1e-6)).atanh()
        zeros = torch.zeros_like(raw)
        return cls(targets, raw, zeros, zeros, zeros[:, :1, :1, :1])

    def stamps(self) -> Stamps:
        mask, pattern = self._mask_and_pattern()
        return Stamps(self.targets, mask, mask * pattern)

    def step(self, slopes: Slopes, rate: float = 0.1) -> Self:
        """Climb the slopes. A penalty on the mask belongs in `slopes.cover`."""
        mask, pattern = self._mask_and_pattern()
        slope = torch.cat([slopes.cover + (slopes.add * pattern).sum(1, keepdim=True), slopes.add * mask], 1)
        slope *= (1 - self.raw.tanh().square()) / 2
        first, second = _BETAS
        mean, squared = slope.lerp(self.mean_slope, first), slope.square().lerp(self.squared_slope, second)
        steps = self.steps + 1
        change = mean / (1 - first**steps) / ((squared / (1 - second**steps)).sqrt() + 1e-7)
        return type(self)(self.targets, self.raw + rate * change, mean, squared, steps)

    def _mask_and_pattern(self) -> tuple[Tensor, Tensor]:
        values = self.raw.tanh() / 2 + 0.5
        return values[:, :1], values[:, 1:]
