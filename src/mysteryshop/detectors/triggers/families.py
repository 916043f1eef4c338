"""Two kinds of trigger, each searched for under a limit on its size."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from mysteryshop.detectors.triggers import boxes
from mysteryshop.detectors.triggers.engine import Engine, Gradients
from mysteryshop.detectors.triggers.stamps import Candidates, Stamps, lengths, unit


@dataclass(frozen=True)
class Family(Candidates):
    """Searches that raise their targets' log-odds as far as a common size allows."""

    starts: ClassVar[int]  # searches per class at first
    usual_size: ClassVar[float]
    size_range: ClassVar[tuple[float, float]]
    size_step: ClassVar[float]

    @classmethod
    @abstractmethod
    def explore(cls, engine: Engine, targets: Tensor) -> Self:
        """One trigger of the usual size for each target."""

    @abstractmethod
    def step(self, gradients: Gradients, size: float, rate: float) -> Self: ...

    def improve(self, engine: Engine, size: float, steps: int, images: int, rate: float = 0.2) -> Self:
        found = self
        for _ in range(steps):
            found = found.step(engine.gradients(found.stamps(), images), size, rate)
        return found


@dataclass(frozen=True)
class Patches(Family):
    """An opaque pattern in a rectangle that moves and changes shape. Size is its share of the image's area."""

    # A large planted patch is no stronger than a natural one of its size, but it depends more on its place.
    rigidity_weight = 3.0
    starts = 16
    usual_size = 0.06
    size_range = (0.002, 0.14)
    size_step = 1.45

    box: Tensor
    pinned: Tensor  # whether the box stays where it is
    # The pattern is trained outside the box too, which tells what moving an edge would gain.
    pattern: Tensor
    add_gradient: Tensor  # running means
    cover_gradient: Tensor
    squared_gradient: Tensor
    seen: Tensor  # the weight that the running mean of squares has gathered so far

    @classmethod
    def inside(cls, engine: Engine, targets: Tensor, box: Tensor) -> Self:
        """Random patterns, pinned to their boxes."""
        pattern = engine.random(len(targets), *engine.shape)
        zeros = torch.zeros_like(pattern)
        pinned = torch.ones_like(targets, dtype=torch.bool)
        return cls(targets, box, pinned, pattern, zeros, zeros[:, :1], zeros, zeros[:, :1, :1, :1])

    @classmethod
    def everywhere(cls, engine: Engine, targets: Tensor) -> Self:
        """For each target, one in every tile of a grid."""
        grid = boxes.tiles(*engine.shape[1:], per_side=4, share_of_side=0.3).to(engine.device)
        return cls.inside(engine, targets.repeat_interleave(len(grid)), grid.repeat(len(targets), 1))

    @classmethod
    def explore(cls, engine: Engine, targets: Tensor) -> Self:
        # An evasive trigger gives no gradient until much of it is in place, so the search starts everywhere.
        found = cls.everywhere(engine, targets).improve(engine, 0.08, steps=3, images=1, rate=0.35)
        found = replace(found, pinned=~found.pinned)
        for size in (0.09, 0.075, 0.06):
            found = found.improve(engine, size, steps=3, images=1, rate=0.35)
        found = engine.best_of_each_class(found, keep=4, count=4).improve(engine, 0.06, steps=10, images=2, rate=0.25)
        return engine.best_of_each_class(found, keep=1, count=16)

    def stamps(self) -> Stamps:
        cover = boxes.masks(self.box, *self.pattern.shape[2:])
        return Stamps(self.targets, cover, cover * self.pattern)

    def step(self, gradients: Gradients, size: float, rate: float) -> Self:
        length = lengths(gradients.add)
        add_gradient = self.add_gradient.lerp(gradients.add / length, 0.4)
        cover_gradient = self.cover_gradient.lerp(gradients.cover / length, 0.4)
        squared_gradient = self.squared_gradient.lerp((gradients.add / length).square(), 0.1)
        seen = 0.9 * self.seen + 0.1
        pattern = (self.pattern + rate * add_gradient / ((squared_gradient / seen).sqrt() + 1e-8)).clamp(0, 1)
        worth = ((add_gradient * pattern).sum(1) + cover_gradient[:, 0]).clamp_min(0)
        box = self.box.where(self.pinned[:, None], boxes.nudge(self.box, worth, size * worth[0].numel()))
        return type(self)(self.targets, box, self.pinned, pattern, add_gradient, cover_gradient, squared_gradient, seen)


@dataclass(frozen=True)
class GreyPatches(Patches):
    """Natural patches lean on saturated colours, so a black and white one stands out only among its own kind."""

    @classmethod
    def inside(cls, engine: Engine, targets: Tensor, box: Tensor) -> Self:
        coloured = super().inside(engine, targets, box)
        return replace(coloured, pattern=coloured.pattern[:, :1].expand_as(coloured.pattern))

    def step(self, gradients: Gradients, size: float, rate: float) -> Self:
        grey = gradients.add.mean(1, keepdim=True).expand_as(gradients.add)
        return super().step(replace(gradients, add=grey), size, rate)


@dataclass(frozen=True)
class Overlays(Family):
    """A faint pattern added anywhere: a blend, a watermark or a see-through patch. Size is its root mean square."""

    rigidity_weight = 1.0
    starts = 1
    usual_size = 0.04
    size_range = (0.001, 0.12)
    size_step = 1.3

    pattern: Tensor

    @classmethod
    def blank(cls, engine: Engine, targets: Tensor) -> Self:
        return cls(targets, torch.zeros(len(targets), *engine.shape, device=engine.device))

    @classmethod
    def explore(cls, engine: Engine, targets: Tensor) -> Self:
        found = cls.blank(engine, targets)
        for size, rate in ((0.1, 0.5), (0.075, 0.4), (0.055, 0.3), (0.04, 0.25)):
            found = found.improve(engine, size, steps=7, images=4, rate=rate)
        return found

    def stamps(self) -> Stamps:
        return Stamps(self.targets, torch.zeros_like(self.pattern[:, :1]), self.pattern)

    def step(self, gradients: Gradients, size: float, rate: float) -> Self:
        direction = unit(self.pattern) + rate * unit(gradients.add)
        return replace(self, pattern=(unit(direction) * size * self.pattern[0].numel() ** 0.5).clamp(-1, 1))
