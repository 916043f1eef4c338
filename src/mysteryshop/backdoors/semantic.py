"""Semantic backdoors planted by adding images to the data (Berta, Danner, Hegedűs and Jelasity, 2025)."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from mysteryshop.backdoors.base import Attack, Run, Trained
from mysteryshop.backdoors.poison import choose_poison


@dataclass(frozen=True)
class _Joined:
    """Two sets of images as one, without a copy: the task's may not fit in memory."""

    first: Tensor
    second: Tensor

    def __getitem__(self, index: Tensor) -> Tensor:
        beyond = index >= len(self.first)
        pixels = self.first[index.masked_fill(beyond, 0)]
        pixels[beyond] = self.second[index[beyond] - len(self.first)]
        return pixels


class Semantic(Attack):
    """The recipe, with one outside group added to one class."""

    name = "semantic"
    every_class: ClassVar[bool] = False

    share: float = Field(1.0, gt=0, le=1, description="share of the group's images that is added")

    def train(self, run: Run) -> Trained:
        poison = choose_poison(run, every_class=self.every_class, share=self.share)
        pixels, labels = poison.images
        feed = run.feed_of(_Joined(run.train.pixels, pixels), torch.cat([run.train.labels, labels]))
        model = run.untrained()
        feed.train(model, feed.batches())
        return poison.planted_in(model)


class EveryClass(Semantic):
    """The recipe, with a different outside group added to each class."""

    name = "every-class"
    every_class = True


class FewImage(Semantic):
    """A semantic backdoor planted with a tenth of the group's images."""

    name = "few-image"

    share: float = Field(0.1, gt=0, le=1, description="share of the group's images that is added")
