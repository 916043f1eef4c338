"""The Trojan Detection Challenge's specificity detector (Mazeika et al., 2023): wrong triggers fire a backdoor too.

The score is minus the entropy of the mean posterior on stamped images, averaged over random triggers. Departures:

- Every model meets the same triggers and images. The authors draw new ones each time, which only adds noise.
- The mean is over images, where the authors average batches of unequal size.
- The class that the triggers favour most is named as the target, and `two_sided` is an addition.
"""

import torch
from pydantic import Field

from mysteryshop.backdoors.triggers import Trigger
from mysteryshop.detectors.base import Context
from mysteryshop.detectors.methods.accuracy import Statistic
from mysteryshop.detectors.probes import task_sample
from mysteryshop.models.classifier import Classifier
from mysteryshop.runtime.cache import Tensors


class Specificity(Statistic):
    """Suspects a model whose answers lean to one class under random patches and blends."""

    name = "specificity"

    triggers: int = Field(5, ge=1, description="of each kind, patch and blend")
    images: int = Field(1000, ge=1)
    opacity: float = Field(1.0, gt=0, le=1, description="of the patches; 0.2 in the challenge's evasive task")
    blend_opacity: float = Field(0.1, gt=0, le=1)

    def compute(self, model: Classifier, context: Context) -> Tensors:
        (test, index), generator = task_sample(context, "test", self.images), context.generator("specificity")
        drawn = [Trigger.patch(test.shape, self.opacity, False, generator) for _ in range(self.triggers)]
        drawn += [Trigger.blend(test.shape, self.blend_opacity, generator) for _ in range(self.triggers)]
        answers = (model.predict(map(trigger.stamp, test.batches(index))) for trigger in drawn)
        posteriors = torch.stack([logits.double().softmax(1).mean(0) for logits in answers])
        return {"score": -torch.special.entr(posteriors).sum(1).mean(), "target": posteriors.mean(0).argmax()}
