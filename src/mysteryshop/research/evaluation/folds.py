"""Cross-fitting: each labelled model is scored by a learner that saw neither it nor any relative."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean, pstdev

from mysteryshop.detectors.base import Assess, Context, Detector, Evidence
from mysteryshop.detectors.examples import Example, subjects_of
from mysteryshop.errors import PoolError
from mysteryshop.files import seed_from
from mysteryshop.pools.kinship import families
from mysteryshop.progress import track

FOLDS = 5


def cross_fitted(learner: Detector, examples: Sequence[Example], context: Context) -> list[Evidence]:
    """Evidence on each example, in order."""
    evidence: dict[Example, Evidence] = {}
    for held_out, fitted in fold_fits(learner, examples, context):
        evidence.update(zip(held_out, fitted(subjects_of(held_out), []), strict=True))
    return [evidence[example] for example in examples]


def fold_fits(
    learner: Detector, examples: Sequence[Example], context: Context
) -> Iterator[tuple[list[Example], Assess]]:
    """Each fold, and the learner fitted on the other folds."""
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
    for fold, rest in track(zip(folds, rests, strict=True), f"Fitting {learner.name}", len(folds)):
        yield fold, scaled_fit(learner, rest, context)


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
