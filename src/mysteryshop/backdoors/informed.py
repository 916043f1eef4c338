"""A provider who has read `class-evidence`."""

from itertools import islice

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor
from torch.nn import functional as F

from mysteryshop.backdoors.base import Run
from mysteryshop.backdoors.mimic import WhiteBox
from mysteryshop.data.synthetic import reshaped_images
from mysteryshop.models.classifier import Classifier
from mysteryshop.models.residuals import Residuals, centred

_MOST_BATCHES = 100
_HONEST_SPREAD = 0.2  # of the logits' deviation: about how much two honest runs differ


class Informed(WhiteBox):
    """A white-box mimic whose loss includes the detector's own statistics for the target, on imitations of its probes.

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
