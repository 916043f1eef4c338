"""Which probes, distance and aggregate tell the models apart best, and whether that is more than luck."""

from statistics import fmean
from typing import get_args

from mysteryshop.detectors.distances import Distance, aggregates_of
from mysteryshop.detectors.inversion import Inversion
from mysteryshop.research.evaluation.results import Separation
from mysteryshop.research.studies.results import LEFT_OUT, Findings, Row, Table, figures_of, youden_bars
from mysteryshop.research.studies.selection import Selection


def design_space(selection: Selection) -> Findings:
    rows: list[Row] = []
    plots: dict[str, str] = {}
    choices = [(distance, aggregate) for distance in get_args(Distance) for aggregate in aggregates_of(distance)]
    by_choice: dict[tuple[str, str], list[Separation]] = {choice: [] for choice in choices}
    for probes in selection.probe_sets:
        bars = {}
        for (distance, aggregate), results in by_choice.items():
            found = selection.leave_one_out(selection.model_distance(probes, distance=distance, aggregate=aggregate))
            rows.append({"probes": probes, "distance": distance, "aggregate": aggregate, **figures_of(found)})
            results.append(found)
            bars[f"{distance}, {aggregate}"] = found.j
        plots[probes] = youden_bars(bars, f"J on {probes} probes")
    means = [
        (fmean(one.j or 0 for one in found), fmean(one.auroc or 0 for one in found), *choice)
        for choice, found in by_choice.items()
    ]
    ranking: list[Row] = [
        {"distance": distance, "aggregate": aggregate, "mean_j": youden, "mean_auroc": area}
        for youden, area, distance, aggregate in sorted(means, reverse=True)
    ]
    tables = [
        Table(name="settings", title="Every probe set, distance and aggregate", rows=rows),
        Table(name="ranking", title="Averaged over the probe sets, best first", rows=ranking),
    ]
    return Findings(tables, plots, [LEFT_OUT, "The best of many settings is flattered by having been chosen."])


def significance(selection: Selection) -> Findings:
    found = {name: selection.leave_one_out(detector) for name, detector in selection.detectors.items()}
    rows: list[Row] = [
        {"detector": name, **figures_of(one), **one.model_dump(include={"errors", "binomial_p", "j_lower_bound"})}
        for name, one in found.items()
    ]
    plot = youden_bars({name: one.j_lower_bound for name, one in found.items()}, "One-sided 95% lower bound on J")
    notes = [
        LEFT_OUT,
        "The test is one-sided, against guessing. Unequal counts are treated as if both were the smaller.",
    ]
    return Findings([Table(name="tests", title="Better than guessing?", rows=rows)], {"lower-bound": plot}, notes)


def inversion(selection: Selection) -> Findings:
    found = {
        method: selection.leave_one_out(selection.model_distance("inverted", inversion=method))
        for method in get_args(Inversion)
    }
    rows: list[Row] = [{"inversion": method, **figures_of(one)} for method, one in found.items()]
    plot = youden_bars({method: one.j for method, one in found.items()}, "J of each way to invert")
    return Findings([Table(name="ablations", title="Ways to make inverted probes", rows=rows)], {"j": plot}, [LEFT_OUT])
