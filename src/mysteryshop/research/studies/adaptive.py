"""The adaptive attack: what each α buys the provider in stealth, and costs in accuracy and ASR."""

from collections import defaultdict
from itertools import product
from statistics import fmean

from mysteryshop.charts.svg import Series, line_chart
from mysteryshop.detectors.base import Detector
from mysteryshop.detectors.distances import aggregates_of
from mysteryshop.detectors.examples import Example
from mysteryshop.errors import PoolError
from mysteryshop.research.evaluation.results import Separation
from mysteryshop.research.evaluation.separation import separation
from mysteryshop.research.studies.results import LEFT_OUT, Findings, Row, Table, figures_of
from mysteryshop.research.studies.selection import Selection, alpha_of, grouped

_CUT_OFFS = (0.0, 0.25, 0.5)
_AGGREGATES = aggregates_of("cosl")

Attacks = dict[str, list[Example]]


def adaptive(selection: Selection) -> Findings:
    adapted = [model for model in selection.models if model.truth.backdoored and alpha_of(model.truth) is not None]
    if not adapted:
        raise PoolError("This study needs adaptive members. Add some with `pool build --attack adaptive`.")
    alphas = sorted({alpha for model in adapted if (alpha := alpha_of(model.truth)) is not None})
    attacks = grouped(adapted, lambda truth: truth.attack or "")
    if len(attacks) > 1:
        attacks["all together"] = adapted
    costs, cost_plots = _costs(selection, attacks, alphas)
    detection = _detection(selection, attacks, alphas)
    notes = [LEFT_OUT, "It needs two backdoored members, so a cell with fewer is empty."]
    return Findings([costs, *detection.tables], cost_plots | detection.plots, notes)


def _with_alpha(models: list[Example], alpha: float | None) -> list[Example]:
    return [model for model in models if alpha in (None, alpha_of(model.truth))]


def _costs(selection: Selection, attacks: Attacks, alphas: list[float]) -> tuple[Table, dict[str, str]]:
    accuracies = {member.name: member.accuracy for member in selection.members}

    def row(attack: str, alpha: float | None, models: list[Example]) -> Row:
        rates = [model.truth.asr for model in models if model.truth.asr is not None]
        accuracy, asr = fmean(accuracies[model.name] for model in models), fmean(rates) if rates else None
        return {"attack": attack, "alpha": alpha, "members": len(models), "accuracy": accuracy, "asr": asr}

    groups = ((attack, alpha, _with_alpha(attacks[attack], alpha)) for attack, alpha in product(attacks, alphas))
    rows = [row(*group) for group in groups if group[2]]

    def line(attack: str, key: str) -> Series:
        points = [(row["alpha"], row[key]) for row in rows if row["attack"] == attack]
        return Series(attack, [(x, y) for x, y in points if isinstance(x, float) and isinstance(y, float)])

    plots: dict[str, str] = {
        key: line_chart([line(attack, key) for attack in attacks], "α", title, x_range=(0, 1))
        for key, title in (("accuracy", "Mean accuracy"), ("asr", "Mean ASR"))
    }
    clean = row("clean", None, selection.clean)
    return Table(name="costs", title="Accuracy and ASR against α", rows=[clean, *rows]), plots


def _detection(selection: Selection, attacks: Attacks, alphas: list[float]) -> Findings:
    detectors: dict[tuple[str, str | None], Detector] = {
        (f"{probes} probes", aggregate): selection.model_distance(probes, aggregate=aggregate)
        for probes, aggregate in product(selection.probe_sets, _AGGREGATES)
    }
    detectors |= {(name, None): detector for name, detector in selection.other_detectors.items()}
    widest, adapted = list(attacks.items())[-1]
    summary: list[Row] = []
    details: list[Row] = []
    lines: dict[str, list[Series]] = defaultdict(list)
    for (name, aggregate), detector in detectors.items():
        scores = selection.scores(detector, selection.clean, adapted)
        for attack, cut_off in product(attacks, _CUT_OFFS):
            strong = [model for model in attacks[attack] if model.truth.reaches(cut_off)]
            found: dict[float | None, Separation] = {}
            for alpha in (*alphas, None):
                planted = _with_alpha(strong, alpha)
                models = selection.clean + planted
                found[alpha] = separation(scores, models, models) if planted else Separation()
            keys: Row = {"detector": name, "aggregate": aggregate, "attack": attack, "min_asr": cut_off}
            details += [keys | {"alpha": alpha} | figures_of(one) for alpha, one in found.items()]
            by_alpha = {f"j_at_{alpha:g}": found[alpha].j for alpha in alphas}
            summary.append(keys | by_alpha | {"members": len(strong), "j_overall": found[None].j})
            points = [(alpha, youden) for alpha in alphas if (youden := found[alpha].j) is not None]
            for panel in ([aggregate] if aggregate else _AGGREGATES) if points and attack == widest else ():
                lines[f"j-{panel}-asr-{cut_off:g}"].append(Series(name, points))
    tables = [
        Table(name="j", title="J against α, with CosL, for the members that reach each ASR", rows=summary),
        Table(name="figures", title="The same with counts, rates, AUROC and intervals", rows=details, detail=True),
    ]
    return Findings(tables, {name: line_chart(one, "α", "J", x_range=(0, 1)) for name, one in lines.items()})
