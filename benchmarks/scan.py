"""Measures `scan` on labelled models: a pool, with the clean parents of its trojans, or a `labels.csv`.

python benchmarks/scan.py TASK POOL_OR_LABELS [--detector NAME]
"""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import numpy as np
from scipy import stats

import mysteryshop
from mysteryshop.hardware import keep_freed_memory
from mysteryshop.pools.labels import LabelledModel, read_labels
from mysteryshop.pools.members import read_members, weights_path
from mysteryshop.research.evaluation.metrics import auroc, auroc_interval, box_iou, rate_interval
from mysteryshop.verdicts.scan import ScanResult

Case = tuple[LabelledModel, ScanResult]


def labelled_models(source: Path) -> list[LabelledModel]:
    if not source.is_dir():
        return read_labels(source)
    pool = mysteryshop.open_pool(source)
    return [
        LabelledModel(weights_path(folder, one), one.backdoored, one.attack, one.target_class, one.trigger_box)
        for folder in (pool.members_folder, pool.parents_folder)
        for one in read_members(folder)
    ]


def rate(events: Sequence[bool]) -> str:
    low, high = rate_interval(sum(events), len(events))
    return f"{sum(events)} of {len(events)} ({low:.0%} to {high:.0%})"


def mean(values: Sequence[float]) -> str:
    if len(set(values)) == 1:
        return f"{values[0]:.2f} (n = {len(values)})"
    low, high = stats.bootstrap([values], np.mean, method="percentile", rng=0).confidence_interval
    return f"{fmean(values):.2f} ({low:.2f} to {high:.2f}, n = {len(values)})"


def summarise(name: str, trojans: Sequence[Case], clean: Sequence[Case]) -> None:
    print(f"{name}: flagged {rate([result.verdict == 'flagged' for _, result in trojans])}")
    print(f"  target: {rate([result.target_class == truth.target_class for truth, result in trojans])}")
    if ious := [box_iou(result.trigger_box, truth.trigger_box) for truth, result in trojans if truth.trigger_box]:
        print(f"  IoU: {mean(ious)}")
    if clean:
        area = auroc(*([result.score for _, result in cases] for cases in (clean, trojans)))
        print("  AUROC: {:.3f} ({:.3f} to {:.3f})".format(area, *auroc_interval(area, len(clean), len(trojans))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", type=Path)
    parser.add_argument("models", type=Path)
    parser.add_argument("--detector", default="trigger-search")
    arguments = parser.parse_args()

    keep_freed_memory()
    task, cases, seconds = mysteryshop.load_task(arguments.task), [], []
    for truth in labelled_models(arguments.models):
        start = time.process_time()
        (result,) = mysteryshop.scan(truth.path, task, arguments.detector).models
        seconds.append(time.process_time() - start)
        if result.verdict == "error":
            raise SystemExit(f"{truth.path}: {result.reasons[0]}")
        cases.append((truth, result))
        print(
            f"{truth.path.name}: {result.verdict} {result.score:.2f}, class {result.target_class} "
            f"(truth {truth.target_class}), box {result.trigger_box} (truth {truth.trigger_box})",
            flush=True,
        )

    clean, trojans = ([case for case in cases if case[0].backdoored == kind] for kind in (False, True))
    print(f"\nCPU seconds per model: {mean(seconds)}")
    print(f"Inconclusive: {rate([result.verdict == 'inconclusive' for _, result in cases])}")
    if clean:
        print(f"False alarms: {rate([result.verdict == 'flagged' for _, result in clean])}")
    if trojans:
        summarise("All trojans", trojans, clean)
    for attack in sorted({truth.attack for truth, _ in trojans if truth.attack}):
        summarise(attack, [case for case in trojans if case[0].attack == attack], clean)


if __name__ == "__main__":
    main()
