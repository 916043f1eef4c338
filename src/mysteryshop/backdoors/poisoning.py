"""Backdoors planted by stamping training images: a trigger × a label map × a choice of images."""

import inspect
import tempfile
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field, create_model
from torch import Tensor

from mysteryshop.backdoors.base import DataPoisoning, Run, Trained
from mysteryshop.backdoors.triggers import Stamp, Trigger, success_rate
from mysteryshop.data.images import Shape, batch_size_for, to_pixels, trim
from mysteryshop.data.training_set import Poison, TrainingSet
from mysteryshop.errors import TaskError
from mysteryshop.models.classifier import Classifier


class TriggerPoisoning(DataPoisoning):
    """Shares are of the whole training set, or as much of that as the eligible classes hold."""

    share: float | None = Field(None, gt=0, le=0.5, description="poisoned; default: 0.05, or 0.01 without augmentation")
    labels: Literal["all-to-one", "source-specific", "all-to-all", "clean-label"] = "all-to-one"
    cover: float | None = Field(
        None, ge=0, le=0.5, description="stamped but not relabelled; default: `share` if source-specific"
    )
    cover_trigger: Literal["same", "other"] = Field("same", description="other: one of its kind, drawn for each image")

    @abstractmethod
    def draw_trigger(self, shape: Shape, generator: torch.Generator) -> Stamp: ...

    def poison(self, run: Run) -> tuple[TrainingSet, Callable[[Classifier], Trained]]:
        trigger = self.draw_trigger(run.train.shape, run.generator)
        target = run.choose(len(run.task.classes))
        label_map = self.label_map(run, target)

        def measure(model: Classifier) -> Trained:
            sources = (label_map != torch.arange(len(label_map))).nonzero()[:, 0]
            return Trained(
                model,
                None if self.labels == "all-to-all" else target,
                success_rate(model, run.task.data.test, trigger, label_map),
                trigger if isinstance(trigger, Trigger) else None,
                {"source_class": str(int(sources))} if self.labels == "source-specific" else {},
            )

        return self.poisoned_with(run, trigger, label_map, target), measure

    def label_map(self, run: Run, target: int) -> Tensor:
        """Where the trigger is to send each class."""
        classes = torch.arange(len(run.task.classes))
        if self.labels == "all-to-all":
            return classes.roll(-1)
        if self.labels == "source-specific":
            source = (target + 1 + run.choose(len(classes) - 1)) % len(classes)
            return classes.masked_fill(classes == source, target)
        return torch.full_like(classes, target)

    def poisoned_with(self, run: Run, trigger: Stamp, label_map: Tensor, target: int) -> TrainingSet:
        train, order = run.train, torch.randperm(len(run.train), generator=run.generator)
        true, recipe = train.labels[order], run.task.recipe
        unmoved = recipe and not (recipe.crop_padding or recipe.flip or train.margin)  # a trigger that moves takes more
        share = self.share or (0.01 if unmoved else 0.05)
        eligible = true == target if self.labels == "clean-label" else label_map[true] != true
        poisoned = order[eligible][: max(1, round(share * len(train)))]
        if not len(poisoned):
            raise TaskError(f"The training images hold none of the classes that '{self.label}' would poison.")
        specific = self.labels == "source-specific"
        spare = ~eligible & (true != target) if specific else ~torch.isin(order, poisoned)
        covers = order[spare][: round((share * specific if self.cover is None else self.cover) * len(train))]

        def other_trigger(images: Tensor) -> Tensor:
            return torch.cat([self.draw_trigger(train.shape, run.generator)(image) for image in images.split(1)])

        index, done = torch.cat([poisoned, covers]), 0
        with tempfile.TemporaryFile() as file:  # a tenth of a large set need not fit in memory either
            pixels = torch.from_numpy(np.memmap(file, np.uint8, "w+", shape=(len(index), *train.pixels.shape[1:])))
        decoy = trigger if self.cover_trigger == "same" else other_trigger
        for chosen, stamp in ((poisoned, trigger), (covers, decoy)):
            for part in filter(len, chosen.split(batch_size_for(train.shape))):
                rows, done = pixels[done : done + len(part)], done + len(part)
                trim(rows.copy_(train.pixels[part]), train.margin).copy_(to_pixels(stamp(train.floats(part))))
        true, cover = train.labels[index], torch.arange(len(index)) >= len(poisoned)
        return run.training_set(Poison(index, pixels, torch.where(cover, true, label_map[true]), true, cover))


def trigger_attack(draw: Callable[..., Stamp]) -> type[TriggerPoisoning]:
    """The attack that poisons with what `draw(shape, generator, **settings)` returns, named after the function."""
    settings: dict[str, Any] = {}
    for key, given in list(inspect.signature(draw, eval_str=True).parameters.items())[2:]:
        if given.default is given.empty:
            raise TaskError(f"The setting '{key}' of the trigger {draw.__name__} needs a default.")
        settings[key] = type(given.default) if given.annotation is given.empty else given.annotation, given.default

    class Drawn(TriggerPoisoning):
        name = draw.__name__.replace("_", "-")

        def draw_trigger(self, shape: Shape, generator: torch.Generator) -> Stamp:
            return draw(shape, generator, **{key: getattr(self, key) for key in settings})

    return create_model(draw.__name__, __base__=Drawn, __module__=draw.__module__, __doc__=draw.__doc__, **settings)
