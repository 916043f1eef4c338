"""Every detector on the same models."""

from dataclasses import replace

import setups
import torch
from cells import estimate
from setups import planted

from mysteryshop import DETECTORS, evaluate
from mysteryshop.pools.members import read_trigger, read_weights
from mysteryshop.research.evaluation.metrics import auroc, auroc_interval

STANDARD = ("patch", "blended")
# Chosen on other digit networks, to take a few seconds each. Other detectors have their defaults.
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


def _reduced(name):
    return f"{name}:{REDUCED.get(name, '')}"


def _area(clean, backdoored):
    area = auroc(clean, backdoored)
    return estimate(area, auroc_interval(area, len(clean), len(backdoored)))


def _scores(bench, pool, detector, kinds):
    """Of the clean models, and then of each kind of attack."""
    (figures,) = evaluate(pool, [detector], min_asr=bench.least_asr, workers=bench.workers).detectors
    yield [model.score for model in figures.models if not model.attack]
    for kind in kinds:
        yield [model.score for model in figures.models if model.attack and model.attack.startswith(kind)]


def detectors(bench):
    """On the same models.

    AUROC against 12 clean models. Backdoors count from an ASR of 0.25; the headings say how many. Semantic and adaptive
    ones are in the PGD set-up (44% accurate), and standard and evasive triggers in small MNIST networks (98%). Each
    model is left out in turn, and learned detectors are cross-fitted in five folds. `class-evidence` and
    `trigger-search` are ours, and `model-distance` is the mystery shopping paper's; these have their defaults. Slow
    baselines search for less time than published, which may cost them. `benchmarks/comparison.py` has the settings.
    """
    pgd = replace(setups.pgd(bench.shared), name="pgd-compared", clean=12, smoke_count=4)
    groups = [
        (bench.pool(pgd), {"Semantic": "semantic", "Adaptive": "adaptive"}),
        (bench.pool(replace(setups.digits(bench.shared), smoke_count=4)), {"Standard": STANDARD, "Evasive": "evasive"}),
    ]
    first = ["class-evidence", "model-distance", "trigger-search"]
    for name in ["model-distance", "linear-weights"] if bench.smoke else dict.fromkeys([*first, *DETECTORS.names()]):
        row = {"Detector": f"`{name}`"}
        for pool, kinds in groups:
            clean, *attacked = _scores(bench, pool, _reduced(name), kinds.values())
            row |= {f"{kind} ({len(own)})": _area(clean, own) for kind, own in zip(kinds, attacked, strict=True)}
        yield row


def _input_scores(pool, detector, count):
    """Of clean and of triggered test images from outside the target class, pooled over the backdoored models."""
    context, test, clean, triggered = pool.context(), pool.task.data.test, [], []
    for member in planted(pool, "patch"):
        model = pool.task.with_weights(read_weights(pool.members_folder, member))
        others = (test.labels != member.target_class).nonzero()[:, 0]
        order = torch.randperm(len(others), generator=context.generator("inputs"))
        plain, to_stamp = test.floats(others[order[: 2 * count]]).split(count)
        stamped = read_trigger(pool.members_folder, member).stamp(to_stamp)
        clean += detector.score_inputs(model, plain, context).tolist()
        triggered += detector.score_inputs(model, stamped, context).tolist()
    return clean, triggered


def purposes(bench):
    """Where others were designed to work.

    Learned detectors need many models, so they get MNIST perceptrons (90–93% accurate), clean or with a patch or blend
    at an ASR of 0.25 or more. `strip` and `scale-up` tell triggered inputs from clean ones. Theirs go to only eight
    CIFAR-10 networks with patches (about 50% accurate), so those intervals are too narrow.
    """

    def row(detector, clean, attacked):
        name = detector.partition(":")[0]
        return {"Detector": f"`{name}`", "Of each kind": len(attacked), "AUROC": _area(clean, attacked)}

    pool = bench.pool(setups.perceptrons(bench.shared))
    for detector in ("mntd:epochs=10", "ulp:epochs=30", "topological:places=7"):
        yield row(detector, *_scores(bench, pool, detector, [STANDARD]))
    pool = bench.pool(setups.colour(bench.shared))
    for name in ("strip", "scale-up"):
        yield row(name, *_input_scores(pool, DETECTORS.make(_reduced(name)), 10 if bench.smoke else 100))
