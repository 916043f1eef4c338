"""The paper's threshold, which needs planted backdoors and promises no false-alarm rate."""

from collections.abc import Sequence

import numpy as np


def youden_threshold(clean: Sequence[float], backdoored: Sequence[float]) -> float:
    """The midpoint of the interval with the largest TPR + TNR − 1, and of the highest one where several tie."""
    levels = np.unique([*clean, *backdoored])
    midpoints = (levels[:-1] + levels[1:]) / 2
    passed = np.searchsorted(np.sort(clean), midpoints, side="right")
    missed = np.searchsorted(np.sort(backdoored), midpoints, side="right")
    youden = passed * len(backdoored) - missed * len(clean)  # J times both counts: whole numbers tie exactly
    if youden.max(initial=-1) < 0:
        return float(levels[-1])  # flagging nothing does better
    return float(midpoints[np.flatnonzero(youden == youden.max())[-1]])
