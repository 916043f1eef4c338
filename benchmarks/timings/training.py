"""A pool of the zoo's task against a plain DataLoader loop on the same cores. The pool is kept for other sections."""

import json
import sys
import timeit
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
from torch.utils.flop_counter import FlopCounterMode

from mysteryshop import load_task
from mysteryshop.train_script import NormalisedNetwork, train_steps
from timings.bench import FEW_PROBES
from timings.clock import timed_command
from timings.tables import cell, speed_up, table

_PLAIN_LOOP = Path(__file__).parents[1] / "plain_loop.py"
_SEED = 9001  # fixed, so that running it again cannot shop for better verdicts


def operations_per_model(task):
    """Those of the convolutions and matrix products."""
    train, recipe = task.training()
    model, two = NormalisedNetwork(task.untrained(0).network, task.wiring), torch.arange(2)
    with FlopCounterMode(display=False) as counter:
        train_steps(model, iter([(train.floats(two), train.labels[two])]), 1, recipe)
    return counter.get_total_flops() / 2 * recipe.epochs * len(train) * (1 - recipe.validation)


def peak_operations_per_second(side):
    """The best rate of a large float32 matrix product on all the cores, by PyTorch's library or NumPy's."""
    matrix = torch.randn(side, side)
    products = (partial(operand.__matmul__, operand) for operand in (matrix, matrix.numpy()))
    return 2 * side**3 / min(min(timeit.repeat(product, number=1, repeat=3)) for product in products)


def measure(bench):
    members, side, options = (3, 256, ["--alpha", 0.25, "--detector", FEW_PROBES]) if bench.smoke else (19, 3072, [])
    task, threads = bench.zoo_task, torch.get_num_threads()
    # This also decodes the images, for both trainers. The long build is last, so that no other failure can waste it.
    raw = {"operations": operations_per_model(load_task(task)), "peak": peak_operations_per_second(side)}
    cost, output = timed_command(sys.executable, _PLAIN_LOOP, task, 0, threads)
    raw["plain"] = cost | json.loads(output) | {"threads": threads}
    cost, pool = bench.command(
        "pool", "build", task, "--out", bench.zoo_pool, "--clean", members, "--backdoored", 0, "--seed", _SEED, *options
    )
    return raw | {"ours": cost | {"members": members, "accuracy": fmean(one["accuracy"] for one in pool["members"])}}


def _per_minute(run):
    return 60 * run.get("members", 1) / run["seconds"]


def target(raw):
    ours, plain = _per_minute(raw["ours"]), _per_minute(raw["plain"])
    return speed_up("Clean members per minute", f"{ours:.2f}", f"{plain:.2f}, a DataLoader loop", ours / plain, 3)


def report(raw):
    def row(name, run):
        rate = raw["operations"] * _per_minute(run) / 60
        arithmetic = f"{rate / 1e9:.0f} ({rate / raw['peak']:.0%})"
        return [name, cell(run), f"{_per_minute(run):.2f}", f"{run['accuracy']:.1%}", arithmetic]

    ours, plain = raw["ours"], raw["plain"]
    return "### Pools\n\n" + table(
        ["Trainer", "Cost", "Models per minute", "Accuracy", f"GFLOPS (share of the peak, {raw['peak'] / 1e9:.0f})"],
        [
            row(f"`pool build`: {ours['members']} members, start-up included", ours),
            row(f"a DataLoader loop with {plain['threads']} threads: 1 model, start-up left out", plain),
        ],
    )
