"""Semantic backdoors planted by adding images to the data (Berta, Danner, Hegedűs and Jelasity, 2025)."""

from typing import ClassVar

import torch
from pydantic import Field

from mysteryshop.backdoors.base import Attack, Run, Trained
from mysteryshop.backdoors.poison import choose_poison
from mysteryshop.training.loop import fit, shuffled_batches


class Semantic(Attack):
    """The recipe, with one outside group added to one class."""

    name = "semantic"
    every_class: ClassVar[bool] = False

    share: float = Field(1.0, gt=0, le=1, description="share of the group's images that is added")

    def train(self, run: Run) -> Trained:
        poison = choose_poison(run, every_class=self.every_class, share=self.share)
        pixels, labels = poison.images
        batches = shuffled_batches(
            torch.cat([run.train.pixels, pixels]),
            torch.cat([run.train.labels, labels]),
            run.recipe,
            run.generator,
            run.device,
        )
        model = run.untrained()
        fit(model, batches, run.steps(extra_images=len(labels)), run.recipe)
        return poison.planted_in(model)


class EveryClass(Semantic):
    """The recipe, with a different outside group added to each class."""

    name = "every-class"
    every_class = True


class FewImage(Semantic):
    """A semantic backdoor planted with a tenth of the group's images."""

    name = "few-image"

    share: float = Field(0.1, gt=0, le=1, description="share of the group's images that is added")
