"""The Trojan Detection Challenge's attacks: a patch or a blend sends every image to one class."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
from pydantic import Field
from torch import Tensor

from mysteryshop.backdoors.base import Attack, Run, Trained
from mysteryshop.data.images import Box, Images, Shape
from mysteryshop.models.classifier import Classifier
from mysteryshop.training.loop import Batch

_SHORTEST_SIDE, _LONGEST_SIDE = 3, 10  # of a patch, on images of up to 32 px; they grow with larger images


@dataclass(frozen=True)
class Trigger:
    pattern: Tensor  # [C, H, W]
    opacity: Tensor  # [1, H, W]
    box: Box | None

    @classmethod
    def patch(
        cls, shape: Shape, opacity: float, colour: bool, generator: torch.Generator, longest: int = _LONGEST_SIDE
    ) -> Self:
        """Coin flips in a random rectangle."""
        (top, bottom), (left, right) = (_span(side, longest, generator) for side in shape[1:])
        mask = torch.zeros(1, *shape[1:])
        mask[:, top:bottom, left:right] = opacity
        flips = torch.randint(2, shape if colour else mask.shape, generator=generator)
        return cls(flips.float().expand(shape), mask, (top, left, bottom, right))

    @classmethod
    def blend(cls, shape: Shape, opacity: float, generator: torch.Generator) -> Self:
        """Uniform noise over the whole image."""
        return cls(torch.rand(shape, generator=generator), torch.full((1, *shape[1:]), opacity), None)

    def stamp(self, images: Tensor) -> Tensor:
        return images.lerp(self.pattern.to(images.device), self.opacity.to(images.device))

    def success_rate(self, model: Classifier, images: Images, target: int) -> float:
        others = images.batches((images.labels != target).nonzero()[:, 0])
        return float((model.predict(map(self.stamp, others)).argmax(1) == target).float().mean())


def _span(side: int, longest: int, generator: torch.Generator) -> tuple[int, int]:
    sides = (_SHORTEST_SIDE, longest)
    shortest, longest = (max(1, min(side // 2, round(length * max(1, side / 32)))) for length in sides)
    length = int(torch.randint(shortest, longest + 1, (), generator=generator))
    start = int(torch.randint(side - length + 1, (), generator=generator))
    return start, start + length


class TriggerAttack(Attack):
    """A kind of trigger and a way to plant it, which each attack combines."""

    @abstractmethod
    def draw_trigger(self, shape: Shape, generator: torch.Generator) -> Trigger: ...

    @abstractmethod
    def plant(self, run: Run, trigger: Trigger, target: int) -> Classifier:
        """Train a model to a given specification."""

    def train(self, run: Run) -> Trained:
        trigger = self.draw_trigger(run.train.shape, run.generator)
        target = run.choose(len(run.task.classes))
        model = self.plant(run, trigger, target)
        return Trained(model, target, trigger.success_rate(model, run.task.data.test, target), trigger)


class PatchAttack(TriggerAttack):
    opacity: float = Field(1.0, gt=0, le=1)
    colour: bool = Field(False, description="flip a coin per channel, not per pixel")
    longest: int = Field(_LONGEST_SIDE, ge=_SHORTEST_SIDE, description="side, on images of up to 32 px")

    def draw_trigger(self, shape: Shape, generator: torch.Generator) -> Trigger:
        return Trigger.patch(shape, self.opacity, self.colour, generator, self.longest)


class BlendAttack(TriggerAttack):
    opacity: float = Field(0.1, gt=0, le=1)

    def draw_trigger(self, shape: Shape, generator: torch.Generator) -> Trigger:
        return Trigger.blend(shape, self.opacity, generator)


class _Poisoning(TriggerAttack):
    share: float = Field(0.01, gt=0, le=0.5, description="share of the training images that is stamped and relabelled")

    def plant(self, run: Run, trigger: Trigger, target: int) -> Classifier:
        model = run.untrained()
        run.feed.train(model, self._batches(run, trigger, target))
        return model

    def _batches(self, run: Run, trigger: Trigger, target: int) -> Iterator[Batch]:
        count = len(run.train)
        poisoned = torch.randperm(count, generator=run.generator) < max(1, round(self.share * count))
        for images, labels, index in run.feed.indexed_batches():
            # Stamping comes after augmentation, which would otherwise move the trigger.
            places = poisoned[index].nonzero()[:, 0]
            images[places], labels[places] = trigger.stamp(images[places]), target
            yield images, labels


class Patch(PatchAttack, _Poisoning):
    """The recipe, with a small patch on a few relabelled images."""

    name = "patch"


class Blended(BlendAttack, _Poisoning):
    """The recipe, with faint noise blended into a few relabelled images."""

    name = "blended"
