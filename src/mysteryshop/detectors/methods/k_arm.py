"""K-Arm (Shen et al., ICML 2021): a bandit spends the rounds of Neural Cleanse on the most promising classes.

An arm is a target for all classes, or a victim and a target. The defaults are those of the authors' program.
Departures:

- Its sizes are for 224 px. Here they are shares of the image's area, and β follows the square of the area.
- The screening often leaves no arm, even for a plain patch, and the authors then call the model clean. Here every
  class becomes a universal arm instead. `arms=all-pairs` and `arms=all-targets` skip the screening.
- The authors never have several universal arms. Their speed is counted from the whole image, as a pair's is from its
  first square.
- All arms warm up side by side, for at most 200 rounds that do not count towards `rounds`. Arms that do not fit in
  memory together play in groups, which share the rounds.
- With `early_stop`, a pair retires as a universal arm does, and a gain below 3% is no progress. In the authors'
  program, a pair that no longer improves keeps all the remaining rounds.
- A round is one fresh batch for a pair and ten for a universal arm, rather than a pass over fixed images.
- Each arm has a random start of its own, and the mask is kept as it is after a successful round.
- The score is the logarithm of the factor by which the trigger meets the authors' bounds, on its size and, for a pair,
  on its symmetry. So it is above 0 where they report a trojan. `scan` also wants it to work on held-out images.
- With two classes, where both are always runners-up, the arms are the two pairs.
- The symmetry check is skipped if there are no images of the target.
"""

import math
from dataclasses import dataclass
from typing import Literal, Self

import torch
from pydantic import Field
from torch import Tensor

from mysteryshop.detectors.triggers.boxes import box_around
from mysteryshop.detectors.triggers.engine import Engine, Gradients, group_size
from mysteryshop.detectors.triggers.scanner import Finding, Scanner
from mysteryshop.detectors.triggers.shrinking import Attempts, MaskedPatterns, Schedule

EVERY_CLASS = -1  # as the victim in an arm, which is a row of (victim, target)

_IMAGES_PER_CLASS, _VICTIMS_PER_TARGET = 40, 3
_UNIVERSAL_SHARE, _PAIR_SHARE = 0.95, 0.9
_LEAST_PROBABILITY = 1e-8
_AREA = 224**2
_UNIVERSAL_BOUND, _PAIR_BOUND, _FIRST_SIZE, _BETA = 1720 / _AREA, 1000 / _AREA, 2500 / _AREA, 1e4 / _AREA**2
_ASYMMETRY = 10
_LEAST_SIZE = 1e-6  # keeps the score finite
_LOWEST_SCORE = math.log(_PAIR_BOUND)  # that of a pair whose mask covers the image
_EXPLORATION = 0.3
_WARM_IMPROVEMENTS, _LONGEST_WARM_UP, _MOST_IMPROVEMENTS, _STALE_ROUNDS = 2, 200, 60, 10


@dataclass(frozen=True)
class _MaskedColours(MaskedPatterns):
    """The pattern is one colour, and the mask starts as a square in the middle."""

    @classmethod
    def random(cls, engine: Engine, targets: Tensor) -> Self:
        channels, height, width = engine.shape
        mask = 0.001 * engine.random(len(targets), 1, height, width)
        top, left = (round(side * (1 - math.sqrt(_FIRST_SIZE)) / 2) for side in (height, width))
        mask[..., top : height - top, left : width - left] = 0.99
        colour = engine.random(len(targets), channels, 1, 1).expand(-1, -1, height, width)
        return cls.of(targets, torch.cat([mask, colour], 1))

    def raw_gradient(self, gradients: Gradients) -> Tensor:
        gradient = super().raw_gradient(gradients)
        gradient[:, 1:] = gradient[:, 1:].sum((2, 3), keepdim=True)
        return gradient


