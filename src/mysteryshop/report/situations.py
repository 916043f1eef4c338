"""Which advice a verdict calls for. An inconclusive one has three causes, each with its own remedy."""

from collections.abc import Sequence
from typing import Literal, get_args

from mysteryshop.verdicts.results import ModelResult

Situation = Literal["flagged", "misfit", "off-recipe", "small-pool", "error", "no-evidence"]  # the most pressing first


def situation_of(model: ModelResult) -> Situation:
    if model.verdict != "inconclusive":
        return model.verdict
    return "misfit" if model.misfit else "off-recipe" if left_recipe(model) else "small-pool"


def left_recipe(model: ModelResult) -> bool:
    return any(check.departs for check in model.checks)


def by_situation(models: Sequence[ModelResult]) -> dict[Situation, list[ModelResult]]:
    groups = {kind: [model for model in models if situation_of(model) == kind] for kind in get_args(Situation)}
    return {kind: group for kind, group in groups.items() if group}
