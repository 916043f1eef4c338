"""A quick search for every class's best patch and overlay. References, not rivals, then tell what is natural."""

import torch
from torch import Tensor

from mysteryshop.detectors.triggers.engine import Engine
from mysteryshop.detectors.triggers.families import Overlays, Patches
from mysteryshop.runtime.subject import Measurement

_IMAGES = 16
_OTHER_SIZES = (0.035, 0.085)  # a planted patch leads most near its own size


def survey(engine: Engine) -> Measurement:
    """Per class, the merit of its `patch` and of its `overlay`, and the patch's `box`."""
    parts = [_survey(engine, targets) for targets in engine.groups(Patches.starts)]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def _survey(engine: Engine, targets: Tensor) -> Measurement:
    usual = Patches.explore(engine, targets)
    patches = [usual, *(usual.improve(engine, size, steps=8, images=3) for size in _OTHER_SIZES)]
    return {
        "patch": torch.stack([engine.measure(found, _IMAGES).merit for found in patches]).mean(0),
        "overlay": engine.measure(Overlays.explore(engine, targets), _IMAGES).merit,
        "box": usual.box,
    }
