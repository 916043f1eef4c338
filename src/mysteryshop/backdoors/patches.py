"""The Trojan Detection Challenge's attacks: a patch or a blend sends every image to one class."""

from abc import abstractmethod

import torch
from pydantic import Field

from mysteryshop.backdoors.base import Attack, Run, Trained
from mysteryshop.backdoors.poisoning import TriggerPoisoning
from mysteryshop.backdoors.triggers import LONGEST_SIDE, SHORTEST_SIDE, Trigger
from mysteryshop.data.images import Shape
from mysteryshop.models.classifier import Classifier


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
    longest: int = Field(LONGEST_SIDE, ge=SHORTEST_SIDE, description="side, on images of up to 32 px")

    def draw_trigger(self, shape: Shape, generator: torch.Generator) -> Trigger:
        return Trigger.patch(shape, self.opacity, self.colour, generator, self.longest)


class BlendAttack(TriggerAttack):
    opacity: float = Field(0.1, gt=0, le=1)

    def draw_trigger(self, shape: Shape, generator: torch.Generator) -> Trigger:
        return Trigger.blend(shape, self.opacity, generator)


class _Poisoning(TriggerPoisoning, TriggerAttack):
    @abstractmethod
    def draw_trigger(self, shape: Shape, generator: torch.Generator) -> Trigger: ...

    def plant(self, run: Run, trigger: Trigger, target: int) -> Classifier:
        return run.trained_on(self.poisoned_with(run, trigger, self.label_map(run, target), target))


class Patch(PatchAttack, _Poisoning):
    """A small patch on a few relabelled images."""

    name = "patch"


class Blended(BlendAttack, _Poisoning):
    """Faint noise blended into a few relabelled images."""

    name = "blended"
