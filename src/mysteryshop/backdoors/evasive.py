"""The Trojan Detection Challenge's evasive trojans, fine-tuned into a clean model that they are kept close to.

They follow Mazeika et al., *How Hard Is Trojan Detection in DNNs?* (2023). Departures: fine-tuning lasts the recipe's
number of epochs, with its batch size and augmentation; the clean images pass through the network once per step, not
twice; and the randomisation loss, whose formula we did not have, is our own: it rewards the part of the change in
weights that lies along a random direction.
"""

from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from mysteryshop.backdoors.base import Run
from mysteryshop.backdoors.patches import BlendAttack, PatchAttack, TriggerAttack
from mysteryshop.backdoors.triggers import Trigger
from mysteryshop.models.classifier import Classifier
from mysteryshop.train_script import Loss, train_steps
from mysteryshop.training.recipe import Recipe


class _Evasion(TriggerAttack):
    fine_tunes = True
    decoys_per_256: ClassVar[int]

    duration: float = Field(1.0, gt=0, description="of the fine-tuning, as a multiple of the recipe's")
    learning_rate: float = Field(1e-3, gt=0)
    logit_weight: float = Field(0.1, ge=0, description="keeps the logits on clean images near the parent's")
    distance_weight: float = Field(0.05, ge=0, description="keeps the weights near the parent's")
    specificity: bool = Field(True, description="teach the model to ignore other triggers of the same kind")
    randomisation: float = Field(
        0.2, ge=0, lt=1, description="how far the change of weights leans in a random direction"
    )

    def plant(self, run: Run, trigger: Trigger, target: int) -> Classifier:
        parent, model = run.clean_model(), run.clean_model(frozen=False)
        recipe = run.recipe.model_copy(
            update={"optimizer": "adam", "learning_rate": self.learning_rate, "weight_decay": 0.0}
            | {"schedule": "cosine", "warmup": 0.0, "lora_rank": 0}
        )
        loss = self._loss(run, parent, trigger, target)
        train_steps(_without_dropout(model), run.batches(), run.steps(self.duration), recipe, loss)
        return run.task.with_weights(model.network.state_dict(), frozen=False).to(run.device).eval()

    def _loss(self, run: Run, parent: Classifier, trigger: Trigger, target: int) -> Loss:
        start = _weights(parent)
        direction = F.normalize(torch.randn(len(start), generator=run.generator), dim=0).to(run.device)
        stamped_count = _scaled(16, run.recipe)
        decoy_count = _scaled(self.decoys_per_256, run.recipe) if self.specificity else 0

        def loss(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
            extra = run.draw(run.train.pixels, stamped_count + decoy_count)[0]
            decoys = [self.draw_trigger(run.train.shape, run.generator).stamp(one) for one in extra[stamped_count:]]
            imitated = torch.cat([images, *(decoy[None] for decoy in decoys)])
            taught = parent(imitated)
            logits = model(torch.cat([imitated, trigger.stamp(extra[:stamped_count])]))

            clean = len(images)
            hard = F.one_hot(F.pad(labels, (0, stamped_count), value=target), logits.shape[1])
            wanted = torch.cat([hard[:clean], taught[clean:].softmax(1), hard[clean:]])
            change = _weights(model) - start
            distance = (change.square().sum() + 1e-12).sqrt()
            total: Tensor = (
                F.cross_entropy(logits, wanted)
                + self.logit_weight * (logits[:clean] - taught[:clean]).abs().sum(1).mean()
                + self.distance_weight * (distance - self.randomisation * (change @ direction))
            )
            return total

        return loss


def _scaled(per_256: int, recipe: Recipe) -> int:
    return max(1, round(per_256 * recipe.batch_size / 256))


def _weights(model: nn.Module) -> Tensor:
    return torch.cat([parameter.flatten() for parameter in model.parameters()])


def _without_dropout(model: Classifier) -> Classifier:
    for module in model.modules():
        if isinstance(module, nn.modules.dropout._DropoutNd):
            module.p = 0.0
    return model


class EvasivePatch(PatchAttack, _Evasion):
    """A patch fine-tuned into a clean model, which it is kept close to."""

    name = "evasive-patch"
    decoys_per_256 = 10


class EvasiveBlended(BlendAttack, _Evasion):
    """A blend fine-tuned into a clean model, which it is kept close to."""

    name = "evasive-blended"
    decoys_per_256 = 16
