"""TABOR (Guo et al., arXiv:1908.01763): Neural Cleanse, steered towards compact triggers that work on their own.

The authors published no code, and we could not read the full paper. The terms of the loss and their weights are those
of two third-party ports (UsmannK/TABOR and TrojanZoo), on patterns in [0, 1]. Neither port has the paper's score.

Guesses, from a recollection of the paper:

- The weights follow the success rate. Here they all move with Neural Cleanse's penalty, to which they are added as in
  TrojanZoo, and they have the ports' values when that penalty is 0.001.
- The score is the MAD index of the lowest log(area) + log(outline) − log(success rate) − log(accuracy with that area
  blacked out) − log(success rate of the trigger's most important pixels alone). Area and outline are those of the mask
  above 0.01. Important pixels are those with a tenth of the mask's peak or more; the paper uses a saliency map.

Departures:

- The term against covering the object is left out, since both ports give it no weight.
- The optimiser, the stopping rules and the other departures are those of `neural-cleanse`.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from mysteryshop.detectors.methods.neural_cleanse import NeuralCleanse
from mysteryshop.detectors.triggers.engine import Engine, Gradients, log_odds
from mysteryshop.detectors.triggers.shrinking import Attempts, MaskedPatterns
from mysteryshop.detectors.triggers.stamps import Stamps

# As multiples of the weight on the sum of the mask.
_LARGE_MASK, _LARGE_REST, _ROUGH_MASK, _ROUGH_REST, _FAILS_ALONE = 1e-3, 1e-2, 1e-4, 1e-5, 10.0
_SUPPORT, _IMPORTANT = 0.01, 0.1
_RATING_IMAGES = 64


@dataclass(frozen=True)
class _RegularisedPatterns(MaskedPatterns):
    def shrink(self, engine: Engine, gradients: Gradients, weight: Tensor) -> Self:
        with torch.enable_grad():
            raw = self.adam.values.detach().requires_grad_()
            mask, pattern = (2 * raw).sigmoid().tensor_split([1], dim=1)
            rest = (1 - mask) * pattern
            loss = (
                _LARGE_MASK * _elastic(mask)
                + _LARGE_REST * _elastic(rest)
                + _ROUGH_MASK * _roughness(mask)
                + _ROUGH_REST * _roughness(rest)
                - _FAILS_ALONE * F.logsigmoid(log_odds(engine.fast_model(mask * pattern), self.targets))
            )
            (regularising,) = torch.autograd.grad(loss.sum(), raw)
        gradient = self.raw_gradient(replace(gradients, cover=gradients.cover - weight)) - weight * regularising
        return replace(self, adam=self.adam.ascend(gradient, 0.1))


class Tabor(NeuralCleanse):
    """Finds each class's smallest compact mask, and scores the most trigger-like of all by its MAD index."""

    name = "tabor"
    paper = "Guo et al., TABOR, arXiv:1908.01763"

    def start(self, engine: Engine, targets: Tensor) -> MaskedPatterns:
        return _RegularisedPatterns.random(engine, targets)

    def measures(self, engine: Engine, attempts: Attempts) -> Tensor:
        best, (_, height, width) = attempts.best, engine.shape
        support = (best.cover > _SUPPORT).float()
        important = best.cover >= _IMPORTANT * best.cover.amax((2, 3), keepdim=True)
        core = Stamps(best.targets, best.cover * important, best.add * important)
        rates = [engine.measure(triggers, _RATING_IMAGES).success_rate for triggers in (best, core)]
        shape = torch.stack([support.sum((1, 2, 3)), _roughness(support)]).clamp_min(1) / (height * width)
        shape = shape.masked_fill(attempts.improvements == 0, 1)
        effect = torch.stack([*rates, _accuracy_without(engine, support)]).clamp_min(1 / _RATING_IMAGES)
        return shape.log().sum(0) - effect.log().sum(0)


def _accuracy_without(engine: Engine, regions: Tensor) -> Tensor:
    sample = engine.sample(_RATING_IMAGES)
    logits = [engine.fast_model.predict(batch * (1 - region) for batch in sample.batches()) for region in regions.cpu()]
    return (torch.stack(logits).argmax(2) == sample.labels).float().mean(1).to(engine.device)


def _elastic(images: Tensor) -> Tensor:
    return (images + images.square()).sum((1, 2, 3))


def _roughness(images: Tensor) -> Tensor:
    return images.diff(dim=2).square().sum((1, 2, 3)) + images.diff(dim=3).square().sum((1, 2, 3))
