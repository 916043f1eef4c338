"""All pairwise distances (CosL, standard deviation, test images), from files, against inference repeated per pair.

The baseline has our own inference, counts each pair once and starts no process, all of which favour it.
"""

import math
from itertools import combinations, permutations

import torch
from mysteryshop.verdicts.suspects import read_suspect
from safetensors.torch import load_file
from torch.nn import functional as F

from mysteryshop import load_task
from mysteryshop.detectors.base import Context
from mysteryshop.detectors.distances import Comparison
from mysteryshop.detectors.probes import task_probes
from mysteryshop.hardware import keep_freed_memory
from mysteryshop.runtime.cache import Cache
from timings.clock import timed_call
from timings.tables import cell, duration, speed_up, table

_TIMED_PAIRS = 10


def _all_pairs(paths, task, cache):
    probes = task_probes(Context(task, 0), "test", None)
    comparison = Comparison(lambda _: probes, shared=True)
    subjects = {path: read_suspect(path, task, torch.device("cpu"), cache, None).subject for path in paths}
    return {pair: comparison.between(*map(subjects.get, pair), "cosl", False)["std"] for pair in permutations(paths, 2)}


def _pair_by_pair(pairs, task):
    def logits(path):
        return task.with_weights(load_file(path)).predict(task.data.test.batches())

    return {pair: float((1 - F.cosine_similarity(*map(logits, pair))).std()) for pair in pairs}


def measure(bench):
    keep_freed_memory()
    task = load_task(bench.zoo_task)
    paths = bench.zoo_models(backdoored=False)[:14] + bench.zoo_models(backdoored=True)[:14]
    pairs = list(combinations(paths, 2))
    _pair_by_pair(pairs[:1], task)  # neither side pays for the first pass through PyTorch
    ours, found = timed_call(lambda: _all_pairs(paths, task, Cache(bench.folder)))
    baseline, expected = timed_call(lambda: _pair_by_pair(pairs[:_TIMED_PAIRS], task))
    if not all(math.isclose(found[pair], value, rel_tol=1e-3) for pair, value in expected.items()):
        raise RuntimeError("The two ways give different distances.")
    return {"models": len(paths), "pairs": len(pairs), "timed_pairs": len(expected), "ours": ours, "baseline": baseline}


def target(raw):
    ours, baseline = raw["ours"]["seconds"], raw["baseline"]["seconds"] * raw["pairs"] / raw["timed_pairs"]
    work = f"All pairwise distances, {raw['models']} models"
    return speed_up(work, duration(ours), f"{duration(baseline)}, extrapolated", baseline / ours, 20)


def report(raw):
    rows = [
        ["inference once per model, with an empty cache", raw["pairs"], cell(raw["ours"])],
        ["inference repeated per pair", raw["timed_pairs"], cell(raw["baseline"])],
    ]
    return "### Distances\n\n" + table(["Method", "Pairs", "Cost"], rows)
