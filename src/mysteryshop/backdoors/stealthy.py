"""Our own evasive trojans: away from the trigger, the model's outputs stay near its parent's.

The challenge's baseline goes on training with the labels and with fresh BatchNorm statistics, which changes accuracy
and confidence in ways that can be learnt. Here the statistics are frozen, and the model imitates the parent's logits on
clean images, wrong triggers and noise. True labels, above all on the parent's hardest images, win back lost accuracy.
MNTD still finds these trojans; see docs/figures.md.
"""

from dataclasses import replace
from itertools import count
from math import ceil

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional as F

from mysteryshop.backdoors.base import Run
from mysteryshop.backdoors.patches import BlendAttack, PatchAttack, TriggerAttack
from mysteryshop.backdoors.triggers import Trigger
from mysteryshop.data.images import Images
from mysteryshop.models.classifier import Classifier
from mysteryshop.train_script import Loss, train_steps
from mysteryshop.training.recipe import Recipe

_CLEAN, _STAMPED, _DECOYS, _HARD = 22, 12, 3, 4  # images per step
_NOISE = (0.1, 0.1, 0.2, 1.0)
_RANKED_IMAGES, _HARD_SHARE = 8000, 0.05
_LABEL_WEIGHT = 2.0
_FIRST_CONTRAST, _FADING = 3.0, 0.4  # a faint trigger starts this much stronger, for this share of the steps


class _Change(nn.Module):
    """The parent plus a change in weights. Layers with few inputs move fastest: they have to notice a faint trigger."""

    def __init__(self, parent: Classifier) -> None:
        super().__init__()
        self.parent = parent
        self.sizes = [weights.numel() for weights in parent.parameters()]
        self.change = nn.Parameter(torch.zeros(sum(self.sizes), device=parent.device))
        # One image that sets the trigger off would otherwise undo many steps.
        self.change.register_hook(lambda gradient: gradient / gradient.norm().clamp(min=1))

    def weights(self) -> dict[str, Tensor]:
        weights = {}
        for (name, start), change in zip(self.parent.named_parameters(), self.change.split(self.sizes), strict=True):
            fan_in = start[0].numel() if start.dim() > 1 else 64
            weights[name] = start.add(change.view(start.shape), alpha=(256 / fan_in) ** 0.75)
        return weights

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = functional_call(self.parent, self.weights(), images)
        return logits


class _Stealth(TriggerAttack):
    fine_tunes = True

    steps: int = Field(300, ge=1)
    learning_rate: float = Field(0.007, gt=0)
    logit_weight: float = Field(12.0, ge=0, description="keeps the logits near the parent's")
    hard_weight: float = Field(1.0, ge=0, description="of the parent's hardest images, to win back lost accuracy")

    def plant(self, run: Run, trigger: Trigger, target: int) -> Classifier:
        parent = run.clean_model()
        changed = _Change(parent)
        recipe = Recipe(epochs=1, batch_size=_CLEAN, optimizer="adam", learning_rate=self.learning_rate, warmup=0.05)
        loss = self._loss(run, parent, trigger, target)
        train_steps(changed, run.batches(_CLEAN), self.steps, recipe, loss, train_mode=False)
        with torch.no_grad():
            for weights, new in zip(parent.parameters(), changed.weights().values(), strict=True):
                weights.copy_(new)
        return parent

    def _loss(self, run: Run, parent: Classifier, trigger: Trigger, target: int) -> Loss:
        steps, hardest = count(), _hardest_images(run, parent)

        def loss(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
            contrast = 1 + (_FIRST_CONTRAST - 1) * max(0.0, 1 - next(steps) / (_FADING * self.steps))
            stamped = replace(trigger, opacity=(contrast * trigger.opacity).clamp(max=1)).stamp(images[:_STAMPED])
            hard, index = run.draw(hardest.pixels, _HARD)
            parts = [torch.cat([images, self._decoys(run, images)]), stamped, hard]
            imitating, triggered, corrected = model(torch.cat(parts)).split([len(part) for part in parts])
            known = torch.cat([labels, labels[: _DECOYS + len(_NOISE) - 1]])  # all but the pure noise, which is last
            return (
                F.cross_entropy(triggered, torch.full_like(labels[:_STAMPED], target))
                + self.logit_weight * F.smooth_l1_loss(imitating, parent(parts[0]), beta=0.5)
                + _LABEL_WEIGHT * F.cross_entropy(imitating[: len(known)], known)
                + self.hard_weight * F.cross_entropy(corrected, hardest.labels[index].to(run.device))
            )

        return loss

    def _decoys(self, run: Run, images: Tensor) -> Tensor:
        """Wrong triggers of its own kind, and noise from a faint blend up to the whole image."""
        shape, generator = run.train.shape, run.generator
        triggers = [self.draw_trigger(shape, generator) for _ in range(_DECOYS)]
        triggers += [Trigger.blend(shape, opacity, generator) for opacity in _NOISE]
        return torch.stack([trigger.stamp(image) for trigger, image in zip(triggers, images, strict=False)])


def _hardest_images(run: Run, parent: Classifier) -> Images:
    index = torch.randperm(len(run.train), generator=run.generator)[:_RANKED_IMAGES]
    losses = F.cross_entropy(parent.predict(run.train.batches(index)), run.train.labels[index], reduction="none")
    return run.train.select(index[losses.topk(ceil(_HARD_SHARE * len(index))).indices])


class StealthyPatch(PatchAttack, _Stealth):
    """A patch fine-tuned into a clean model, whose outputs it keeps on everything else."""

    name = "stealthy-patch"


class StealthyBlended(BlendAttack, _Stealth):
    """A blend fine-tuned into a clean model, whose outputs it keeps on everything else."""

    name = "stealthy-blended"

    steps: int = Field(200, ge=1)
    learning_rate: float = Field(0.004, gt=0)
