"""Our own search for patches, blends and watermarks, which needs no other model.

A large enough change forces any class, so a trigger that works proves nothing. The network's other classes, searched
with the same effort at the same size, show what is natural for it. A trigger's score is the logarithm of its strength
over that of the best of the others, so it does not depend on the scale of the logits.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from pydantic import Field
from torch import Tensor

from mysteryshop.data.images import Box
from mysteryshop.detectors.triggers import boxes
from mysteryshop.detectors.triggers.engine import Engine
from mysteryshop.detectors.triggers.families import Family, GreyPatches, Overlays, Patches
from mysteryshop.detectors.triggers.scanner import CONFIRMED_RATE, Finding, Scanner
from mysteryshop.detectors.triggers.stamps import Stamps, unit

_SHORTLIST, _CONFIRMED_CLASSES, _CONFIRMED_SIZES = 6, 4, 2
_WORKING_RATE = 0.85
_SAME_BOX_WEIGHT = 1 / 3
_SHORTFALL_COST = 2.0  # in score, per share of the images by which a trigger misses being confirmed
_MANY_CLASSES_COST = 0.12  # in score, per e-fold above ten classes: among more, some class is an easy one by chance
_LEAST_STRENGTH = 0.05  # as a share of the best; it keeps ratios finite
# For locating the trigger.
_MARGIN = 1 / 28  # of the image's side; with more room, the pattern leans on natural features nearby
_ROUNDS, _STEPS, _SETTLING_STEPS = 2, 20, 6  # the box can grow by a margin in each round
_FLATTENING = 0.6  # a network reads some of a patch's pixels far more than others


class TriggerSearch(Scanner):
    """Searches every class for a patch and a faint overlay, and scores how far one stands out from the others'."""

    name = "trigger-search"
    paper = "This project"

    threshold: float = Field(0.5, description="the score above which `scan` flags a confirmed trigger")

    def search(self, engine: Engine) -> Finding:
        patches, overlays = _search_classes(engine, Patches), _search_classes(engine, Overlays)
        if engine.shape[0] > 1:
            patches += _search_classes(engine, GreyPatches)
        best = max(*patches, *overlays, key=lambda finding: (self.flags(finding), finding.score))
        alike = [overlay for overlay in overlays if overlay.target == best.target and self.flags(overlay)]
        if alike and not any(boxes.box_around(overlay.trigger.add[0]) for overlay in alike):
            # It is spread out, and any patch is just one piece of it.
            return best
        return replace(best, box=_locate(engine, best.trigger))


@dataclass(frozen=True)
class _AtSize:
    triggers: Family  # the best first
    size: float
    works: bool
    lead: float


def _search_classes(engine: Engine, family: type[Family]) -> list[Finding]:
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


def _locate(engine: Engine, trigger: Stamps) -> Box | None:
    """The smallest patch that works is only part of the planted one. The faintest change that works uses all of it."""
    change = trigger.add - trigger.cover * engine.mean_image
    box = boxes.box_around(change[0])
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
        box = boxes.box_around(total[0].abs() ** _FLATTENING) or box
    return box
