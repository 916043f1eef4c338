"""Whether a threshold holds for backdoors other than those that it was fitted on."""

from mysteryshop.charts.svg import Strip, strip_chart
from mysteryshop.errors import PoolError
from mysteryshop.research.evaluation.separation import separation
from mysteryshop.research.studies.results import Findings, Row, Table, figures_of, youden_bars
from mysteryshop.research.studies.selection import Selection, by_label, grouped, kind_of


def transfer(selection: Selection) -> Findings:
    kinds = grouped(selection.backdoored, kind_of)
    if len(kinds) < 2:
        raise PoolError("This study needs two kinds of attack. Add one with `pool build --attack adaptive`.")
    matrix: list[Row] = []
    details: list[Row] = []
    plots: dict[str, str] = {}
    for name, detector in selection.detectors.items():
        strips = []
        for number, (source, fitted_on) in enumerate(kinds.items(), 1):
            if number == 1 or detector.fewest_examples:
                scores = selection.scores(detector, selection.clean, selection.backdoored, fitted_on)
            found = {
                kind: separation(scores, selection.clean + tested, selection.clean + fitted_on)
                for kind, tested in kinds.items()
            }
            keys: Row = {"detector": name, "fitted_on": source}
            details += [keys | {"tested_on": kind} | figures_of(one) for kind, one in found.items()]
            youdens = {f"j_on_{place}": one.j for place, one in enumerate(found.values(), 1)}
            matrix.append(keys | {"kind": number, "members": len(fitted_on)} | youdens)
            strips.append(Strip(source, [one.j for kind, one in found.items() if kind != source and one.j is not None]))
        plots[name] = strip_chart(strips, "J on each other kind, by the kind fitted on")
    tables = [
        Table(name="j", title="J on each kind of attack, by the kind that set the threshold", rows=matrix),
        Table(name="figures", title="The same with counts, rates, AUROC and intervals", rows=details, detail=True),
    ]
    return Findings(tables, plots, ["No model is a reference or part of the threshold when it is itself judged."])


def mixed(selection: Selection) -> Findings:
    training, test = selection.split()
    (references, planted), (honest, suspects) = by_label(training), by_label(test)
    attacks = grouped(suspects, lambda truth: truth.attack or "")
    overall: list[Row] = []
    by_attack: list[Row] = []
    youdens = {}
    for name, detector in selection.detectors.items():
        scores = selection.scores(detector, references, planted + test, planted)
        found = separation(scores, test, training)
        overall.append({"detector": name, **figures_of(found)})
        youdens[name] = found.j
        by_attack += [
            {"detector": name, "attack": attack, **figures_of(separation(scores, honest + own, training))}
            for attack, own in attacks.items()
        ]
    tables = [
        Table(name="overall", title="All attacks together, on the test pool", rows=overall),
        Table(name="attacks", title="Each attack in the test pool, at the same threshold", rows=by_attack),
    ]
    note = f"The references and the threshold come from {len(references)} clean and {len(planted)} backdoored others."
    return Findings(tables, {"j": youden_bars(youdens, "J on the test pool")}, [note])
