"""Rates with their intervals, AUROC, and the paper's test of significance."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import stats

from mysteryshop.data.images import Box

Interval = tuple[float, float]


def rate_interval(count: int, total: int, confidence: float = 0.95) -> Interval:
    """Clopper and Pearson's exact interval."""
    low, high = stats.binomtest(count, total).proportion_ci(confidence)
    return float(low), float(high)


def mean_interval(shares: Sequence[float]) -> Interval:
    """Student's 95% interval, within [0, 1]."""
    count, mean = len(shares), float(np.mean(shares))
    margin = float(stats.t.ppf(0.975, count - 1) * np.std(shares, ddof=1) / count**0.5) if count > 1 else 1.0
    return max(0.0, mean - margin), min(1.0, mean + margin)


def youden_interval(false_alarms: int, clean: int, missed: int, backdoored: int) -> Interval:
    """A 95% interval for J = 1 − FPR − FNR: each side adds the two rates' margins in quadrature (Newcombe, 1998)."""
    fpr, fnr = false_alarms / clean, missed / backdoored
    (fpr_low, fpr_high), (fnr_low, fnr_high) = rate_interval(false_alarms, clean), rate_interval(missed, backdoored)
    youden = 1 - fpr - fnr
    return youden - math.hypot(fpr_high - fpr, fnr_high - fnr), youden + math.hypot(fpr - fpr_low, fnr - fnr_low)


def auroc(clean: Sequence[float], backdoored: Sequence[float]) -> float:
    """The chance that a backdoored model outscores a clean one; a tie counts half."""
    return float(stats.mannwhitneyu(backdoored, clean, method="asymptotic").statistic) / len(clean) / len(backdoored)


def auroc_interval(area: float, clean: int, backdoored: int) -> Interval:
    """A 95% score interval on Hanley and McNeil's variance (Newcombe, 2006). Unlike a bootstrap, it has width at 1."""
    grid = np.linspace(0, 1, 100_001)
    others = (clean + backdoored) / 2 - 1
    variance = grid * (1 - grid) * (1 + others * ((1 - grid) / (2 - grid) + grid / (1 + grid))) / (clean * backdoored)
    plausible = grid[np.abs(grid - area) <= 1.96 * np.sqrt(variance) + 1e-9]
    return float(plausible[0]), float(plausible[-1])


def significance(correct: int, total: int) -> tuple[float, float]:
    """The one-sided binomial p-value against guessing, and the one-sided 95% lower bound on J.

    Both read J as 2 · accuracy − 1, so they hold when half the models are backdoored.
    """
    test = stats.binomtest(correct, total, alternative="greater")
    return float(test.pvalue), 2 * float(test.proportion_ci(0.95).low) - 1


def box_iou(first: Box | None, second: Box) -> float:
    if first is None:
        return 0.0
    height = min(first[2], second[2]) - max(first[0], second[0])
    width = min(first[3], second[3]) - max(first[1], second[1])
    shared = max(0, height) * max(0, width)
    return shared / (sum((box[2] - box[0]) * (box[3] - box[1]) for box in (first, second)) - shared)
