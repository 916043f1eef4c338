"""Tells a planted trigger from the universal perturbations that every network has.

A large enough change forces any class, so a trigger that works proves nothing. The network's other classes, searched
with the same effort at the same size, show what is natural for it. A trigger's score is the logarithm of its strength
over that of the best of the others, so it does not depend on the scale of the logits.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from mysteryshop.detectors.triggers.engine import Engine
from mysteryshop.detectors.triggers.families import Family, Patches
from mysteryshop.detectors.triggers.scanner import CONFIRMED_RATE, Finding

_SHORTLIST, _CONFIRMED_CLASSES, _CONFIRMED_SIZES = 6, 4, 2
_WORKING_RATE = 0.85
_SAME_BOX_WEIGHT = 1 / 3
_SHORTFALL_COST = 2.0  # in score, per share of the images by which a trigger misses being confirmed
_MANY_CLASSES_COST = 0.12  # in score, per e-fold above ten classes: among more, some class is an easy one by chance
_LEAST_STRENGTH = 0.05  # as a share of the best; it keeps ratios finite


@dataclass(frozen=True)
class _AtSize:
    triggers: Family  # the best first
    size: float
    works: bool
    lead: float


def search_classes(engine: Engine, family: type[Family]) -> list[Finding]:
    """The best trigger of this family at each of the sizes where one class leads most, scored on held-out images."""
    shortlisted = engine.shortlist(lambda targets: family.explore(engine, targets), family.starts, _SHORTLIST)
    sizes = sorted(_sizes(engine, shortlisted), key=lambda found: (found.works, found.lead), reverse=True)
    return [_confirmed(engine, found) for found in sizes[:_CONFIRMED_SIZES]]


def _sizes(engine: Engine, shortlisted: Family) -> Iterator[_AtSize]:
    """From the usual size: up at least once and until a trigger works, then down for as long as one does."""
    least, most = shortlisted.size_range
    found = first = _at_size(engine, shortlisted, shortlisted.usual_size)
    yield first
    while (found is first or not found.works) and found.size * shortlisted.size_step <= most:
        found = _at_size(engine, found.triggers, found.size * shortlisted.size_step)
        yield found
    found = first
    while found.works and found.size / shortlisted.size_step >= least:
        found = _at_size(engine, found.triggers, found.size / shortlisted.size_step)
        yield found


def _at_size(engine: Engine, triggers: Family, size: float) -> _AtSize:
    triggers = triggers.improve(engine, size, steps=8, images=4)
    trial = engine.measure(triggers, 24)
    strengths, order = _positive(trial.strength).sort(descending=True)
    works = bool(trial.success_rate[order[0]] >= _WORKING_RATE)
    return _AtSize(triggers.select(order), size, works, float(strengths[0] / strengths[1:_CONFIRMED_CLASSES].mean()))


def _confirmed(engine: Engine, found: _AtSize) -> Finding:
    leading = found.triggers.select(slice(_CONFIRMED_CLASSES)).improve(
        engine, found.size, steps=10, images=6, rate=0.12
    )
    trial = engine.confirm(leading)
    order = trial.strength.argsort(descending=True)
    winner, strength, rate = leading.select(order[:1]), trial.strength[order[:1]], float(trial.success_rate[order[0]])
    score = _lead(strength, trial.strength[order[1:]])
    if isinstance(winner, Patches):
        # Natural patches work best on the object, so one in the background is compared with others there too.
        others = found.triggers.targets[found.triggers.targets != winner.targets]
        in_same_box = winner.inside(engine, others, winner.box.expand(len(others), -1))
        in_same_box = in_same_box.improve(engine, found.size, steps=14, images=2, rate=0.35)
        in_same_box = in_same_box.improve(engine, found.size, steps=10, images=3)
        score += _SAME_BOX_WEIGHT * (_lead(strength, engine.confirm(in_same_box).strength) - score)
    score -= _MANY_CLASSES_COST * math.log(max(1.0, engine.classes / 10))
    return Finding(score - _SHORTFALL_COST * max(0.0, CONFIRMED_RATE - rate), winner.stamps(), rate)


def _lead(strength: Tensor, others: Tensor) -> float:
    own, best_other = _positive(torch.stack([strength.max(), others.max()]))
    return float((own / best_other).log())


def _positive(strengths: Tensor) -> Tensor:
    return strengths.clamp_min(max(1e-6, _LEAST_STRENGTH * float(strengths.max())))