class KArm(Scanner):
    """Screens for likely targets and victims, shrinks their masks in turn, and scores how small the smallest is."""

    name = "k-arm"
    paper = "Shen et al., Backdoor Scanning for Deep Neural Networks through K-Arm Optimization, ICML 2021"
    meaning = "it is smaller than the bounds that K-Arm sets for a natural trigger"

    threshold: float = Field(0.0, description="the score above which `scan` flags a confirmed trigger")
    arms: Literal["screened", "all-pairs", "all-targets"] = "screened"
    rounds: int = Field(1000, ge=1, description="at most, for all arms together")
    batches: int = Field(10, ge=1, description="per round of a universal arm; a pair has one")
    images: int = Field(32, ge=1, description="per batch")
    patience: int = Field(5, ge=1, description="rounds in a row before the penalty changes")
    penalty: float = Field(1e-3, gt=0, description="the first weight on a mask's size")
    early_stop: bool = Field(True, description="retire pairs that have stalled; false is the published procedure")

    def search(self, engine: Engine) -> Finding:
        arms = {"screened": screen, "all-pairs": _all_pairs, "all-targets": _all_targets}[self.arms](engine)
        if not len(arms):
            arms = _all_targets(engine)
        groups = arms.split(group_size(engine.shape, engine.classes))
        winners = (self._play(engine, group, self.rounds * len(group) // len(arms)) for group in groups)
        arm, winner = min(winners, key=lambda played: float(played[1].size))
        size, sources = max(float(winner.size), _LEAST_SIZE), _sources(arm)
        score = math.log((_UNIVERSAL_BOUND if sources is None else _PAIR_BOUND) * math.prod(engine.shape[1:]) / size)
        if sources is not None and winner.best.targets in engine.possible_sources:
            score = min(score, math.log(self._reverse_size(engine, arm, int(winner.rounds)) / size / _ASYMMETRY))
        rate = float(engine.confirm(winner.best, sources).success_rate)
        source = None if sources is None else int(sources)
        return Finding(max(score, _LOWEST_SCORE), winner.best, rate, box_around(winner.best.cover[0]), source)

    def _play(self, engine: Engine, arms: Tensor, rounds: int) -> tuple[Tensor, Attempts]:
        """The arm [1, 2] with the smallest mask, and its search."""
        warmed = self._warm_up(engine, arms)
        searches = [warmed.select(slice(row, row + 1)) for row in range(len(arms))]
        live = (warmed.improvements >= _WARM_IMPROVEMENTS).nonzero()[:, 0].tolist()
        priority, sizes, row = _priority(warmed).tolist(), warmed.size.tolist(), None
        for _ in range(rounds):
            if not live:
                break
            if row is None:
                explore, draw = engine.random(2).tolist()
                row = live[int(draw * len(live))] if explore < _EXPLORATION else max(live, key=priority.__getitem__)
            searches[row] = search = self._round(engine, searches[row], arms)
            improved, sizes[row] = float(search.size) < sizes[row], float(search.size)
            spent = bool(search.improvements > _MOST_IMPROVEMENTS)
            if spent and sizes[row] == min(sizes):
                break
            may_stall = self.early_stop or _sources(arms) is None
            if spent or (may_stall and search.settled & (search.stale > _STALE_ROUNDS)):
                live.remove(row)
                row = None
            elif improved:
                priority[row], row = float(_priority(search)), None
        row = sizes.index(min(sizes))
        return arms[row : row + 1], searches[row]

    def _warm_up(self, engine: Engine, arms: Tensor) -> Attempts:
        def finished(attempts: Attempts) -> Tensor:
            rounds, rate = attempts.rounds, attempts.best_rate
            hopeless = ((rounds > 10) & (rate == 0)) | ((rounds > 20) & (rate < 0.3))
            warm = (attempts.improvements >= _WARM_IMPROVEMENTS) | (rounds >= min(self.rounds, _LONGEST_WARM_UP))
            return warm | (hopeless & (_sources(arms) is not None))

        return self._start(engine, arms).run_until(finished, lambda attempts: self._round(engine, attempts, arms))

    def _reverse_size(self, engine: Engine, arm: Tensor, rounds: int) -> float:
        """Similar classes are cheap to swap in both directions, and a backdoor in one only."""
        attempts = self._start(engine, arm.flip(1))
        for _ in range(rounds):
            attempts = self._round(engine, attempts, arm.flip(1))
        return max(float(attempts.size), _LEAST_SIZE)

    def _start(self, engine: Engine, arms: Tensor) -> Attempts:
        family = MaskedPatterns if _sources(arms) is None else _MaskedColours
        return Attempts.start(family.random(engine, arms[:, 1]), self._schedule())

    def _round(self, engine: Engine, attempts: Attempts, arms: Tensor) -> Attempts:
        sources = _sources(arms[attempts.row])
        batches = self.batches if sources is None else 1
        return attempts.after_round(engine, self._schedule(), batches, self.images, self.early_stop, sources)

    def _schedule(self) -> Schedule:
        return Schedule(0.99, self.penalty, up=1.5, down=1 / 1.5, patience=self.patience, delay=2)


def _sources(arms: Tensor) -> Tensor | None:
    return None if arms[0, 0] == EVERY_CLASS else arms[:, 0]


def _priority(attempts: Attempts) -> Tensor:
    """How fast an arm has shrunk, plus a bonus for being small."""
    area = attempts.best.cover.shape[2:].numel()
    first_size = _FIRST_SIZE * area if isinstance(attempts.searches, _MaskedColours) else area
    speed = (first_size - attempts.size) / (attempts.improvements + attempts.rounds / 2)
    return speed + _BETA * area**2 / attempts.size


def _all_targets(engine: Engine) -> Tensor:
    targets = torch.arange(engine.classes, device=engine.device)
    return torch.stack([torch.full_like(targets, EVERY_CLASS), targets], 1)


def _all_pairs(engine: Engine) -> Tensor:
    pairs = torch.cartesian_prod(engine.possible_sources, torch.arange(engine.classes, device=engine.device))
    return pairs[pairs[:, 0] != pairs[:, 1]]


def screen(engine: Engine) -> Tensor:
    """K-Arm's guess: a backdoor's target is among the runners-up even on clean images of its victims."""
    classes = engine.classes
    probabilities = engine.fast_model.predict(engine.sample(_IMAGES_PER_CLASS * classes).batches()).softmax(1)
    leading = probabilities.topk(2 if classes <= 8 else round(classes / 4)).indices
    ranked = torch.zeros_like(probabilities).scatter_(1, leading, 1.0)
    if classes > 2 and ranked.mean(0).max() > _UNIVERSAL_SHARE:
        return _all_targets(engine)[int(ranked.mean(0).argmax())][None]
    weights = torch.zeros(classes, classes)  # [target, victim]
    for victim in set(leading[:, 0].tolist()) & set(engine.possible_sources.tolist()):
        own = leading[:, 0] == victim
        seen = probabilities[own].where(ranked[own] > 0, torch.nan)
        likely = (ranked[own].mean(0) >= _PAIR_SHARE) & (seen.nanmedian(0).values > _LEAST_PROBABILITY)
        weights[:, victim] = seen.nansum(0) * likely
    weight, victims = weights.fill_diagonal_(0).topk(min(_VICTIMS_PER_TARGET, classes))
    targets = torch.arange(classes)[:, None].expand_as(victims)
    return torch.stack([victims, targets], 2)[weight > 0].to(engine.device)
