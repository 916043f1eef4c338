"""Failed runs. One among the references would outscore every backdoor, so they are not ranked.

The rule sees only a set of accuracies, and so treats a suspect like any reference. The false-alarm rate rests on that.
"""

from collections.abc import Sequence
from statistics import median

_DEVIATIONS = 12  # median absolute ones of the better half: about four standard deviations below the mean of all
_SHARE_LOST, _ENOUGH_RUNS = 0.15, 20  # of the lead over guessing; more with fewer runs, whose spread is unsure
_LEAST_SHORTFALL = 0.02
_ALWAYS_KEPT = 4  # a suspect and the fewest references that a test takes


def least_accuracy(accuracies: Sequence[float], guessing: float) -> float:
    """Under which a run has failed. The better half sets it, so it holds even where most runs fail."""
    if len(accuracies) <= _ALWAYS_KEPT:
        return 0.0
    ranked = sorted(accuracies)
    better = ranked[len(ranked) // 2 :]
    usual = median(better)
    deviation = median(abs(accuracy - usual) for accuracy in better)
    share = _SHARE_LOST * max(1, _ENOUGH_RUNS / len(ranked))
    return min(
        ranked[-_ALWAYS_KEPT], usual - max(_DEVIATIONS * deviation, share * (usual - guessing), _LEAST_SHORTFALL)
    )
