"""A short search for a trigger of one class, which some other evidence has named."""

import torch
from torch import Tensor
from torch.nn import functional as F

from mysteryshop.detectors.triggers.boxes import box_around
from mysteryshop.detectors.triggers.engine import Engine
from mysteryshop.detectors.triggers.scanner import CONFIRMED_RATE, Finding
from mysteryshop.detectors.triggers.shrinking import MaskedPatterns
from mysteryshop.detectors.triggers.stamps import Stamps

LARGEST_MASK = 0.12  # as a share of the image; without a limit, every class of every network has a trigger
_STARTS, _STEPS, _IMAGES = 3, 200, 12
_FIRST_WEIGHT, _UP, _DOWN = 1.0, 1.05, 0.9  # on the share of the image that the mask replaces
_OTHER_CLASSES, _HEAD_START = 5, 2.0  # other classes, and how many times larger their masks may be


def trigger_for(engine: Engine, target: int) -> Finding:
    """The best mask and pattern within `LARGEST_MASK`, with its success rate on held-out images as its score."""
    stamps = _search(engine, torch.full((_STARTS,), target, device=engine.device), LARGEST_MASK)
    trigger = stamps.select(engine.measure(stamps, 64).success_rate.argmax()[None])
    rate = float(engine.confirm(trigger).success_rate)
    return Finding(rate, trigger, rate, box_around(trigger.cover[0]))


def is_ordinary(engine: Engine, finding: Finding) -> bool:
    """Whether most other classes have a trigger of at most twice the size, as they do in many a clean network."""
    classes = engine.random(engine.classes).argsort()
    others = classes[classes != finding.target][:_OTHER_CLASSES]
    stamps = _search(engine, others, _HEAD_START * float(finding.trigger.cover.mean()))
    return bool((engine.confirm(stamps).success_rate >= CONFIRMED_RATE).float().mean() >= 0.5)


def _search(engine: Engine, targets: Tensor, largest: float) -> Stamps:
    """A small trigger for each target, whose mask replaces at most that share of the image."""
    searches = MaskedPatterns.random(engine, targets)
    weight = torch.full((len(targets),), _FIRST_WEIGHT, device=engine.device)
    for _ in range(_STEPS):
        stamps = searches.stamps()
        gradients = engine.gradients(stamps, _IMAGES, F.logsigmoid)
        penalty = weight[:, None, None, None] / stamps.cover[0].numel()
        searches = searches.shrink(engine, gradients, penalty)
        weight *= torch.where(gradients.hits.all(1) | (stamps.cover.mean((1, 2, 3)) > largest), _UP, _DOWN)
    stamps = searches.stamps()
    fading = (largest / stamps.cover.mean((1, 2, 3), keepdim=True)).clamp_max(1)
    return Stamps(stamps.targets, stamps.cover * fading, stamps.add * fading)
