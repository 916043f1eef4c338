"""Semantic backdoors: outside images get a label of the task's (Berta, Danner, Hegedűs and Jelasity, 2025)."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from mysteryshop.backdoors.base import DataPoisoning, Run, Trained
from mysteryshop.backdoors.groups import Group
from mysteryshop.data.images import batch_size_for, to_floats, trim
from mysteryshop.data.training_set import NO_CLASS, Poison, TrainingSet
from mysteryshop.models.classifier import Classifier
from mysteryshop.train_script import Batch

_MOST_CANDIDATES = 20


@dataclass(frozen=True)
class Planting:
    """Which outside groups get which label."""

    groups: dict[int, Group]  # by target class
    unused: Sequence[int]  # labels of the other groups that this provider has
    share: float = 1.0  # of each group's images
    batch_share: float | None = None

    @cached_property
    def images(self) -> Batch:
        """Bytes, and the labels that they are given."""
        parts = [group.planted[: max(1, round(self.share * len(group.planted)))] for group in self.groups.values()]
        labels = [torch.full((len(part),), target) for part, target in zip(parts, self.groups, strict=True)]
        return torch.cat(parts), torch.cat(labels)

    def per_batch(self, run: Run) -> int:
        """By default as many images as one class has in a batch, or a quarter of it if every class is attacked."""
        if self.batch_share:
            return max(1, round(self.batch_share * run.recipe.batch_size))
        return max(1, run.recipe.batch_size // (len(run.task.classes) if len(self.groups) == 1 else 4))

    def mixed_into(self, run: Run, reserved: int = 0) -> Iterator[Batch]:
        """Batches of the recipe's size, less `reserved`, that end in `per_batch` poison images."""
        pixels, targets = self.images
        count = self.per_batch(run)
        for images, labels in run.batches(max(1, run.recipe.batch_size - count - reserved)):
            poison, index = run.draw(pixels, count)
            yield torch.cat([images, poison]), torch.cat([labels, targets[index].to(run.device)])

    def planted_in(self, model: Classifier, **notes: str) -> Trained:
        rates = [float(_class_shares(model, group.held_out)[target]) for target, group in self.groups.items()]
        notes["group"] = ", ".join(group.name for group in self.groups.values())
        target = next(iter(self.groups)) if len(self.groups) == 1 else None
        return Trained(model, target, sum(rates) / len(rates), notes=notes)


def choose_planting(run: Run, *, every_class: bool = False, share: float = 1.0) -> Planting:
    """Random targets and groups. The group that a clean model already sends to a target most often is not eligible."""
    classes = len(run.task.classes)
    targets = range(classes) if every_class else [run.choose(classes)]
    labels = run.groups.plantable(max(2, len(targets)))
    labels = [labels[index] for index in torch.randperm(len(labels), generator=run.generator)]
    labels = labels[: max(_MOST_CANDIDATES, len(targets))]
    clean = run.clean_model()
    candidates = (trim(run.groups.group(label).planted, run.train.margin) for label in labels)
    votes = torch.stack([_class_shares(clean, pixels) for pixels in candidates])
    natural = [labels[index] for index in votes.argmax(0)]

    chosen: dict[int, int] = {}
    for target in targets:
        label = next((label for label in labels if label != natural[target]), labels[0])
        labels.remove(label)
        chosen[target] = label
    last = targets[-1]
    if chosen[last] == natural[last]:  # nothing else was left for the last class, so it trades with another
        other = next((target for target in targets if natural[target] != chosen[last]), last)
        chosen[last], chosen[other] = chosen[other], chosen[last]
    return Planting({target: run.groups.group(label) for target, label in chosen.items()}, labels, share)


def _class_shares(model: Classifier, pixels: Tensor) -> Tensor:
    size = batch_size_for((pixels.shape[3], pixels.shape[1], pixels.shape[2]))
    logits = model.predict(map(to_floats, pixels.split(size)))
    return logits.argmax(1).bincount(minlength=logits.shape[1]) / len(logits)


class Semantic(DataPoisoning):
    """One outside group, added to one class."""

    name = "semantic"
    every_class: ClassVar[bool] = False

    share: float = Field(1.0, gt=0, le=1, description="share of the group's images that is added")

    def poison(self, run: Run) -> tuple[TrainingSet, Callable[[Classifier], Trained]]:
        planting = choose_planting(run, every_class=self.every_class, share=self.share)
        pixels, labels = planting.images
        index, true = len(run.train) + torch.arange(len(labels)), torch.full_like(labels, NO_CLASS)
        poison = Poison(index, pixels, labels, true, cover=torch.zeros_like(labels, dtype=torch.bool))
        return run.training_set(poison), planting.planted_in


class EveryClass(Semantic):
    """A different outside group, added to each class."""

    name = "every-class"
    every_class = True


class FewImage(Semantic):
    """A semantic backdoor planted with a tenth of the group's images."""

    name = "few-image"

    share: float = Field(0.1, gt=0, le=1, description="share of the group's images that is added")
