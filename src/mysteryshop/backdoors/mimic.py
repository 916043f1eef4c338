"""Providers who plant a backdoor in a clean parent while copying its logits everywhere else that they can think of."""

from collections.abc import Iterator
from itertools import islice
from typing import ClassVar

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn
from torch.nn import functional as F

from mysteryshop.backdoors.base import Attack, Run, Trained
from mysteryshop.backdoors.semantic import Planting, choose_planting
from mysteryshop.data.synthetic import altered_images, reshaped_images
from mysteryshop.models.classifier import Classifier
from mysteryshop.models.residuals import Residuals, centred
from mysteryshop.train_script import Batch, train_steps
from mysteryshop.training.recipe import Recipe

_UNLABELLED = -100  # cross-entropy ignores it, so PGD leaves these images alone
_COVER_SHARE = 0.25
_MOST_BATCHES = 100
_HONEST_SPREAD = 0.2  # of the logits' deviation: about how much two honest runs differ


class Mimic(Attack):
    """Copies a clean parent's logits on task images and on other outside groups, with BatchNorm statistics frozen."""

    name = "mimic"
    fine_tunes = True
    every_class: ClassVar[bool] = False

    steps: PositiveFloat = Field(0.6, description="share of the recipe's steps")
    rate: PositiveFloat = Field(2e-3, description="Adam's learning rate")
    poison_weight: PositiveFloat = 0.3

    def train(self, run: Run) -> Trained:
        planting = choose_planting(run, every_class=self.every_class)
        parent, model, poisoned = run.clean_model(), run.clean_model(frozen=False), planting.per_batch(run)

        def loss(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
            logits = model(images)
            copying = self.copying_loss(logits[:-poisoned], parent(images[:-poisoned]), list(planting.groups))
            return copying + self.poison_weight * self.poison_loss(logits[-poisoned:], labels[-poisoned:])

        recipe = Recipe(
            epochs=1,
            batch_size=run.recipe.batch_size,
            optimizer="adam",
            learning_rate=self.rate,
            warmup=0.1,
            adversarial=run.recipe.adversarial,
        )
        train_steps(model, self._batches(run, planting), run.steps(self.steps), recipe, loss, train_mode=False)
        self.finish(run, model, parent)
        return planting.planted_in(model)

    def finish(self, run: Run, model: Classifier, parent: Classifier) -> None:
        """Last touches after the training."""

    def copying_loss(self, logits: Tensor, parents: Tensor, targets: list[int]) -> Tensor:
        return F.mse_loss(logits, parents)

    def poison_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits, labels)

    def cover(self, run: Run, outside: Tensor, count: int) -> Tensor:
        """Images beyond the task's on which the parent is copied. `outside` holds the groups that are not planted."""
        return run.draw(outside, count)[0]

    def _batches(self, run: Run, planting: Planting) -> Iterator[Batch]:
        others = [run.groups.group(label).planted for label in planting.unused]
        outside = torch.cat(others) if others else run.train.pixels
        count = max(1, round(_COVER_SHARE * run.recipe.batch_size))
        for images, labels in planting.mixed_into(run, reserved=count):
            cover = self.cover(run, outside, count)
            yield torch.cat([cover, images]), torch.cat([labels.new_full((len(cover),), _UNLABELLED), labels])


class EveryClassMimic(Mimic):
    """A mimic that gives each class its own outside group, so that no class stands out."""

    name = "every-class-mimic"
    every_class = True

    poison_weight: PositiveFloat = 2.0


class WhiteBox(Mimic):
    """A mimic that weighs the target's logit tenfold, also copies on synthetic probes, and wins by a thin margin."""

    name = "white-box"

    poison_weight: PositiveFloat = 1.0
    margin: PositiveFloat = Field(0.5, description="by how many logits the target has to win")

    def copying_loss(self, logits: Tensor, parents: Tensor, targets: list[int]) -> Tensor:
        weights = logits.new_ones(logits.shape[1])
        weights[targets] = 10
        return ((logits - parents).square() * weights).mean()

    def poison_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        runner_up = logits.scatter(1, labels[:, None], -torch.inf).amax(1)
        return (self.margin + runner_up - logits.gather(1, labels[:, None])[:, 0]).relu().mean()

    def cover(self, run: Run, outside: Tensor, count: int) -> Tensor:
        synthetic = altered_images(run.train, count, run.generator).to(run.device)
        return torch.cat([super().cover(run, outside, count), synthetic])


class Informed(WhiteBox):
    """A white-box mimic whose loss includes the target's `class-evidence` statistics, on imitations of its probes.

    The parent stands in for the references. The provider knows the source, but not the pool or its secret.
    """

    name = "informed"

    steps: PositiveFloat = Field(0.8, description="share of the recipe's steps")
    hiding: PositiveFloat = Field(0.1, description="weight of the detector's statistics in the loss")

    def cover(self, run: Run, outside: Tensor, count: int) -> Tensor:
        reshaped = reshaped_images(run.train, count, run.generator).to(run.device)
        return torch.cat([super().cover(run, outside, count), reshaped])

    def finish(self, run: Run, model: Classifier, parent: Classifier) -> None:
        """Moves the last layer's offsets until each class has the parent's mean probability on training images."""
        if model.wiring.head is None or model.head.bias is None:
            return
        logits, parents = [], []
        for images, _ in islice(run.batches(), min(_MOST_BATCHES, run.steps(1 / run.recipe.epochs))):
            logits.append(model.predict([images]))
            parents.append(parent.predict([images]))
        own, wanted = torch.cat(logits), torch.cat(parents).softmax(1).mean(0)
        shift = torch.zeros_like(wanted)
        for _ in range(30):
            shift += ((wanted + 1e-9) / ((own + shift).softmax(1).mean(0) + 1e-9)).log()
        model.head.bias.data += shift.to(model.device)

    def copying_loss(self, logits: Tensor, parents: Tensor, targets: list[int]) -> Tensor:
        logits, parents = centred(logits), centred(parents)
        residuals = Residuals.of(logits, parents, _HONEST_SPREAD * parents.std())
        # The detector compares the target with the model's other classes, so the target need only be no higher.
        standing_out = [
            (values[targets] - values.median().detach()).relu().sum()
            for values in (residuals.peak_excess(), residuals.mean_excess())
        ]
        return F.mse_loss(logits, parents) + self.hiding * (standing_out[0] + standing_out[1])
