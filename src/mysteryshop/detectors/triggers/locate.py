"""Where in the image a trigger was planted."""

from dataclasses import replace

import torch
from torch import Tensor

from mysteryshop.data.images import Box
from mysteryshop.detectors.triggers import boxes
from mysteryshop.detectors.triggers.engine import Engine
from mysteryshop.detectors.triggers.families import Overlays
from mysteryshop.detectors.triggers.stamps import Stamps, unit

_LARGEST_BOX = 0.25  # of the image's area; anything larger is spread out
_MARGIN = 1 / 28  # of the image's side; with more room, the pattern leans on natural features nearby
_ROUNDS, _STEPS, _SETTLING_STEPS = 2, 20, 6  # the box can grow by a margin in each round
_FLATTENING = 0.6  # a network reads some of a patch's pixels far more than others


def box_around(change: Tensor) -> Box | None:
    """The box that holds most of a change [C, H, W], or None if it is spread out."""
    energy = change.square().sum(0)
    box = boxes.densest(energy)
    return box if boxes.areas(torch.tensor(box)) <= _LARGEST_BOX * energy.numel() else None


def locate(engine: Engine, trigger: Stamps) -> Box | None:
    """The smallest patch that works is only part of the planted one. The faintest change that works uses all of it."""
    change = trigger.add - trigger.cover * engine.mean_image
    box = box_around(change[0])
    if box is None:
        return None
    _, height, width = engine.shape
    margins = (torch.tensor([-height, -width, height, width]) * _MARGIN).round()
    faint, size = replace(Overlays.blank(engine, trigger.targets), pattern=change), 0.0
    for _ in range(_ROUNDS):
        region = boxes.masks((torch.tensor([box]) + margins).to(engine.device), height, width)
        faint = replace(faint, pattern=faint.pattern * region)
        size, total = size or float(faint.pattern.square().mean().sqrt()), torch.zeros_like(change)
        for step in range(_STEPS):
            gradients = engine.gradients(faint.stamps(), 6)
            size *= 0.88 if (gradients.log_odds > 0).all() else 1.05
            faint = faint.step(replace(gradients, add=gradients.add * region), size, rate=0.3)
            if step >= _SETTLING_STEPS:
                total += unit(faint.pattern)
        box = box_around(total[0].abs() ** _FLATTENING) or box
    return box
