"""A free mask and a free pattern, as Neural Cleanse and its successors search for them."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from mysteryshop.detectors.triggers.adam import Adam
from mysteryshop.detectors.triggers.engine import Engine, Gradients
from mysteryshop.detectors.triggers.shrinking import Shrinkable
from mysteryshop.detectors.triggers.stamps import Stamps


@dataclass(frozen=True)
class MaskedPatterns(Shrinkable):
    """Its size is the sum of the mask."""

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
        """Climb the gradients. A penalty on the mask belongs in `gradients.cover`."""
        return replace(self, adam=self.adam.climb(self.raw_gradient(gradients), rate))

    def raw_gradient(self, gradients: Gradients) -> Tensor:
        """With respect to the variables before tanh."""
        mask, pattern = self.mask_and_pattern()
        mask_gradient = gradients.cover + (gradients.add * pattern).sum(1, keepdim=True)
        return 2 * torch.cat([mask_gradient * mask * (1 - mask), gradients.add * mask * pattern * (1 - pattern)], 1)
