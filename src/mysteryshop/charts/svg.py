"""Plain charts as SVG, to put in a page or to save as a file of their own.

Across, positions are percentages, and down, they are pixels. A chart therefore narrows to fit a phone while its text
keeps its size. Every label is escaped, and every value must be finite.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from markupsafe import Markup

from mysteryshop.charts.markup import element

Range = tuple[float, float]

INK, GREY, BLUE, RED, AMBER = "#1c2430", "#7b8594", "#1f63a8", "#b3261e", "#a86400"
_FAINT, _MUTED = "#e2e5ea", "#545e6c"
_COLOURS = (BLUE, "#d55e00", "#00875f", "#b0508a", INK, "#c79000", "#3fa0d8", GREY)
_DASHES = (None, "7 3", "2 3")  # so that lines stay apart in grey print
_WIDTH, _LINE, _PLOT_HEIGHT = 680, 19, 220
_STEPS = 5
_LONGEST_LABEL = 44  # letters that fit across a phone
_SWARM_COLUMNS, _SWARM_DEPTH, _SWARM_STEP = 50, 4, 6


@dataclass(frozen=True)
class Series:
    label: str
    points: Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Strip:
    label: str
    values: Sequence[float]
    colour: str = BLUE


@dataclass(frozen=True)
class Bar:
    label: str
    value: float
    colour: str = BLUE
    shown: str | None = None  # in place of the plain number


@dataclass(frozen=True)
class Axis:
    """Where a value lies along it, and which round numbers label it."""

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


@dataclass(frozen=True)
class _Across:
    axis: Axis
    left: float  # the margin, in per cent
    right: float = 96

    def __call__(self, value: float) -> str:
        return f"{self.left + self.axis.share(value) * (self.right - self.left):.2f}%"


def line_chart(
    series: Sequence[Series],
    x_label: str,
    y_label: str,
    *,
    x_range: Range | None = None,
    y_range: Range | None = None,
    log_x: bool = False,
    dots: bool = True,
    diagonal: bool = False,
) -> Markup:
    """`diagonal` draws a dashed line from corner to corner."""
    points = [point for one in series for point in one.points]
    x = _Across(axis_for((point[0] for point in points), x_range, log=log_x), left=13)
    heights, top = axis_for((point[1] for point in points), y_range), _LINE + 10
    bottom = top + _PLOT_HEIGHT

    def y(value: float) -> float:
        return bottom - heights.share(value) * _PLOT_HEIGHT

    parts = [_label(y_label, 0, 13, fill=_MUTED), *_scale(x, x_label, top, bottom)]
    for tick, written in heights.ticks.items():
        parts.append(_line(x(x.axis.low), y(tick), x(x.axis.high), y(tick), _FAINT))
        parts.append(_label(written, f"{x.left - 1.5}%", y(tick) + 4, "end", fill=_MUTED))
    if diagonal:
        parts.append(_line(x(x.axis.low), bottom, x(x.axis.high), top, GREY, dashes="4 4"))
    height = bottom + 2 * _LINE + 6
    for place, one in enumerate(series):
        colour, dashes = _COLOURS[place % len(_COLOURS)], _DASHES[place % len(_DASHES)]
        spots = [(x(across), y(up)) for across, up in one.points]
        parts += [_line(*start, *end, colour, 2, dashes) for start, end in pairwise(spots)]
        parts += [_dot(*spot, colour, 3) for spot in spots if dots]
        if one.label:
            height += _LINE
            parts += [_line(0, height - 10, 22, height - 10, colour, 2, dashes), _label(one.label, 28, height - 6)]
    return _svg(parts, height, f"{y_label} against {x_label}")


def strip_chart(strips: Sequence[Strip], x_label: str, *, marks: Mapping[str, float] | None = None) -> Markup:
    """A dot for each value, in rows that share one scale. Each of `marks` is a labelled upright line."""
    marks = marks or {}
    x = _Across(axis_for([*(value for strip in strips for value in strip.values), *marks.values()]), left=4)
    top = bottom = _LINE * len(marks) + 2
    rows = []
    for strip in strips:
        offsets = _swarm([x.axis.share(value) for value in strip.values])
        reach = max(map(abs, offsets), default=0) + 10
        middle = bottom + _LINE + reach
        rows.append(_label(strip.label, 0, bottom + 14, stroke="#fff", stroke_width=4, paint_order="stroke"))
        rows.append(_line(x(x.axis.low), middle, x(x.axis.high), middle, _FAINT))
        radius = 6 if len(strip.values) == 1 else 4
        rows += [_dot(x(v), middle + up, strip.colour, radius) for v, up in zip(strip.values, offsets, strict=True)]
        bottom = middle + reach + 2
    parts = list(_scale(x, x_label, top, bottom))
    for place, (label, value) in enumerate(marks.items(), 1):
        share = x.axis.share(value)
        anchor = "start" if share < 0.3 else "end" if share > 0.7 else "middle"
        parts.append(_line(x(value), _LINE * place, x(value), bottom, INK, dashes="4 3"))
        parts.append(_label(label, x(value), _LINE * place - 5, anchor, fill=_MUTED))
    return _svg([*parts, *rows], bottom + 2 * _LINE + 6, x_label)


def bar_chart(bars: Sequence[Bar], title: str, *, limits: Range | None = None) -> Markup:
    """Level bars from zero, each under its label. `title` is for those who cannot see the chart."""
    values = limits or [0, *(bar.value for bar in bars)]
    x = _Across(Axis(min(values), max(values) if any(values) else 1, {}), left=0, right=100)
    parts, row = [], _LINE + 15
    for place, bar in enumerate(bars):
        top = row * place
        parts.append(_label(bar.label, 0, top + 13, most=_LONGEST_LABEL - 8))
        parts.append(_label(bar.shown or f"{bar.value:.3g}", "100%", top + 13, "end", fill=_MUTED))
        parts.append(_line(0, top + 23, "100%", top + 23, "#eef0f3", 9))
        parts.append(_line(x(0), top + 23, x(bar.value), top + 23, bar.colour, 9))
    return _svg(parts, row * len(bars), title)


def _swarm(shares: Sequence[float]) -> list[int]:
    """Offsets up and down, which keep close dots from hiding one another."""
    filled: Counter[int] = Counter()
    offsets = []
    for share in shares:
        column = round(share * _SWARM_COLUMNS)
        place = filled[column] % (2 * _SWARM_DEPTH + 1)
        filled[column] += 1
        offsets.append((place + 1) // 2 * (-1) ** place * _SWARM_STEP)
    return offsets


def _scale(x: _Across, label: str, top: float, bottom: float) -> Iterator[Markup]:
    for tick, written in x.axis.ticks.items():
        yield _line(x(tick), top, x(tick), bottom, _FAINT)
        yield _label(written, x(tick), bottom + 16, "middle", fill=_MUTED)
    yield _line(x(x.axis.low), bottom, x(x.axis.high), bottom, GREY)
    yield _label(label, f"{(x.left + x.right) / 2}%", bottom + 2 * _LINE - 2, "middle", fill=_MUTED)


def _label(
    words: str, x: float | str, y: float, anchor: str | None = None, most: int = _LONGEST_LABEL, **style: object
) -> Markup:
    content = [words]
    if len(words) > most:  # cut in the middle, since names of files and settings often differ only at the end
        content = [element("title", words), f"{words[: most // 2]}…{words[-((most - 1) // 2) :]}"]
    return element("text", *content, x=x, y=y, text_anchor=anchor, **style)


def _line(
    x1: float | str, y1: float, x2: float | str, y2: float, colour: str, width: float = 1, dashes: str | None = None
) -> Markup:
    return element("line", x1=x1, y1=y1, x2=x2, y2=y2, stroke=colour, stroke_width=width, stroke_dasharray=dashes)


def _dot(x: float | str, y: float, colour: str, radius: float) -> Markup:
    return element("circle", cx=x, cy=y, r=radius, fill=colour, fill_opacity=0.85)


def _svg(parts: Sequence[Markup], height: float, title: str) -> Markup:
    return element(
        "svg",
        *parts,
        xmlns="http://www.w3.org/2000/svg",
        width=_WIDTH,
        height=height,
        role="img",
        aria_label=title,
        fill=INK,
        style="max-width:100%;background:#fff;font:13px Helvetica,Arial,sans-serif",
    )
