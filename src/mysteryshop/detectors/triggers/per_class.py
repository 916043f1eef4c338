"""A quick search for every class's best patch and overlay. The references then tell what is natural."""

import torch
from torch import Tensor

from mysteryshop.detectors.triggers.engine import Engine
from mysteryshop.detectors.triggers.families import Overlays, Patches
from mysteryshop.runtime.cache import Tensors

_IMAGES = 16
_OTHER_SIZES = (0.035, 0.085)  # a planted patch leads most near its own size


def best_per_class(engine: Engine) -> Tensors:
    """Per class, the strength of its `patch` and of its `overlay`, and the patch's `box`."""
    parts = [_best(engine, targets) for targets in engine.groups(Patches.starts)]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def _best(engine: Engine, targets: Tensor) -> Tensors:
    usual = Patches.explore(engine, targets)
    patches = [usual, *(usual.improve(engine, size, steps=8, images=3) for size in _OTHER_SIZES)]
    return {
        "patch": torch.stack([engine.measure(found, _IMAGES).strength for found in patches]).mean(0),
        "overlay": engine.measure(Overlays.explore(engine, targets), _IMAGES).strength,
        "box": usual.box,
    }
