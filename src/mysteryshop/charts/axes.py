"""Where a value lies along an axis, and which round numbers label it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

Range = tuple[float, float]

_STEPS = 5


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: dict[float, str]
    log: bool = False

    def share(self, value: float) -> float:
        """From 0 at the low end to 1 at the high end."""
        low, high, value = (math.log(number) if self.log else number for number in (self.low, self.high, value))
        return min(1.0, max(0.0, (value - low) / (high - low)))


def axis_for(values: Iterable[float], limits: Range | None = None, *, log: bool = False) -> Axis:
    """An axis that spans `limits`, or else the round numbers either side of `values`."""
    values = list(limits or values) or [1.0]
    low, high = min(values), max(values)
    if log:
        first = math.floor(math.log10(low))
        last = max(first + 1, math.ceil(math.log10(high)))
        powers = [10.0**power for power in range(first, last + 1, math.ceil((last - first) / _STEPS))]
        return Axis(10.0**first, 10.0**last, {power: f"{power:g}" for power in powers}, log=True)
    if math.isclose(low, high, rel_tol=1e-4):  # closer than their labels could show
        high += abs(high) / 10 or 1
    unit = 10.0 ** math.floor(math.log10((high - low) / _STEPS))
    step = next(unit * times for times in (1, 2, 5, 10) if (high - low) / (unit * times) <= _STEPS + 1e-9)
    ticks = [step * place for place in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]
    low, high = (low, high) if limits else (ticks[0], ticks[-1])
    return Axis(low, high, {tick: f"{tick:g}" for tick in ticks if low - step / 1e6 <= tick <= high + step / 1e6})
