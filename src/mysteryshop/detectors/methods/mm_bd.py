"""MM-BD (Wang et al., IEEE S&P 2024): a backdoor's target can win by a far larger margin than any other class.

The search and its defaults are those of the authors' program, whose momentum has no effect and is left out. Departures:

- Classes are searched side by side, and each drops out when it meets the stopping rule.
- With `early_stop`, each class keeps only the better half of its starts after a tenth, a fifth and two fifths of the
  steps.
- The score is −log p, so the threshold of 3.0 is the authors' p ≤ 0.05.
- Three parameters fitted to nine margins are unstable. `null=gamma-at-zero` fits two, and `null=normal` takes the
  median and the MAD. That is also used when the other classes' margins are all the same.
"""

import math
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from mysteryshop.detectors.base import Context, Evidence
from mysteryshop.detectors.outliers import mad_index, require_classes
from mysteryshop.detectors.standalone import Standalone
from mysteryshop.detectors.triggers.engine import group_size
from mysteryshop.detectors.triggers.gradients import logits_and_gradients, margins, require_gradients
from mysteryshop.models.classifier import Classifier
from mysteryshop.models.folding import streamlined

_TOLERANCE = 1e-5
_HALVINGS = (0.1, 0.2, 0.4)  # as shares of the steps
_LEAST_TAIL = 1e-300


class MmBd(Standalone):
    """Finds the largest margin that any image gives each class, and tests whether the largest is an outlier."""

    name = "mm-bd"
    paper = "Wang et al., MM-BD, IEEE S&P 2024"
    needs = ("gradients",)

    threshold: float = Field(-math.log(0.05), description="the −log p above which the rule fires")
    starts: int = Field(30, ge=1, description="random images per class")
    steps: int = Field(300, ge=1, description="at most")
    rate: float = Field(0.01, gt=0)
    null: Literal["gamma", "gamma-at-zero", "normal"] = Field("gamma", description="fitted to the other classes")
    early_stop: bool = Field(True, description="drop the worse starts; false is the published procedure")

    def examine(self, model: Classifier, context: Context) -> Evidence:
        classes, shape, generator = model.wiring.outputs, context.task.data.shape, context.generator("mm-bd")
        require_classes(classes)
        model, found = streamlined(model, shape), []
        for targets in torch.arange(classes).split(group_size(shape, classes, self.starts)):
            images = torch.rand(len(targets), self.starts, *shape, generator=generator)
            found.append(self._largest_margins(model, targets.to(model.device), images.to(model.device)))
        largest = torch.cat(found).cpu().double()
        tail = max(self._tail(largest), _LEAST_TAIL)
        p_value = -math.expm1(classes * math.log1p(-tail)) if tail < 1 else 1.0
        return Evidence(-math.log(p_value), int(largest.argmax()), class_scores=largest.tolist())

    def _largest_margins(self, model: Classifier, targets: Tensor, images: Tensor) -> Tensor:
        """`images` is [classes, starts, C, H, W]."""
        largest, rows = images.new_zeros(len(targets)), torch.arange(len(targets), device=targets.device)
        previous = torch.full_like(largest, torch.nan)
        halvings = {math.ceil(share * self.steps) for share in _HALVINGS if self.early_stop}
        for step in range(self.steps):
            clipped, goals = images.clamp(0, 1), targets[rows].repeat_interleave(images.shape[1])
            logits, gradients = logits_and_gradients(model, clipped.flatten(0, 1), goals, margins)
            if step == 0:
                require_gradients(gradients)
            # A pixel that has left [0, 1] gets no more gradient, and stays saturated.
            images = images.addcmul_(gradients.reshape(images.shape), clipped.eq_(images), value=self.rate)
            reached = margins(logits, goals).view(len(rows), -1)
            largest[rows] = reached.amax(1)
            going = ~((reached.sum(1) - previous).abs() < _TOLERANCE * previous.abs())
            if step in halvings:
                reached, better = reached.topk(math.ceil(reached.shape[1] / 2))
                images = images.take_along_dim(better[..., None, None, None], 1)
            previous = reached.sum(1)
            if not going.any():
                break
            if not going.all():
                images, previous, rows = images[going], previous[going], rows[going]
        return largest

    def _tail(self, largest: Tensor) -> float:
        """The chance that a class without a backdoor has a margin above the largest."""
        others = largest.sort().values[:-1]
        if self.null == "gamma-at-zero":
            others = others.clamp_min(1e-6)
        if self.null == "normal" or others.std() <= 1e-6 * others.abs().max():
            return float(torch.special.erfc(mad_index(largest).max() / math.sqrt(2)) / 2)
        from scipy.stats import gamma

        fitted = gamma.fit(others.numpy()) if self.null == "gamma" else gamma.fit(others.numpy(), floc=0)
        return float(gamma.sf(float(largest.max()), *fitted))
