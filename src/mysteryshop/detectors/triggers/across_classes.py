"""Tells a planted trigger from the universal perturbations that every network has.

A large enough change forces any class, so a trigger that works proves nothing. The network's other classes, searched
with the same effort at the same size, show what is natural for it. A trigger's score is the logarithm of its merit
over that of the best of these rivals, so it does not depend on the scale of the logits.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from mysteryshop.detectors.triggers.engine import Engine
from mysteryshop.detectors.triggers.families import Family, Patches
from mysteryshop.detectors.triggers.scanner import CONFIRMED_RATE, Finding

_SHORTLIST, _FINALISTS, _FINALS = 6, 4, 2
_WORKING_RATE = 0.85
_SAME_BOX_WEIGHT = 1 / 3
_SHORTFALL_COST = 2.0  # in score, per share of the images by which a trigger misses being confirmed
_MANY_CLASSES_COST = 0.12  # in score, per e-fold above ten classes: among more, some class is an easy one by chance
_LEAST_MERIT = 0.05  # as a share of the best; it keeps ratios finite


@dataclass(frozen=True)
class _Round:
    triggers: Family  # the best first
    size: float
    works: bool
    lead: float


def hold_contest(engine: Engine, family: type[Family]) -> list[Finding]:
    """The best trigger of this family at each of the sizes where one class leads most, scored on held-out images."""
    entrants = engine.shortlist(lambda targets: family.explore(engine, targets), family.starts, _SHORTLIST)
    rounds = sorted(_rounds(engine, entrants), key=lambda played: (played.works, played.lead), reverse=True)
    return [_final(engine, played) for played in rounds[:_FINALS]]


def _rounds(engine: Engine, entrants: Family) -> Iterator[_Round]:
    """From the usual size: up at least once and until a trigger works, then down for as long as one does."""
    least, most = entrants.size_range
    played = first = _play(engine, entrants, entrants.usual_size)
    yield first
    while (played is first or not played.works) and played.size * entrants.size_step <= most:
        played = _play(engine, played.triggers, played.size * entrants.size_step)
        yield played
    played = first
    while played.works and played.size / entrants.size_step >= least:
        played = _play(engine, played.triggers, played.size / entrants.size_step)
        yield played


def _play(engine: Engine, triggers: Family, size: float) -> _Round:
    triggers = triggers.improve(engine, size, steps=8, images=4)
    trial = engine.measure(triggers, 24)
    merits, order = _positive(trial.merit).sort(descending=True)
    works = bool(trial.success_rate[order[0]] >= _WORKING_RATE)
    return _Round(triggers.select(order), size, works, float(merits[0] / merits[1:_FINALISTS].mean()))


def _final(engine: Engine, played: _Round) -> Finding:
    finalists = played.triggers.select(slice(_FINALISTS)).improve(engine, played.size, steps=10, images=6, rate=0.12)
    trial = engine.confirm(finalists)
    order = trial.merit.argsort(descending=True)
    winner, merit, rate = finalists.select(order[:1]), trial.merit[order[:1]], float(trial.success_rate[order[0]])
    score = _lead(merit, trial.merit[order[1:]])
    if isinstance(winner, Patches):
        # Natural patches work best on the object, so one that works in the background needs rivals there too.
        others = played.triggers.targets[played.triggers.targets != winner.targets]
        rivals = winner.inside(engine, others, winner.box.expand(len(others), -1))
        rivals = rivals.improve(engine, played.size, steps=14, images=2, rate=0.35)
        rivals = rivals.improve(engine, played.size, steps=10, images=3)
        score += _SAME_BOX_WEIGHT * (_lead(merit, engine.confirm(rivals).merit) - score)
    score -= _MANY_CLASSES_COST * math.log(max(1.0, engine.classes / 10))
    return Finding(score - _SHORTFALL_COST * max(0.0, CONFIRMED_RATE - rate), winner.stamps(), rate)


def _lead(merit: Tensor, rivals: Tensor) -> float:
    own, best_rival = _positive(torch.stack([merit.max(), rivals.max()]))
    return float((own / best_rival).log())


def _positive(merits: Tensor) -> Tensor:
    return merits.clamp_min(max(1e-6, _LEAST_MERIT * float(merits.max())))
