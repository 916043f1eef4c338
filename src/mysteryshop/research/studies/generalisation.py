"""Whether a threshold holds for backdoors other than those that it was fitted on."""

from mysteryshop.charts.svg import Strip, strip_chart
from mysteryshop.detectors.learner import Learner
from mysteryshop.errors import PoolError
from mysteryshop.research.evaluation.separation import separation
from mysteryshop.research.studies.bench import Bench, by_label, grouped, kind_of
from mysteryshop.research.studies.design import youden_bars
from mysteryshop.research.studies.results import Findings, Row, Table, figures_of


def transfer(bench: Bench) -> Findings:
    kinds = grouped(bench.backdoored, kind_of)
    if len(kinds) < 2:
        raise PoolError("This study needs two kinds of attack. Add one with `pool build --attack adaptive`.")
    matrix: list[Row] = []
    details: list[Row] = []
    plots: dict[str, str] = {}
    for name, detector in bench.detectors.items():
        strips = []
        for number, (source, fitted_on) in enumerate(kinds.items(), 1):
            if number == 1 or isinstance(detector, Learner):
                scores = bench.scores(detector, bench.clean, bench.backdoored, fitted_on)
            found = {
                kind: separation(scores, bench.clean + tested, bench.clean + fitted_on)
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


def mixed(bench: Bench) -> Findings:
    training, test = bench.split()
    (references, planted), (honest, suspects) = by_label(training), by_label(test)
    attacks = grouped(suspects, lambda truth: truth.attack or "")
    overall: list[Row] = []
    by_attack: list[Row] = []
    youdens = {}
    for name, detector in bench.detectors.items():
        scores = bench.scores(detector, references, planted + test, planted)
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
