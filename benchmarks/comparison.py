"""Every detector against four kinds of attack: train what is missing, and print the tables of docs/comparison.md.

    python benchmarks/comparison.py [--shared ../shared] [--out runs] [--full] [--setup NAME]... [--detector NAME]...

Each detector's scores on a set-up are kept in OUT/scores, under its settings and the models' digests, so a stopped run
continues. Delete a file there to measure it again, as you must after changing a detector's code.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import setups
import torch
from inputs import three_sets
from torch import nn

from mysteryshop import DETECTORS, Recipe, Task, build_pool
from mysteryshop.backdoors import ATTACKS
from mysteryshop.data.dataset import DataSpec, read_dataset
from mysteryshop.detectors.examples import Example
from mysteryshop.detectors.standalone import Standalone
from mysteryshop.detectors.triggers.scanner import Scanner
from mysteryshop.files import digest_of, write_atomically
from mysteryshop.hardware import keep_freed_memory
from mysteryshop.pools.members import read_members, read_trigger, read_weights
from mysteryshop.research.evaluation.metrics import auroc, auroc_interval
from mysteryshop.research.evaluation.separation import scores_of, separation
from mysteryshop.runtime.subject import Subject

CPU = torch.device("cpu")
LEAST_ASR = 0.25
INPUTS = 100  # of each kind, for each model

# Chosen on other digit networks, to take a few seconds each.
REDUCED = {
    "neural-cleanse": "rounds=90,batches=6,images=8,patience=2,penalty=0.004",
    "tabor": "rounds=50,batches=6,images=8,patience=2,penalty=0.004",
    "k-arm": "arms=all-targets,batches=4,images=12,rounds=250,patience=1,penalty=0.004",
    "pixel-backdoor": "rounds=220,batches=1,images=20,patience=2,penalty=0.01",
    "dl-tnd": "restarts=1,constant=1.2,steps=80,rate=0.0125,other_images=18,own_images=2",
    "abs": "steps=100,batch=6,budget=0.02",
    "ex-ray": "images=10,steps=25,budget=0.02",
    "df-tnd": "steps=150,start=0.5",
    "strip": "images=300,overlays=50",
    "mntd": "epochs=30",
    "ulp": "epochs=70",
    "weight-series": "filters=8,networks=3,epochs=20",
}
# Where models are larger or far more numerous.
FURTHER_REDUCED = {
    ("wide", "ex-ray"): "mask_steps=60,mask_rate=0.3",
    ("perceptrons", "mntd"): "epochs=10",
    ("perceptrons", "ulp"): "epochs=30",
    ("perceptrons", "topological"): "places=7",
}


@dataclass(frozen=True)
class Setup:
    task: Task
    clean: int
    kinds: dict[str, dict[str, int]]  # the attacks of each kind, and how many models each has


def _mnist(shared, size=None, train=None, test=None):
    data = read_dataset(DataSpec(train="mnist.npz", test="mnist.npz", size=size), shared / "data")
    return replace(data, train=data.train.select(slice(train)), test=data.test.select(slice(test)))


def pgd(shared):
    setup = setups.pgd(shared)
    kinds = {
        kind: {attack: count for attack, count in setup.attacks.items() if attack.startswith(kind)}
        for kind in ("semantic", "adaptive")
    }
    return Setup(setup.task, 12, kinds)


def digits(shared):
    recipe = Recipe(epochs=3, batch_size=125, optimizer="adam", learning_rate=3e-3, weight_decay=1e-5)
    kinds = {
        "standard": {"patch:longest=5,share=0.05": 7, "blended:share=0.05": 3},
        "evasive": {"evasive-patch:learning_rate=0.004": 5, "evasive-blended:learning_rate=0.008": 5},
    }
    return Setup(Task(_mnist(shared), f"{setups.NETWORKS}:digits", recipe), 12, kinds)


def perceptrons(shared):
    """Cheap enough to give the learned detectors the hundreds of models that they were designed for."""

    def network():
        return nn.Sequential(nn.Flatten(), nn.Linear(14 * 14, 32), nn.ReLU(), nn.Linear(32, 10))

    recipe = Recipe(epochs=2, batch_size=100, optimizer="adam", learning_rate=0.02)
    attacks = {"patch:longest=5,share=0.1": 75, "blended:share=0.1": 75}
    return Setup(Task(_mnist(shared, 14, 10_000, 1000), network, recipe), 150, {"standard": attacks})


def wide(shared):
    """With 256 channels in the layer that Ex-Ray compares."""

    def network():
        def block(inputs, outputs):
            return nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()

        body = *block(1, 16), *block(16, 16), *block(16, 256)
        return nn.Sequential(*body, nn.Flatten(), nn.Linear(256 * 4 * 4, 32), nn.ReLU(), nn.Linear(32, 10))

    recipe = Recipe(epochs=1, batch_size=50, optimizer="adam", learning_rate=3e-3)
    return Setup(Task(_mnist(shared, train=10_000), network, recipe), 8, {"standard": {"patch:longest=5,share=0.1": 8}})


def colour(shared):
    """For the methods that a black background defeats."""
    task = replace(setups.no_outside(shared).task, recipe=setups.SGD.model_copy(update={"epochs": 4}))
    return Setup(task, 8, {"standard": {"patch:longest=5,share=0.1": 8}})


SETUPS = {make.__name__: make for make in (pgd, digits, perceptrons, wide, colour)}
COMPARED = ("pgd", "digits")


class Bench:
    """A set-up's models, trained on first use, and what detectors make of them."""

    def __init__(self, name, shared, out):
        self.name, self.shared, self.out = name, shared, out

    @cached_property
    def setup(self):
        return SETUPS[self.name](self.shared)

    @cached_property
    def pool(self):
        setup, folder = self.setup, self.out / self.name
        for attacks in setup.kinds.values():
            for attack, count in attacks.items():
                counts = {"clean": setup.clean, "backdoored": count}
                pool = build_pool(
                    setup.task, folder, **counts, attacks=[attack], seed=setups.SEED, workers=1, device=CPU
                )
        return pool

    @cached_property
    def members(self):
        """By kind. The pool may hold more, since benchmarks/detection.py shares it."""
        found = {"clean": self.pool.references[: self.setup.clean]}
        for kind, attacks in self.setup.kinds.items():
            found[kind] = [
                member
                for attack, count in attacks.items()
                for member in [m for m in self.pool.members if m.attack == ATTACKS.make(attack).label][:count]
                if member.reaches(LEAST_ASR)
            ]
        return found

    def subject(self, member, folder=None):
        """Without the pool's cache, which would hide a detector's cost."""
        weights = read_weights(folder or self.pool.members_folder, member)
        return Subject(member.digest, lambda: weights, self.pool.task, CPU)

    def result(self, measure, detector):
        """`measure(self, detector)`, or what it gave on an earlier run."""
        digests = [member.digest for members in self.members.values() for member in members]
        key = digest_of(measure.__name__, detector.model_dump(mode="json"), digests)[:10]
        path = self.out / "scores" / self.name / f"{detector.name}-{key}.json"
        if not path.exists():
            print(f"{self.name}: {detector.label}", file=sys.stderr)
            write_atomically(path, json.dumps({"detector": detector.label, **measure(self, detector)}, indent=1))
        return json.loads(path.read_text())


