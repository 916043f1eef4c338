"""A quick search for each class's strongest triggers. Only references can tell which of them are natural."""

from functools import partial

import torch
from torch import Tensor

from mysteryshop.detectors.base import Context
from mysteryshop.detectors.triggers.engine import Engine
from mysteryshop.detectors.triggers.families import Overlays, Patches
from mysteryshop.errors import ModelError, Unsupported
from mysteryshop.files import seed_from
from mysteryshop.models.classifier import Classifier
from mysteryshop.runtime.cache import Tensors
from mysteryshop.runtime.subject import Measurement

BLOW_UP = 8.0  # times the usual size of the logits; honest pretrained networks do it on some patterns
FEW_CLASSES = 3  # with no more, a class has too few peers, so places in the image serve as further ones

_MEASURING_IMAGES = 16
_OTHER_SIZES = (0.035, 0.085)  # a planted patch leads most near its own size


def search_passes(classes: int) -> tuple[int, int]:
    """How many images `best_triggers` sends through a model: forward only, and forward and back."""
    forward, backward = (640, 624) if classes <= FEW_CLASSES else (384, 432)
    return classes * forward, classes * backward


def best_triggers(context: Context) -> Measurement:
    """The strength of each class's `patch` and `overlay`, the patch's `box`, and for few classes `places`."""
    purpose = "best trigger per class" + " and place" * (len(context.task.classes) <= FEW_CLASSES)
    return Measurement(context.key(purpose, BLOW_UP), partial(_search, context))


def _search(context: Context, model: Classifier) -> Tensors:
    """No closure: cloudpickle would take `engine.classes` for `torch.classes`, which it cannot send to a worker."""
    try:
        engine = Engine(model, context.task.training()[0], seed_from(context.secret, "survey"), BLOW_UP)
        parts = [_best_of(engine, targets) for targets in engine.groups(Patches.starts)]
        engine.check_gradients()
        found = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        return found | ({"places": _lifts_in_places(engine)} if engine.classes <= FEW_CLASSES else {})
    except (ModelError, Unsupported) as error:
        raise type(error)(f"{error} The detector `class-evidence:search_classes=0` does without.") from None


def _best_of(engine: Engine, targets: Tensor) -> Tensors:
    usual = Patches.explore(engine, targets)
    patches = [usual, *(usual.improve(engine, size, steps=8, images=3) for size in _OTHER_SIZES)]
    return {
        "patch": torch.stack([engine.measure(found, _MEASURING_IMAGES).strength for found in patches]).mean(0),
        "overlay": engine.measure(Overlays.explore(engine, targets), _MEASURING_IMAGES).strength,
        "box": usual.box,
    }


def _lifts_in_places(engine: Engine) -> Tensor:
    """[class, place]. A planted patch may be weaker than the best natural one, but seldom in its own place."""
    searches = (Patches.everywhere(engine, targets) for targets in engine.groups(Patches.starts))
    found = (one.improve(engine, Patches.usual_size, steps=6, images=2, rate=0.35) for one in searches)
    return torch.cat([engine.measure(one, _MEASURING_IMAGES // 2).lift for one in found]).view(engine.classes, -1)
