"""SODA (Sun et al., USENIX Security 2024): a backdoor's target class depends on other units than the remaining classes.

This is the paper's detection step, with its program's threshold (its README suggests 5). Departures:

- At the authors' split, before the last linear layer, a unit's effect on a logit is the size of its weight, for any
  image. So the weights are read directly, which gives the same numbers without a pass.
- At an earlier split (`depth`), a unit is a whole channel, and classes without a test image are no sources.
- A class whose effects are all equal counts as uncorrelated.
- The score is the largest MAD index. The source class, and the paper's repair of the network, are left out.
"""

from collections.abc import Iterator

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from mysteryshop.detectors.base import Context, Evidence
from mysteryshop.detectors.layers import Layers
from mysteryshop.detectors.outliers import mad_index, require_classes
from mysteryshop.detectors.standalone import Standalone
from mysteryshop.errors import Unsupported
from mysteryshop.models.classifier import Classifier


class Soda(Standalone):
    """Finds the class whose causes, among a layer's units, correlate least with those of the other classes."""

    name = "soda"
    paper = "Sun et al., Neural Network Semantic Backdoor Detection and Mitigation, USENIX Security 2024"
    needs = ("inner layers",)

    threshold: float = Field(2.0, description="the MAD index above which its rule fires")
    depth: int = Field(
        0, ge=0, description="0 splits before the last linear layer; n, after the nth block from the end"
    )
    images: int = Field(256, ge=1, description="per class, at most; none are used at depth 0")

    def examine(self, model: Classifier, context: Context) -> Evidence:
        classes = model.wiring.outputs
        require_classes(classes)
        if self.depth == 0:
            usual = _correlations(model.head.weight.abs().cpu()) * (classes - 1) / classes
        else:  # a source counts as 0 for its own class
            rows = [_correlations(found).index_fill(0, source, 0) for source, found in self._effects(model, context)]
            usual = torch.stack(rows).mean(0)
        index = mad_index(1 - usual)
        return Evidence(float(index.max()), int(index.argmax()), class_scores=index.tolist())

    def _effects(self, model: Classifier, context: Context) -> Iterator[tuple[Tensor, Tensor]]:
        """For each source class: [K, units], how far adding 1 to a unit moves each logit on its images."""
        test = context.task.data.test
        layers = Layers(model, test.shape)
        blocks = layers.blocks()
        if self.depth > len(blocks):
            raise Unsupported(f"'depth' is {self.depth}, but this network has only {len(blocks)} blocks.")
        layer = blocks[-self.depth]
        nudges = torch.eye(layer.channels, device=model.device).view(-1, layer.channels, *[1] * len(layer.shape[1:]))
        for source in test.labels.unique().split(1):
            index = context.sample("soda", (test.labels == source).nonzero()[:, 0], self.images)
            total = torch.zeros(model.wiring.outputs, layer.channels)
            for batch in test.batches(index):
                (activity,), logits = layers.read(batch.to(model.device), [layer])
                moves = [(layers.finish(layer, activity.leaving + nudge) - logits).abs().sum(0) for nudge in nudges]
                total += torch.stack(moves, 1).cpu()
            yield source, total / len(index)


def _correlations(effects: Tensor) -> Tensor:
    """Pearson's, across the units, between each class's effects and the mean of the other classes'."""
    centred = effects.double() - effects.double().mean(1, keepdim=True)
    return F.cosine_similarity(centred, centred.sum(0) - centred, eps=1e-12)
