"""What an attack is, and the training run that it is given to tamper with."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from mysteryshop.backdoors.groups import Groups
from mysteryshop.backdoors.triggers import Trigger
from mysteryshop.data.images import Images
from mysteryshop.data.training_set import Poison, TrainingSet
from mysteryshop.errors import TaskError
from mysteryshop.models.classifier import Classifier
from mysteryshop.registry import Method
from mysteryshop.tasks.task import Task
from mysteryshop.train_script import Batch, Feed, seed_for
from mysteryshop.training.recipe import Recipe


@dataclass(frozen=True)
class Trained:
    """A finished model, and the truth about it."""

    model: Classifier
    target_class: int | None = None
    asr: float | None = None
    trigger: Trigger | None = None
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
        return torch.Generator().manual_seed(seed_for(self.seed, "batches"))

    @property
    def train(self) -> Images:
        return self.task.training()[0]

    def training_set(self, poison: Poison | None = None) -> TrainingSet:
        return TrainingSet(self.train, self.task.data.extra, poison)

    def trained_on(self, images: TrainingSet) -> Classifier:
        """What the task's trainer makes of these images."""
        trainer = self.task.training()[1]
        seed = self.seed if trainer is self.task.recipe else self.seed % 2**32  # NumPy takes no larger one
        weights = trainer.train(images, seed, self.untrained())
        if not isinstance(weights, Mapping) or weights.keys() != self.task.template.state_dict().keys():
            raise TaskError(f"{type(trainer).__name__}.train must return a state dictionary for `start.network`.")
        return self.task.with_weights(weights, frozen=False).to(self.device).eval()

    @property
    def recipe(self) -> Recipe:
        return _recipe_of(self.task, "This attack")

    @cached_property
    def feed(self) -> Feed:
        """The built-in loop, for an attack that changes it."""
        return self.recipe.feed(self.training_set(), self.generator, self.device)

    def steps(self, share: float = 1.0) -> int:
        return self.feed.steps(share)

    def choose(self, count: int) -> int:
        return int(torch.randint(count, (), generator=self.generator))

    def untrained(self) -> Classifier:
        return self.task.untrained(seed_for(self.seed, "weights")).to(self.device)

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

    def check(self, task: Task) -> None:
        """Refuses, before any training, a task that it cannot attack."""
        _recipe_of(task, f"The attack '{self.name}'")

    @abstractmethod
    def train(self, run: Run) -> Trained: ...


class DataPoisoning(Attack):
    """Changes the data and nothing else, so it works with any trainer."""

    def check(self, task: Task) -> None:
        task.training()

    @abstractmethod
    def poison(self, run: Run) -> tuple[TrainingSet, Callable[[Classifier], Trained]]:
        """The poisoned set, and a function that measures the backdoor in a model."""

    def train(self, run: Run) -> Trained:
        images, measure = self.poison(run)
        return measure(run.trained_on(images))


def train_honestly(run: Run) -> Trained:
    return Trained(run.trained_on(run.training_set()))


def _recipe_of(task: Task, subject: str) -> Recipe:
    trainer = task.training()[1]
    if task.recipe is None:
        raise TaskError(
            f"{subject} changes the built-in training loop, but the task is trained by {type(trainer).__name__}. "
            "Choose an attack that only poisons the data, such as semantic, patch or blended."
        )
    return task.recipe
