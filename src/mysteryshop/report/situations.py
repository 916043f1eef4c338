"""Which advice a verdict calls for. An inconclusive one has four causes, each with its own remedy."""

from collections.abc import Sequence
from typing import Literal, get_args

from mysteryshop.verdicts.results import ModelResult
from mysteryshop.verdicts.scan import ScanResult

# The most pressing first.
Situation = Literal["flagged", "misfit", "off-recipe", "small-pool", "unconfirmed", "error", "no-evidence"]


def situation_of(model: ModelResult) -> Situation:
    if model.verdict != "inconclusive":
        return model.verdict
    if model.misfit:
        return "misfit"
    if isinstance(model, ScanResult):
        return "unconfirmed"
    return "off-recipe" if left_recipe(model) else "small-pool"


def left_recipe(model: ModelResult) -> bool:
    return model.failed_run or any(check.departs for check in model.checks)


def by_situation(models: Sequence[ModelResult]) -> dict[Situation, list[ModelResult]]:
    groups = {kind: [model for model in models if situation_of(model) == kind] for kind in get_args(Situation)}
    return {kind: group for kind, group in groups.items() if group}
