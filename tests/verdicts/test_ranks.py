"""The false-alarm rate. A bound is checked exactly where that is possible, and otherwise to three standard errors."""

import math
from itertools import combinations

import numpy as np
import pytest

from mysteryshop.verdicts.ranks import permutation_p_value, rank_p_value, references_needed


def against_the_others(values):
    distances = np.abs(values[:, None] - values)
    return np.sort(distances)[:, len(values) // 2]


SCORES = {
    "continuous": lambda random, count: random.standard_cauchy(count),
    "tied": lambda random, count: random.integers(3, size=count).astype(float),
    "constant": lambda random, count: np.zeros(count),
    "depending on the pool": lambda random, count: against_the_others(random.normal(size=count)),
}


def margin(alpha, trials):
    return 3 * math.sqrt(alpha * (1 - alpha) / trials)


@pytest.mark.parametrize("kind", SCORES)
@pytest.mark.parametrize(("references", "alpha"), [(9, 0.1), (19, 0.05), (30, 0.05), (39, 0.05), (99, 0.01)])
def test_an_honest_model_is_flagged_at_most_at_alpha(kind, references, alpha):
    random, trials = np.random.default_rng(0), 2000
    draws = (SCORES[kind](random, references + 1).tolist() for _ in range(trials))
    rate = np.mean([rank_p_value(own, others) <= alpha for own, *others in draws])
    assert rate <= alpha + margin(alpha, trials)
    if kind == "continuous":
        assert rate >= int(alpha * (references + 1)) / (references + 1) - margin(alpha, trials)


@pytest.mark.parametrize("kind", SCORES)
@pytest.mark.parametrize("deliveries", [1, 2, 3])
def test_of_all_sets_that_could_be_the_deliveries_at_most_alpha_are_flagged(kind, deliveries):
    scores = SCORES[kind](np.random.default_rng(0), 12)
    sets = map(list, combinations(range(12), deliveries))
    p_values = np.array([permutation_p_value(scores[own], np.delete(scores, own), 0) for own in sets])
    assert all((p_values <= alpha).mean() <= alpha for alpha in p_values)
    if kind == "continuous":
        assert p_values.min() == pytest.approx(1 / math.comb(12, deliveries))


@pytest.mark.parametrize("kind", SCORES)
def test_an_honest_provider_is_flagged_at_most_at_alpha(kind):
    random, trials = np.random.default_rng(0), 1000
    draws = (SCORES[kind](random, 21) for _ in range(trials))
    rate = np.mean([permutation_p_value(scores[:2], scores[2:], 0) <= 0.05 for scores in draws])
    assert rate <= 0.05 + margin(0.05, trials)


def test_sampled_permutations_agree_with_the_exact_figure():
    exact = math.comb(20, 6) / math.comb(30, 6)
    assert permutation_p_value([1] * 6, [1] * 14 + [0] * 10, seed=0) == pytest.approx(exact, abs=margin(exact, 50_000))


def test_ties_count_against_the_accusation():
    assert rank_p_value(2, [1, 2, 3]) == permutation_p_value([2], [1, 2, 3], 0) == 3 / 4
    assert permutation_p_value([0.1, 0.2], [0.3, 0.0], 0) == 4 / 6  # although 0.1 + 0.2 > 0.3


@pytest.mark.parametrize(
    ("alpha", "deliveries", "needed"), [(0.05, 1, 19), (0.01, 1, 99), (0.03, 1, 33), (1 / 3, 1, 2), (0.01, 2, 13)]
)
def test_the_count_needed_is_the_least_that_reaches_alpha(alpha, deliveries, needed):
    enough, fewer = (permutation_p_value([1] * deliveries, [0] * count, 0) for count in (needed, needed - 1))
    assert references_needed(alpha, deliveries) == needed
    assert enough <= alpha < fewer