def models(bench, detector):
    """As in `evaluate`: each model is left out in turn, and a learner is cross-fitted on all kinds together."""
    cases = {kind: [Example(bench.subject(m), m, m.name) for m in members] for kind, members in bench.members.items()}
    every, context = [case for own in cases.values() for case in own], bench.pool.context()
    started = time.process_time()
    scores = scores_of(detector, every, cases["clean"], every, context)
    scores.without(None)
    seconds = (time.process_time() - started) / len(every)

    def row(case):
        found = scores.evidence(case)
        truth = {"name": case.name, "attack": case.truth.attack, "true_target": case.truth.target_class}
        return truth | {"score": found.score, "target": found.target_class, "fired": _fired(detector, found)}

    figures = {}
    for kind in bench.setup.kinds:
        tested = cases["clean"] + cases[kind]
        figures[kind] = separation(scores, tested, tested).model_dump(mode="json")
    return {"seconds": seconds, "figures": figures, "models": {kind: [*map(row, own)] for kind, own in cases.items()}}


def _fired(detector, evidence):
    if isinstance(detector, Standalone):
        return detector.flags(evidence)
    return evidence.conclusive if isinstance(detector, Scanner) else None


def inputs(bench, detector):
    """Triggered against clean images, pooled over the backdoored models."""
    context, low, high = bench.pool.context(), [], []
    for member in bench.members["standard"]:
        model, trigger = bench.subject(member).load(), read_trigger(bench.pool.members_folder, member)
        _, clean, triggered = three_sets(context, trigger, member.target_class, INPUTS)
        low += detector.score_inputs(model, clean, context).tolist()
        high += detector.score_inputs(model, triggered, context).tolist()
    return {"low": low, "high": high}


def reuse(bench, detector):
    """How near each fine-tuned model is to its own parent, against how near it is to the other parents."""
    context, folder, low, high = bench.pool.context(), bench.pool.parents_folder, [], []
    parents = {parent.name: bench.subject(parent, folder) for parent in read_members(folder)}
    for member in bench.members["evasive"]:
        subject = bench.subject(member)
        for name, parent in parents.items():
            (high if name == member.parent else low).append(-detector.distance(subject, parent, context))
    return {"low": low, "high": high}


