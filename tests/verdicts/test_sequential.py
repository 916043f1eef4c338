"""The stopping rule, on simulated models whose scores and oddness depend on the others in the stage."""

from types import SimpleNamespace

import numpy as np
import pytest

from mysteryshop.detectors.base import Evidence
from mysteryshop.verdicts.rank_test import Comparison
from mysteryshop.verdicts.recipe_check import RecipeCheck
from mysteryshop.verdicts.sequential import stop_early


def simulated(measure, references):
    """A test of numbered models. `measure` gives the scores and the oddness of a list of them."""

    def compare(subject, some):
        (own, *others), oddness = measure([subject, *some])
        return Comparison(Evidence(own), some, others, RecipeCheck([], [], 1.0, 1.0, list(oddness)))

    nothing = {"misfit": lambda subject, stage: None, "failed_run": lambda subject: None, "shielded": lambda *_: None}
    return SimpleNamespace(references_for=lambda subject: references, compare=compare, **nothing)


def early(measure, suspect, references, alpha=0.05):
    return stop_early(suspect, alpha, lambda count: simulated(measure, references))


def outcome(measure, suspect, references, alpha=0.05):
    stop = early(measure, suspect, references, alpha)
    last = stop.comparison if stop else simulated(measure, references).compare(suspect, references)
    p_value = stop.sequential_p_value if stop else last.p_value
    return SimpleNamespace(p_value=p_value, reference_scores=last.reference_scores, stopped_early=bool(stop))


def alone(traits):
    return lambda models: (traits[models, 0].tolist(), (2 * abs(traits[models, 1])).tolist())


def against_the_others(traits):
    """Distances from the stage's mean in units of its spread, and a trait that the stage's own spread selects."""

    def measure(models):
        spread = traits[models].std(0)
        deviations = abs(traits[models] - traits[models].mean(0)) / spread
        return deviations[:, spread[:2].argmax()].tolist(), (1.5 * deviations[:, 2]).tolist()

    return measure


def test_the_simulated_scores_do_depend_on_the_pool():
    measure = against_the_others(np.random.default_rng(0).normal(size=(20, 3)))
    assert len({tuple(np.argsort(measure(list(range(count)))[0][:6])) for count in range(6, 21)}) > 3


@pytest.mark.parametrize("scoring", [alone, against_the_others])
def test_honest_models_get_valid_p_values_from_under_nine_references(scoring):
    random, runs = np.random.default_rng(0), 3000
    ends = [outcome(scoring(random.normal(size=(20, 3))), 0, list(range(1, 20))) for _ in range(runs)]
    p_values = np.array([end.p_value for end in ends])
    for level in np.unique(p_values):
        assert (p_values <= level).mean() <= level + 3 * np.sqrt(level * (1 - level) / runs)
    assert (p_values <= 0.05).mean() > 0.01  # it does still flag
    assert all(end.p_value > 0.05 for end in ends if end.stopped_early)
    used = [len(end.reference_scores) for end in ends]
    assert min(used) == 5
    assert np.mean(used) < 9


def test_of_the_six_models_in_a_first_stage_exactly_three_are_held_back():
    for seed in range(50):
        measure = against_the_others(np.random.default_rng(seed).normal(size=(6, 3)))
        stages = [early(measure, i, [j for j in range(6) if j != i]) for i in range(6)]
        assert sorted(stage.sequential_p_value for stage in stages if stage) == [4 / 6, 5 / 6, 1]


def fixed(scores, oddness):
    return lambda models: ([scores.get(model, 0) for model in models], [oddness.get(model, 1) for model in models])


@pytest.mark.parametrize(
    ("scores", "oddness", "used", "p_value"),
    [
        ({0: 1, 1: 2, 2: 2, 3: 2}, {}, 5, 4 / 6),
        ({0: 1, 1: 2, 2: 2, 12: 2}, {}, 12, 3 / 12),
        ({0: 1, 1: 2, 2: 2}, {}, 19, 3 / 20),
        ({0: 1, 1: 2, 2: 2}, {7: 3}, 7, 3 / 7),
        ({0: 1, 1: 2}, {7: 3}, 19, 2 / 20),
        ({}, {0: 2.6}, 19, 1),
        ({}, {0: 2.6, 9: 3}, 9, 3 / 9),
        ({0: 1}, {}, 19, 1 / 20),
    ],
)
def test_only_a_plainly_typical_model_stops_early(scores, oddness, used, p_value):
    end = outcome(fixed(scores, oddness), 0, list(range(1, 20)))
    assert (len(end.reference_scores), end.p_value, end.stopped_early) == (used, p_value, used < 19)


def test_a_larger_stage_holds_back_its_oddest_tenth():
    end = outcome(fixed({0: 1, 30: 2, 31: 2, 32: 2}, {0: 4, 1: 5}), 0, list(range(1, 100)), alpha=0.01)
    assert not end.stopped_early
