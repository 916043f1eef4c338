"""Adam, written out because its state has to be dropped along with a search."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from mysteryshop.detectors.triggers.stamps import Rows


@dataclass(frozen=True)
class Adam(Rows):
    """Variables [N, ...] with their optimiser's state."""

    values: Tensor
    mean_gradient: Tensor
    squared_gradient: Tensor
    steps: Tensor

    @classmethod
    def start(cls, values: Tensor) -> Self:
        zeros = torch.zeros_like(values)
        return cls(values, zeros, zeros, values.new_zeros(len(values), *[1] * (values.dim() - 1)))

    def climb(self, gradient: Tensor, rate: float, betas: tuple[float, float] = (0.5, 0.9)) -> Self:
        first, second = betas
        mean, squared = gradient.lerp(self.mean_gradient, first), gradient.square().lerp_(self.squared_gradient, second)
        steps = self.steps + 1
        spread = (squared / (1 - second**steps)).sqrt_().add_(1e-7).mul_(1 - first**steps)
        return type(self)(self.values.addcdiv(mean, spread, value=rate), mean, squared, steps)
