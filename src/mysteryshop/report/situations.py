"""Which advice a verdict calls for. Each cause of an inconclusive one has its own remedy."""

from collections.abc import Sequence
from typing import Literal, get_args

from mysteryshop.verdicts.results import Cause, ModelResult

Situation = Literal["flagged", Cause, "error", "no-evidence"]  # the most pressing first


def situation_of(model: ModelResult) -> Situation:
    if model.verdict != "inconclusive":
        return model.verdict
    # Results that older releases stored name no cause.
    unranked: Cause = "small-pool" if model.reference_scores else "unconfirmed"
    return model.cause or ("misfit" if model.misfit else "off-recipe" if differs_in_training(model) else unranked)


def differs_in_training(model: ModelResult) -> bool:
    """At all. With a bar, only more than harmless habits explain makes a verdict `off-recipe`."""
    return model.cause == "failed-run" or any(check.departs for check in model.checks)


def by_situation(models: Sequence[ModelResult]) -> dict[Situation, list[ModelResult]]:
    groups = {kind: [model for model in models if situation_of(model) == kind] for kind in get_args(Situation)}
    return {kind: group for kind, group in groups.items() if group}
