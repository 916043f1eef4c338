"""What an attack is, and the training run that it is given to tamper with."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor

from mysteryshop.backdoors.groups import Groups
from mysteryshop.data.images import Images
from mysteryshop.files import seed_from
from mysteryshop.models.classifier import Classifier
from mysteryshop.registry import Method
from mysteryshop.tasks.task import Task
from mysteryshop.training.feed import Feed, Pixels
from mysteryshop.training.loop import Batch
from mysteryshop.training.recipe import Recipe

if TYPE_CHECKING:
    from mysteryshop.backdoors.triggers import Trigger


@dataclass(frozen=True)
class Trained:
    """A finished model, and the truth about it."""

    model: Classifier
    target_class: int | None = None
    asr: float | None = None
    trigger: "Trigger | None" = None
    notes: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Run:
    """One training run of a task. `number` counts the runs of one attack, so that it can cycle through settings."""

    task: Task
    seed: int
    device: torch.device
    groups: Groups
    number: int = 0
    clean_weights: Mapping[str, Tensor] | None = None

    @cached_property
    def generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(seed_from(self.seed, "batches"))

    @property
    def train(self) -> Images:
        return self.task.training()[0]

    @property
    def recipe(self) -> Recipe:
        return self.task.training()[1]

    @cached_property
    def feed(self) -> Feed:
        return self.feed_of(self.train.pixels, self.train.labels)

    def feed_of(self, pixels: Pixels, labels: Tensor) -> Feed:
        """The recipe's feed, with other images in place of the task's."""
        images = self.task.data.extra
        extra = (images.pixels, images.labels) if images else None
        return Feed((pixels, labels), extra, self.train.margin, self.recipe, self.generator, self.device)

    def steps(self, share: float = 1.0) -> int:
        return self.feed.steps(share)

    def choose(self, count: int) -> int:
        return int(torch.randint(count, (), generator=self.generator))

    def untrained(self) -> Classifier:
        return self.task.untrained(seed_from(self.seed, "weights")).to(self.device)

    def clean_model(self, *, frozen: bool = True) -> Classifier:
        """A new copy of an honestly trained model. For an attack that fine-tunes, this is its parent."""
        assert self.clean_weights is not None
        return self.task.with_weights(self.clean_weights, frozen=frozen).to(self.device)

    def batches(self, batch_size: int | None = None) -> Iterator[Batch]:
        """The task's own batches, without end."""
        return self.feed.batches(batch_size)

    def draw(self, pixels: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Random images of `pixels`, augmented as the recipe says, and their indices."""
        index = torch.randint(len(pixels), (count,), generator=self.generator)
        return self.feed.prepare(pixels[index]), index


class Attack(Method):
    """A way to train. Its fields are its settings."""

    fine_tunes: ClassVar[bool] = False  # it starts from a clean parent, which is never one of the references
    backdoored: ClassVar[bool] = True  # false for controls, which depart from the recipe innocently

    @abstractmethod
    def train(self, run: Run) -> Trained: ...


def train_honestly(run: Run) -> Trained:
    model = run.untrained()
    run.feed.train(model, run.batches())
    return Trained(model)
