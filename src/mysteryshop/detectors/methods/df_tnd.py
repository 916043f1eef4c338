"""DF-TND (Wang et al., ECCV 2020): images changed to excite the last features as much as possible call up the target.

The defaults are those of the authors' notebook. Departures:

- The weight on the mask's size is for 32 px images, and is divided by the ratio of areas.
- The features' weights are projected exactly, not by bisection, and the seeds get no noise of 1e-6.
- Gradients pass the last ReLU as if it were open, as in the authors' network. Other nonlinearities are left alone.
- A feature that is silent on all the seeds loses its weight at once, as in the authors' code. Their pooled features are
  hardly ever silent, but those of a dense layer are; `reweight=false` is an addition for such networks.
- From their black first pattern, the mask grows only where darkening helps, and never on black pixels. `start` is an
  addition that lets the search begin from grey or white.
- The threshold of 100 is in the logits of their ResNet-50 and suits few other networks. `score=outlier` is an addition:
  the MAD index of the largest rise, for which `threshold=2` is usual.
"""

from functools import partial
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from mysteryshop.data.images import batch_size_for
from mysteryshop.detectors.base import Context, Evidence
from mysteryshop.detectors.layers import Activity, Change, Layer, Layers, overwriting
from mysteryshop.detectors.outliers import mad_index, require_classes
from mysteryshop.detectors.probes import random_probes, task_probes
from mysteryshop.detectors.standalone import Standalone
from mysteryshop.detectors.triggers.gradients import logits_and_gradients, margins, require_gradients
from mysteryshop.errors import ModelError
from mysteryshop.models.classifier import Classifier

_RATE = 0.1
_SPARSITY = 1e-3 * 32 * 32  # per image's area of mask


class DfTnd(Standalone):
    """Excites the last features from a few seed images, and scores the largest mean rise of a logit."""

    name = "df-tnd"
    paper = "Wang et al., Practical Detection of Trojan Neural Networks, ECCV 2020"
    needs = ("gradients", "inner layers")

    threshold: float = Field(100.0, description="the score above which its rule fires")
    score: Literal["rise", "outlier"] = Field("rise", description="in logits, or as a MAD index among the classes")
    seeds: Literal["test", "noise"] = "test"
    reweight: bool = Field(True, description="false keeps equal weights on the features, silent ones included")
    start: float = Field(0.0, ge=0, le=1, description="the brightness of the first pattern")
    images: int = Field(10, ge=1, description="how many seeds")
    steps: int = Field(1000, ge=1, description="in each of two stages")

    def examine(self, model: Classifier, context: Context) -> Evidence:
        if self.score == "outlier":
            require_classes(model.wiring.outputs)
        draw = partial(task_probes, split="test") if self.seeds == "test" else random_probes
        seeds = torch.cat(list(draw(context, count=self.images).batches())).to(model.device)
        size = batch_size_for(context.task.data.shape)
        weights = torch.full((model.head.in_features,), 1 / model.head.in_features, device=model.device)
        any_class = seeds.new_zeros(len(seeds), dtype=torch.int64)
        require_gradients(logits_and_gradients(model, seeds, any_class, margins)[1])
        last = [layer for layer in Layers(model, context.task.data.shape).every if layer.nonlinear][-1:]
        opened: dict[Layer, Change] = {layer: _open_backwards for layer in last if layer.function == "relu"}

        mask, pattern = torch.zeros_like(seeds), torch.full_like(seeds, self.start)
        for _ in range(2):  # the second stage starts every seed from the mean of the first
            mask, pattern = (values.mean(0).expand_as(seeds) for values in (mask, pattern))
            low, high = pattern - 1, pattern + 1
            sparsity = _SPARSITY / seeds[0, 0].numel()
            for _ in range(self.steps):
                parts = zip(seeds.split(size), mask.split(size), pattern.split(size), strict=True)
                found = [_gradients(model, opened, weights, *part) for part in parts]
                by_mask, by_pattern, features = map(torch.cat, zip(*found, strict=True))
                # The features count by their mean, and the masks by their sum.
                by_size = sparsity * len(seeds) * mask.sign()
                mask = (mask + _RATE * ((by_mask - by_size).sign() - sparsity)).clamp(0, 1)
                pattern = (pattern + _RATE * by_pattern.sign()).clamp(low, high)
                if self.reweight:
                    weights = _onto_simplex(weights + _RATE * features.sum(0).sign())

        excited = seeds.lerp(pattern, mask).clamp(0, 1)
        rises = (model.predict(excited.split(size)) - model.predict(seeds.split(size))).mean(0)
        scores = mad_index(rises) if self.score == "outlier" else rises
        return Evidence(float(scores.max()), int(scores.argmax()), class_scores=scores.tolist())


@torch.enable_grad()
def _gradients(
    model: Classifier, opened: dict[Layer, Change], weights: Tensor, seeds: Tensor, mask: Tensor, pattern: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Of the weighted features' sum: by the mask, by the pattern, and by the weights."""
    variables = mask.detach().requires_grad_(), pattern.detach().requires_grad_()
    images = seeds.lerp(variables[1], variables[0]).clamp(0, 1)
    with overwriting(opened):
        features, _ = model.features_and_logits(images)
    by_mask, by_pattern = torch.autograd.grad((features @ weights).sum(), variables)
    if not by_mask.isfinite().all():  # the sign would hide it
        raise ModelError("The model's gradients are NaN or infinite.")
    return by_mask, by_pattern, features.detach()


def _open_backwards(relu: Activity) -> Tensor:
    return relu.leaving.detach() + (relu.entering - relu.entering.detach())


def _onto_simplex(values: Tensor) -> Tensor:
    """The nearest weights that are not negative and sum to 1."""
    counts = torch.arange(1, len(values) + 1, device=values.device)
    shift = ((values.sort(descending=True).values.cumsum(0) - 1) / counts).max()
    return (values - shift).clamp_min(0)
