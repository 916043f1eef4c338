"""The charts of a report, made from its result."""

import math
from collections import defaultdict
from collections.abc import Sequence

from markupsafe import Markup

from mysteryshop.charts.svg import AMBER, BLUE, GREY, RED, Bar, Series, Strip, bar_chart, line_chart, strip_chart
from mysteryshop.research.evaluation.results import DetectorFigures, ScoredModel
from mysteryshop.verdicts.ranks import rank_p_value
from mysteryshop.verdicts.results import Audit, ModelResult

MOST_BARS = 10
_SCORE = "Score (higher is more suspicious)"
_LEAST_SHARE = 0.02


def percent(share: float) -> str:
    """Rounding never makes "all" or "none" of what is not."""
    rounded = f"{share:.0%}"
    return {"0%": "<1%", "100%": ">99%"}.get(rounded, rounded) if 0 < share < 1 else rounded


def rank_chart(model: ModelResult, result: Audit) -> Markup:
    assert model.score is not None
    scores = model.reference_scores
    strips = [Strip(f"The {len(scores)} references", scores, GREY), Strip("This model", [model.score], _colour(model))]
    line = flagging_line(model, result)
    label = "Youden's threshold" if result.rule == "youden" else "Flagged beyond"
    return strip_chart(strips, _SCORE, marks={} if line is None else {label: line})


def flagging_line(model: ModelResult, result: Audit) -> float | None:
    if result.rule == "youden":
        return None if model.member else result.threshold  # a member is judged by a threshold fitted without it
    scores = model.reference_scores
    enough = (score for score in scores if rank_p_value(math.nextafter(score, math.inf), scores) <= result.alpha)
    line = min(enough, default=None)
    return line if line is None or model.bar is None else max(line, model.bar)


def class_charts(model: ModelResult, classes: Sequence[str]) -> list[Markup]:
    """A bar for each of the highest classes. Where that leaves some out, also a dot for every class."""
    scores = model.class_scores or []
    ranked = sorted(range(len(scores)), key=lambda index: -scores[index])
    bars = [
        Bar(f"Class “{classes[i]}”", scores[i], _colour(model) if i == model.target_class else GREY, f"{scores[i]:.2f}")
        for i in ranked[:MOST_BARS]
    ]
    # On a scale of their own, an honest model's small bars would look as alarming as a backdoor's.
    limits = min(0, *scores), max(1e-9, *scores, *model.reference_scores)
    charts = [bar_chart(bars, "Evidence per class", limits=limits)]
    if len(scores) > MOST_BARS:
        highest = Strip("The highest class", [scores[ranked[0]]], _colour(model))
        others = Strip(f"The other {len(scores) - 1:,} classes", [scores[index] for index in ranked[1:]], GREY)
        charts.append(strip_chart([others, highest], "Evidence"))
    return charts


def share_chart(model: ModelResult) -> Markup:
    shares = dict(sorted(model.shares.items(), key=lambda item: -item[1]))
    small = [name for name, share in shares.items() if share < _LEAST_SHARE]
    if len(small) > 1:
        shares[f"the other {len(small)} statistics"] = sum(shares.pop(name) for name in small)
    bars = [Bar(name[:1].upper() + name[1:], share, BLUE, percent(share)) for name, share in shares.items()]
    return bar_chart(bars, "Each statistic's share of the score", limits=(0, 1))


def roc_chart(detectors: Sequence[DetectorFigures]) -> Markup:
    curves = [Series(row.label, roc_points(row.models)) for row in detectors if row.auroc is not None]
    labels = "Share of clean models flagged", "Share of backdoored models flagged"
    return line_chart(curves, *labels, x_range=(0, 1), y_range=(0, 1), dots=False, diagonal=True)


def roc_points(models: Sequence[ScoredModel]) -> list[tuple[float, float]]:
    """Controls are neither clean nor backdoored, and take no part, as in the AUROC."""
    clean = [model.score for model in models if not model.backdoored and model.attack is None]
    backdoored = [model.score for model in models if model.backdoored]

    def flagged(scores: list[float], level: float) -> float:
        return sum(score >= level for score in scores) / len(scores)

    levels = sorted({math.inf, *clean, *backdoored}, reverse=True)
    return [(flagged(clean, level), flagged(backdoored, level)) for level in levels]


def distribution_chart(detector: DetectorFigures) -> Markup:
    kinds: dict[tuple[bool, str], list[float]] = defaultdict(list)
    for model in detector.models:
        kinds[model.backdoored, model.attack or ""].append(model.score)
    strips = []
    for (backdoored, attack), scores in sorted(kinds.items()):
        kind, colour = ("Backdoored", RED) if backdoored else ("Control", AMBER) if attack else ("Clean", GREY)
        strips.append(Strip(f"{kind}{attack and ': '}{attack} ({len(scores)})", scores, colour))
    return strip_chart(strips, _SCORE)


def _colour(model: ModelResult) -> str:
    return {"flagged": RED, "inconclusive": AMBER}.get(model.verdict, BLUE)
