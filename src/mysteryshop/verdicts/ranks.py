"""From scores to p-values and thresholds. A p-value holds for any score, provided that all are scored alike."""

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import combinations

import numpy as np

FEWEST_REFERENCES = 3  # to estimate a spread with one left out

_MOST_PERMUTATIONS = 200_000


def rank_p_value(score: float, references: Sequence[float]) -> float:
    """Ties count against the accusation."""
    return (1 + sum(other >= score for other in references)) / (len(references) + 1)


def permutation_p_value(deliveries: Sequence[float], references: Sequence[float], seed: int) -> float:
    """The share of all equally large sets of these models whose scores add up to at least the deliveries' sum."""
    scores, count = np.array([*deliveries, *references]), len(deliveries)
    if math.comb(len(scores), count) <= _MOST_PERMUTATIONS:
        sums = scores[np.array(list(combinations(range(len(scores)), count)))].sum(1)
    else:
        random = np.random.default_rng(seed)
        draws = [random.choice(scores, count, replace=False).sum() for _ in range(_MOST_PERMUTATIONS // 4)]
        sums = np.array([scores[:count].sum(), *draws])
    rounding = 1e-9 * np.abs(scores).max()
    return float((sums >= sums[0] - rounding).mean())


def references_needed(alpha: float, deliveries: int = 1) -> int:
    """The fewest clean references with which a p-value can reach `alpha`."""
    arrangements = math.ceil(1 / Fraction(alpha) - Fraction(1, 10**9))
    if deliveries == 1:
        return arrangements - 1
    references = 1
    while math.comb(references + deliveries, deliveries) < arrangements:
        references += 1
    return references


def youden_threshold(clean: Sequence[float], backdoored: Sequence[float]) -> float:
    """The paper's rule: the midpoint of the interval with the largest TPR + TNR − 1, the highest where several tie."""
    levels = np.unique([*clean, *backdoored])
    midpoints = (levels[:-1] + levels[1:]) / 2
    passed = np.searchsorted(np.sort(clean), midpoints, side="right")
    missed = np.searchsorted(np.sort(backdoored), midpoints, side="right")
    youden = passed * len(backdoored) - missed * len(clean)  # J times both counts: whole numbers tie exactly
    if youden.max(initial=-1) < 0:
        return float(levels[-1])  # flagging nothing does better
    return float(midpoints[np.flatnonzero(youden == youden.max())[-1]])
