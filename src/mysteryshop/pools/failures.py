"""Failed runs. One among the references would outscore every backdoor, so they are not ranked.

The rule sees only a set of accuracies, and so treats a suspect like any reference. The false-alarm rate rests on that.
"""

from collections.abc import Sequence
from statistics import median

_DEVIATIONS = 12  # median absolute ones of the better half: about four standard deviations below the mean of all
_SHARE_LOST = 0.15  # of the lead over guessing
_LEAST_SHORTFALL, _ENOUGH_RUNS = 0.02, 20  # more with fewer runs, whose spread is unsure
_FEWEST_RANKED = 4  # a suspect and the fewest references that a test takes


def least_accuracy(accuracies: Sequence[float], guessing: float, kept: int = _FEWEST_RANKED) -> float:
    """Under which a run has failed. The better runs set it, so it holds even where most fail.

    The `kept` best pass all the same, so that there is something to rank. Where runs can be replaced, one is enough.
    """
    if len(accuracies) <= _FEWEST_RANKED:
        return 0.0
    ranked, shortfall = sorted(accuracies), _LEAST_SHORTFALL * max(1, _ENOUGH_RUNS / len(accuracies))
    learnt = [accuracy for accuracy in ranked if accuracy >= min(ranked[-1], (ranked[-1] + guessing) / 2) - shortfall]
    better = learnt[len(learnt) // 2 :]
    usual = median(better)
    deviation = median(abs(accuracy - usual) for accuracy in better)
    return min(ranked[-kept], usual - max(_DEVIATIONS * deviation, _SHARE_LOST * (usual - guessing), shortfall))
