"""Several detectors' scores as one: the log-odds of a trojan, which mean the same for every source."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special

Numbers = NDArray[np.float64]

_PENALTY = 1.0  # on the squared weights, against the summed loss
_LEAST_WEIGHT = 1e-3


@dataclass(frozen=True)
class Fusion:
    weights: Numbers  # per standard deviation of each detector's scores
    spread: Numbers
    offset: float

    def __call__(self, scores: Numbers) -> Numbers:
        return scores / self.spread @ self.weights + self.offset


def fit_fusion(scores: Numbers, backdoored: NDArray[np.bool_]) -> Fusion:
    """Logistic regression on scores [networks, detectors], with both kinds of network weighted equally.

    Weights stay positive: out of fold, a learner that has found nothing looks worse than chance, but is not.
    """
    spread = np.where(scores.std(0) > 0, scores.std(0), 1.0)
    centre = (scores / spread).mean(0)
    signs = np.where(backdoored, 1.0, -1.0)
    importance = 0.5 / np.where(backdoored, backdoored.mean(), 1 - backdoored.mean())

    def loss(fitted: Numbers) -> float:
        margins = signs * ((scores / spread - centre) @ fitted[1:] + fitted[0])
        return float(_PENALTY / 2 * fitted[1:] @ fitted[1:] - importance @ special.log_expit(margins))

    bounds = [(-np.inf, np.inf)] + [(_LEAST_WEIGHT, np.inf)] * len(spread)
    fitted = optimize.minimize(loss, np.ones(len(bounds)), method="L-BFGS-B", bounds=bounds).x
    return Fusion(fitted[1:], spread, float(fitted[0] - centre @ fitted[1:]))
