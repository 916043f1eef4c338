"""Cross-fitting: each labelled model is scored by a learner that saw neither it nor any relative."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, pstdev

from mysteryshop.detectors.base import Assess, Context, Detector, Evidence
from mysteryshop.detectors.examples import Example, subjects_of
from mysteryshop.errors import PoolError
from mysteryshop.files import seed_from
from mysteryshop.pools.kinship import families
from mysteryshop.progress import track

FOLDS = 5


def cross_fitted(
    learner: Detector, examples: Sequence[Example], context: Context, models: Sequence[Example] | None = None
) -> list[Evidence]:
    """Evidence on each of `models`, by default the examples. One that is related to none gets a fit on them all."""
    folds = split_into_folds(examples, context) or [[]]
    rests = [[example for example in examples if example not in fold] for fold in map(set, folds)]
    try:
        for rest in rests:
            learner.check(rest)
    except PoolError as error:
        each = math.ceil(learner.fewest_examples * FOLDS / (FOLDS - 1))
        raise PoolError(
            f"With one of {FOLDS} folds left out, {error} Cross-fitting takes at least {each} of each kind, and more "
            "if they share families."
        ) from None
    evidence: dict[Example, Evidence] = {}

    def score(held_out: list[Example], taught: Sequence[Example]) -> None:
        evidence.update(zip(held_out, scaled_fit(learner, taught, context)(subjects_of(held_out), []), strict=True))

    for fold, rest in track(zip(folds, rests, strict=True), f"Fitting {learner.name}", len(folds)):
        kin = families(fold)
        score(fold if models is None else [model for model in models if model.family in kin], rest)
    if strangers := [model for model in models or () if model not in evidence]:
        score(strangers, examples)
    return [evidence[model] for model in models or examples]


def split_into_folds(examples: Sequence[Example], context: Context) -> list[list[Example]]:
    """With both kinds spread as evenly as whole families allow."""

    def turn(family: list[Example]) -> tuple[int, int]:
        return -len(family), seed_from(context.secret, "folds", min(one.subject.digest for one in family))

    def alike(family: list[Example], fold: list[Example]) -> int:
        return sum(one.backdoored == other.backdoored for one in family for other in fold)

    folds: list[list[Example]] = [[] for _ in range(FOLDS)]
    for family in sorted(families(examples).values(), key=turn):
        min(folds, key=lambda fold: (alike(family, fold), len(fold))).extend(family)
    return [fold for fold in folds if fold]


def scaled_fit(learner: Detector, examples: Sequence[Example], context: Context) -> Assess:
    """The examples' own scores set the scale: 0 lies midway between the two kinds, and their spread is 1.

    A learner's offset and scale differ from fit to fit, which would blur an AUROC over all folds.
    """
    fitted = learner.assessor(examples, context)
    if len({example.backdoored for example in examples}) < 2:
        return fitted
    scores = [evidence.score for evidence in fitted(subjects_of(examples), [])]
    middle = fmean(
        fmean(score for score, example in zip(scores, examples, strict=True) if example.backdoored == kind)
        for kind in (False, True)
    )
    spread = pstdev(scores) or 1.0
    return lambda subjects, _: [replace(one, score=(one.score - middle) / spread) for one in fitted(subjects, [])]
