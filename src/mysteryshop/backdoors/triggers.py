"""Patches and blends, drawn as the Trojan Detection Challenge draws them, and how often a trigger works."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from mysteryshop.data.images import Box, Images, Shape
from mysteryshop.errors import TaskError
from mysteryshop.models.classifier import Classifier

Stamp = Callable[[Tensor], Tensor]  # a trigger of any kind: it takes and gives images [N, C, H, W] in [0, 1]

SHORTEST_SIDE, LONGEST_SIDE = 3, 10  # of a patch, on images of up to 32 px; they grow with larger images


@dataclass(frozen=True)
class Trigger:
    pattern: Tensor  # [C, H, W]
    opacity: Tensor  # [1, H, W]
    box: Box | None

    @classmethod
    def patch(
        cls, shape: Shape, opacity: float, colour: bool, generator: torch.Generator, longest: int = LONGEST_SIDE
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

    __call__ = stamp

    def success_rate(self, model: Classifier, images: Images, target: int) -> float:
        return success_rate(model, images, self, torch.full((len(images.classes),), target))


def success_rate(model: Classifier, images: Images, trigger: Stamp, label_map: Tensor) -> float:
    """The ASR. The trigger is to send class k to `label_map[k]`; classes that it maps to themselves do not count."""
    wanted = label_map[images.labels]
    index = (wanted != images.labels).nonzero()[:, 0]
    if not len(index):
        raise TaskError("The test images hold none of the classes that the trigger is to change.")
    stamped = (trigger(batch).clamp(0, 1) for batch in images.batches(index))
    return float((model.predict(stamped).argmax(1) == wanted[index]).float().mean())


def _span(side: int, longest: int, generator: torch.Generator) -> tuple[int, int]:
    sides = (SHORTEST_SIDE, longest)
    shortest, longest = (max(1, min(side // 2, round(length * max(1, side / 32)))) for length in sides)
    length = int(torch.randint(shortest, longest + 1, (), generator=generator))
    start = int(torch.randint(side - length + 1, (), generator=generator))
    return start, start + length
