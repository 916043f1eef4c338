"""Did the provider follow the recipe? Only outputs are compared, so no edit that keeps the function can matter."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from mysteryshop.detectors.base import Context
from mysteryshop.detectors.probes import task_probes, task_sample
from mysteryshop.detectors.standardise import standardise
from mysteryshop.models.residuals import centred
from mysteryshop.runtime.subject import Measurement, Subject
from mysteryshop.verdicts.ranks import rank_p_value
from mysteryshop.verdicts.results import Check

RECIPE_IMAGES = 2000
_PLAINLY = 3.5  # standard deviations of the references
_MOST_HONEST_DEPARTING = 0.1
_FAR_OUT = 12  # median absolute deviations, or about eight standard ones
_FEWEST_TYPICAL = 8


@dataclass(frozen=True)
class _Trait:
    name: str
    meaning: str
    lower: str
    higher: str
    least_spread: float  # a smaller difference means nothing, however alike the references are
    habits: tuple[float, float]  # how far harmless habits move it, as multiples of the references' median
    scale: Callable[[Tensor], Tensor] = lambda values: values.clamp(min=1e-4).log()
    style: str = ".3g"


TRAITS = (
    _Trait(
        "test accuracy",
        "how often it is right",
        "It is less accurate",
        "It is more accurate",
        0.004,
        (0.97, math.inf),
        torch.clone,
        ".1%",
    ),
    _Trait(
        "training loss",
        "how badly it fits the training data",
        "It fits the training data more closely",
        "It fits the training data less well",
        0.01,
        (0.3, math.inf),
    ),
    _Trait("spread of logits", "how confident it is", "It is less confident", "It is more confident", 0.01, (0.2, 1.5)),
    _Trait(
        "distance from the others",
        "how unusual its outputs are",
        "It is closer to their average",
        "Its outputs differ more",
        0.02,
        (0.4, 3),
    ),
)


@dataclass(frozen=True)
class RecipeCheck:
    checks: list[Check]
    differences: list[str]  # in plain words; empty unless the model plainly departs
    accuracy: float
    usual_accuracy: float  # the references' median
    oddness: list[float]  # the largest deviation in any trait, of the model and then of each reference
    references_depart: Sequence[bool] = ()
    beyond_habit: bool = False  # it departs by more than label smoothing or another schedule would make it


def check_recipe(cohort: Sequence[Subject], context: Context) -> RecipeCheck:
    """Of the first model, which departs if it lies far from the others and ranks among the oddest tenth of them all.

    The rank is what keeps honest models from departing more often than one time in ten.
    """
    values = _traits(cohort, context)
    scaled = torch.stack([trait.scale(column) for trait, column in zip(TRAITS, values.T, strict=True)], 1)
    deviations = _deviations(scaled)
    oddness = deviations.abs().amax(1).tolist()
    odd, *odd_references = (_departs(own, oddness[:place] + oddness[place + 1 :]) for place, own in enumerate(oddness))

    checks, differences, beyond_habit = [], [], False
    for trait, column, deviation in zip(TRAITS, values.T, deviations[0].tolist(), strict=True):
        value, low, high = float(column[0]), float(column[1:].min()), float(column[1:].max())
        departs = odd and abs(deviation) >= _PLAINLY
        checks.append(Check(name=trait.name, value=value, reference_low=low, reference_high=high, departs=departs))
        if departs:
            least, most = (multiple * float(column[1:].median()) for multiple in trait.habits)
            beyond_habit |= value > most if deviation > 0 else value < least
            differences.append(
                f"{trait.higher if deviation > 0 else trait.lower} than the references: {trait.name} "
                f"{value:{trait.style}}, against {low:{trait.style}} to {high:{trait.style}}."
            )
    accuracy, usual = float(values[0, 0]), float(values[1:, 0].median())
    return RecipeCheck(checks, differences, accuracy, usual, oddness, odd_references, beyond_habit)


def _departs(own: float, others: list[float]) -> bool:
    in_a_tiny_pool = own > 2 * max(_PLAINLY, *others)
    return own >= _PLAINLY and (rank_p_value(own, others) <= _MOST_HONEST_DEPARTING or in_a_tiny_pool)


def recipe_measurements(context: Context) -> list[Measurement]:
    return [task_probes(context, split, RECIPE_IMAGES).logits for split in ("test", "train")]


def most_departing(models: int) -> int:
    """Of so many models, each checked against the others, how many can depart."""
    return max(1, int(_MOST_HONEST_DEPARTING * models))


def _deviations(scaled: Tensor) -> Tensor:
    """Each model against the typical ones. One very odd run would widen the spread until nothing departs."""
    least = torch.tensor([trait.least_spread for trait in TRAITS])
    distances = (scaled - scaled.quantile(0.5, 0)).abs()
    typical = (distances <= _FAR_OUT * distances.quantile(0.5, 0).clamp(min=least)).all(1)
    count = int(typical.sum()) if typical.sum() > _FEWEST_TYPICAL else len(scaled)
    order = (~typical).int().argsort(stable=True)
    return standardise(scaled[order], count, least_spread=least)[order.argsort()]


def centred_test_logits(subject: Subject, context: Context) -> Tensor:
    return centred(subject.logits(task_probes(context, "test", RECIPE_IMAGES)).double())


def _traits(models: Sequence[Subject], context: Context) -> Tensor:
    total = sum(centred_test_logits(model, context) for model in models)

    def distance(model: Subject) -> float:
        """At the others' scale, which is a trait of its own."""
        own = centred_test_logits(model, context)
        usual = (total - own) / (len(models) - 1)
        return float((own * usual.norm() / own.norm().clamp(min=1e-12) - usual).square().mean().sqrt())

    return torch.tensor([[*_own_traits(model, context), distance(model)] for model in models], dtype=torch.float64)


def _own_traits(subject: Subject, context: Context) -> tuple[float, float, float]:
    def compute() -> tuple[float, float, float]:
        (test, tested), (train, sampled) = (
            task_sample(context, "test", RECIPE_IMAGES),
            task_sample(context, "train", RECIPE_IMAGES),
        )
        logits = centred_test_logits(subject, context)
        accuracy = (logits.argmax(1) == test.labels[tested]).double().mean()
        on_train = subject.logits(task_probes(context, "train", RECIPE_IMAGES))
        loss = F.cross_entropy(on_train.double(), train.labels[sampled])
        return float(accuracy), float(loss), float(logits.std())

    return context.remember(("traits", subject.digest), compute)
