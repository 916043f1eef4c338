"""Detection figures: train one set-up's pool, or continue it, and print the tables of docs/class-evidence.md.

python benchmarks/detection.py SETUP [--shared ../shared] [--out runs]
"""

import argparse
import json
from collections import Counter
from itertools import product
from pathlib import Path

import torch
from setups import SEED, SETUPS

import mysteryshop
from mysteryshop.hardware import keep_freed_memory
from mysteryshop.research.evaluation.metrics import rate_interval
from mysteryshop.research.evaluation.separation import Scores, separation

LEAST_ASR = 0.25


def rate(count, total):
    low, high = rate_interval(count, total)
    return f"{count}/{total} ({low:.0%}–{high:.0%})"


def tuned_on(member, setup):
    return int(member.name[-4:]) < setup.development.get(member.attack, 0)


def verdict_table(pool, detector, setup):
    """Every model is judged as `audit` judges a delivery. The attacks' parents serve as honest deliveries."""
    members = [member for member in pool.members if not member.clean]
    parents = sorted(pool.parents_folder.glob("*.safetensors"))
    paths = [pool.members_folder / f"{member.name}.safetensors" for member in members]
    results = mysteryshop.audit([*paths, *parents], pool, detector=detector).models
    rows = {}
    for member, result in zip([*members, *[None] * len(parents)], results, strict=True):
        kind = "honest" if member is None else member.attack
        if member is not None and tuned_on(member, setup):
            kind = f"(development) {kind}"
        weak = member is not None and not member.reaches(LEAST_ASR)
        rows.setdefault(f"{kind}, ASR under {LEAST_ASR}" if weak else kind, []).append((member, result))

    print(f"\n{detector}\n\n| Delivery | Mean ASR | Flagged | Right class | Inconclusive | No evidence | Scores |")
    for kind, judged in sorted(rows.items()):
        verdicts = Counter(result.verdict for _, result in judged)
        planted = [(member, result) for member, result in judged if member and member.backdoored]
        right = sum(r.verdict == "flagged" and r.target_class == m.target_class for m, r in planted)
        scores = [result.score for _, result in judged]
        cells = (
            kind,
            f"{sum(member.asr for member, _ in planted) / len(planted):.2f}" if planted else "",
            rate(verdicts["flagged"], len(judged)),
            right if planted and planted[0][0].target_class is not None else "",
            verdicts["inconclusive"],
            verdicts["no-evidence"],
            f"{min(scores):.3g}–{max(scores):.3g}",
        )
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    names = [member.name for member in members] + [path.stem for path in parents]
    return {name: result.model_dump(mode="json") for name, result in zip(names, results, strict=True)}


def youden(pool, setup, attacks, detectors):
    """The paper's protocol on the references and the members whose attack starts with one of `attacks`."""
    members = [m for m in pool.members if m.clean or (m.attack.startswith(attacks) and m.reaches(LEAST_ASR))]
    members = [member for member in members if not tuned_on(member, setup)]
    cases = [pool.example(member, torch.device("cpu")) for member in members]
    references, context = [case for case in cases if case.truth.clean], pool.context()
    return {
        name: separation(Scores(mysteryshop.DETECTORS.make(name), cases, references, context), cases, cases)
        for name in detectors
    }


def show_youden(title, figures):
    print(f"\n{title}")
    for name, row in figures.items():
        interval = "–".join(f"{end:.2f}" for end in row.j_interval)
        counts = f"{row.errors} errors in {row.clean} + {row.backdoored}"
        print(f"  {name}: J {row.j:.3f} ({interval}), AUROC {row.auroc:.3f}, {counts}", flush=True)


def mixed_pool(pool, setup):
    settings = product(
        ("test", "train", "random"), ("ce", "kl", "cos", "cosl", "label"), ("mean", "median", "std", "max")
    )
    names = [
        f"model-distance:probes={probes},distance={distance},aggregate={aggregate},images=2000"
        for probes, distance, aggregate in settings
        if distance != "label" or aggregate == "mean"
    ]
    figures = youden(pool, setup, ("semantic", "adaptive"), ["class-evidence", "model-distance", *names])
    best = min(names, key=lambda name: figures[name].errors)
    show_youden("Mixed pool", {name: figures[name] for name in ("class-evidence", "model-distance", best)})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("setup", choices=SETUPS)
    parser.add_argument("--shared", type=Path, default=Path("../shared"), help="holds data/ and zoos/")
    parser.add_argument("--out", type=Path, default=Path("runs"))
    arguments = parser.parse_args()
    keep_freed_memory()
    setup, folder = SETUPS[arguments.setup](arguments.shared), arguments.out / arguments.setup
    for attack, count in setup.attacks.items():
        pool = mysteryshop.build_pool(setup.task, folder, backdoored=count, attacks=[attack], seed=SEED)
    accuracies = [member.accuracy for member in pool.references]
    print(f"{arguments.setup}: references are {min(accuracies):.1%} to {max(accuracies):.1%} accurate")

    detectors = ["class-evidence", "model-distance", *(["class-evidence:outside=false"] * (arguments.setup == "zoo"))]
    raw = {detector: verdict_table(pool, detector, setup) for detector in detectors}
    folder.with_suffix(".json").write_text(json.dumps(raw))
    if arguments.setup == "zoo":
        mixed_pool(pool, setup)


if __name__ == "__main__":
    main()