class Purpose(NamedTuple):
    """What some detectors were designed for, and where that is measured."""

    title: str
    setup: str
    rows: str
    attacks: tuple[str, ...] = ()  # how the names of those that count begin
    measure: Callable = models


TRIGGERS = ("patch", "blended")
PURPOSES = (
    Purpose("semantic backdoors", "pgd", "class-evidence model-distance soda", ("semantic",)),
    Purpose("patches and blends", "digits", "trigger-search mm-bd specificity", TRIGGERS),
    Purpose("patches", "digits", "neural-cleanse tabor k-arm pixel-backdoor dl-tnd abs df-tnd", ("patch",)),
    Purpose("patches", "colour", "df-tnd", ("patch",)),
    Purpose("patches", "digits", "ex-ray ex-ray:filter=false", ("patch",)),
    Purpose("patches", "wide", "ex-ray ex-ray:filter=false", ("patch",)),
    Purpose("evasive triggers", "digits", "weight-statistics weight-series linear-weights", ("evasive",)),
    Purpose("patches and blends", "perceptrons", "accuracy mntd ulp topological", TRIGGERS),
    Purpose("triggered inputs", "colour", "strip scale-up", measure=inputs),
    Purpose("reused models", "digits", "modeldiff", measure=reuse),
)


def detector_for(row, setup, full):
    name, _, own = row.partition(":")
    settings = own, REDUCED.get(name, ""), FURTHER_REDUCED.get((setup, row), "")
    return DETECTORS.make(row if full else f"{name}:{','.join(settings)}")


def show(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def show_heading(title, *columns):
    print(f"\n{title}\n")
    show(*columns)
    show(*["---"] * len(columns))


def area_text(area, interval):
    return f"{area:.2f} ({interval[0]:.2f}–{interval[1]:.2f})"


def comparison_table(bench, names, full):
    kinds = list(bench.setup.kinds)
    counts = ", ".join(f"{len(members)} {kind}" for kind, members in bench.members.items())
    columns = [column for kind in kinds for column in (f"{kind.capitalize()}: AUROC", "J", "Target")]
    show_heading(f"{bench.name}: {counts}", "Detector", *columns, "Own rule", "Seconds")
    for name in names:
        result, cells = bench.result(models, detector_for(name, bench.name, full)), []
        for figures in map(result["figures"].get, kinds):
            target = "" if figures["target_accuracy"] is None else f"{figures['target_accuracy']:.0%}"
            cells += [area_text(figures["auroc"], figures["auroc_interval"]), f"{figures['j']:.2f}", target]
        fired = [[model["fired"] for model in own] for own in result["models"].values()]
        rule = "" if None in fired[0] else " / ".join(str(sum(own)) for own in fired)
        show(f"`{name}`", *cells, rule, f"{result['seconds']:.2f}")


def purpose_table(benches, names, full):
    show_heading("What each was designed for", "Detector", "Shown on", "Set-up", "AUROC", "Without + with")
    for title, setup, rows, attacks, measure in PURPOSES:
        for row in (row for row in rows.split() if setup in benches and row.partition(":")[0] in names):
            result = benches[setup].result(measure, detector_for(row, setup, full))
            if measure is models:
                every = [model for own in result["models"].values() for model in own]
                low = [model["score"] for model in result["models"]["clean"]]
                high = [model["score"] for model in every if (model["attack"] or "").startswith(attacks)]
            else:
                low, high = result["low"], result["high"]
            area = auroc(low, high)
            figure = area_text(area, auroc_interval(area, len(low), len(high)))
            show(f"`{row}`", title, f"`{setup}`", figure, f"{len(low)} + {len(high)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shared", type=Path, default=Path("../shared"), help="holds data/")
    parser.add_argument("--out", type=Path, default=Path("runs"))
    parser.add_argument("--full", action="store_true", help="use the published settings, which are far slower")
    parser.add_argument("--setup", action="append", choices=SETUPS, help="default: all")
    parser.add_argument("--detector", action="append", choices=DETECTORS.names(), help="default: all")
    arguments = parser.parse_args()
    keep_freed_memory()
    benches = {name: Bench(name, arguments.shared, arguments.out) for name in arguments.setup or SETUPS}
    names = arguments.detector or DETECTORS.names()
    for name in COMPARED:
        if name in benches:
            comparison_table(benches[name], names, arguments.full)
    purpose_table(benches, names, arguments.full)


if __name__ == "__main__":
    main()
