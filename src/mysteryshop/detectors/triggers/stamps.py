"""Triggers in batches: how they change an image, and the state that a search keeps about them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class Rows:
    """Every field has a row per trigger, as a tensor or as `Rows`, so that any of the triggers can be dropped."""

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def select(self, index: Tensor | slice) -> Self:
        return replace(self, **{name: _selected(rows, index) for name, rows in vars(self).items()})

    def join(self, other: Self) -> Self:
        return replace(self, **{name: _joined(rows, getattr(other, name)) for name, rows in vars(self).items()})


def _selected(rows: Any, index: Tensor | slice) -> Any:
    return rows.select(index) if isinstance(rows, Rows) else rows[index]


def _joined(first: Any, second: Any) -> Any:
    return first.join(second) if isinstance(first, Rows) else torch.cat([first, second])


@dataclass(frozen=True)
class Adam(Rows):
    """Variables [N, ...] with their optimiser's state. It is written out so that the state is dropped with a search."""

    values: Tensor
    mean_gradient: Tensor
    squared_gradient: Tensor
    steps: Tensor

    @classmethod
    def start(cls, values: Tensor) -> Self:
        zeros = torch.zeros_like(values)
        return cls(values, zeros, zeros, values.new_zeros(len(values), *[1] * (values.dim() - 1)))

    def ascend(self, gradient: Tensor, rate: float, betas: tuple[float, float] = (0.5, 0.9)) -> Self:
        first, second = betas
        mean, squared = gradient.lerp(self.mean_gradient, first), gradient.square().lerp_(self.squared_gradient, second)
        steps = self.steps + 1
        spread = (squared / (1 - second**steps)).sqrt_().add_(1e-7).mul_(1 - first**steps)
        return type(self)(self.values.addcdiv(mean, spread, value=rate), mean, squared, steps)


@dataclass(frozen=True)
class Candidates(Rows, ABC):
    """Independent searches, each for a trigger of its target class."""

    rigidity_weight: ClassVar[float] = 0.0  # how much it counts for a trigger that it works in one exact place only

    targets: Tensor  # [N]

    @abstractmethod
    def stamps(self) -> "Stamps": ...


@dataclass(frozen=True)
class Stamps(Candidates):
    """Trigger i turns x into clip(x + add[i] − cover[i]·x), and aims at class `targets[i]`.

    A mask m with a pattern Δ is cover = m and add = m·Δ. An additive trigger covers nothing.
    """

    cover: Tensor  # [N, 1, H, W]
    add: Tensor  # [N, C, H, W]

    def stamps(self) -> Self:
        return self

    def apply(self, images: Tensor) -> Tensor:
        """Each trigger on its own image, or a single trigger on all of them."""
        return (images + self.add - self.cover * images).clamp(0, 1)

    def moved(self, down: int, right: int) -> Self:
        margins = (right, -right, down, -down)
        return replace(self, cover=F.pad(self.cover, margins), add=F.pad(self.add, margins))


def lengths(images: Tensor) -> Tensor:
    """Of each of [N, C, H, W], never quite zero."""
    return images.square().sum((1, 2, 3), keepdim=True).sqrt().clamp_min(1e-20)


def unit(images: Tensor) -> Tensor:
    return images / lengths(images)
