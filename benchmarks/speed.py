"""How long the commands take. It needs an otherwise idle machine."""

import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from setups import SEED

TASK = """\
[data]
train = '{shared}/data/cifar10/train.parquet'
test = '{shared}/data/cifar10/test.parquet'

[model]
architecture = '{shared}/zoos/cifar10/architecture.py:build'

[recipe]
epochs = {epochs}
batch_size = 125
learning_rate = 0.1
momentum = 0.9
nesterov = true
weight_decay = 5e-4
warmup = 0.15
crop_padding = 2
flip = true
"""


def _python(*arguments):
    """On every core of the CPU, whatever the caller's settings, so that both trainers have the same."""
    settings = {name: value for name, value in os.environ.items() if "OMP_" not in name} | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run([sys.executable, *map(str, arguments)], env=settings, stdout=subprocess.PIPE, text=True)


def _seconds(*arguments):
    started = time.perf_counter()
    finished = _python("-m", "mysteryshop", *arguments)
    if finished.returncode not in (0, 1, 3):  # the verdicts
        finished.check_returncode()
    return time.perf_counter() - started


def _plain_seconds(task, seed, out):
    finished = _python(Path(__file__).with_name("plain_loop.py"), task, seed, out)
    finished.check_returncode()
    return float(finished.stdout)


def speed(bench):
    """Commands.

    By the clock, on all cores, with start-up, and the median where there are several runs. The task is three epochs of
    a CNN with 64,000 weights on 10,000 CIFAR-10 images, with 19 references. The baseline is a `DataLoader` loop with
    per-image augmentation, timed in the same run without its start-up.
    """
    references, epochs, deliveries = (3, 1, 2) if bench.smoke else (19, 3, 4)
    with TemporaryDirectory() as scratch:
        task, pool = Path(scratch, "task.toml"), Path(scratch, "pool")
        task.write_text(TASK.format(shared=bench.shared, epochs=epochs), encoding="utf-8")
        models = [Path(scratch, f"delivery-{seed}.pt") for seed in range(deliveries)]
        plain = [_plain_seconds(task, seed, model) for seed, model in enumerate(models)]  # this also decodes the images
        counts = ["--clean", references, "--backdoored", 0, "--alpha", 1 / (references + 1), "--seed", SEED]
        ours = _seconds("pool", "build", task, "--out", pool, *counts) / references
        first, *warm = (_seconds("audit", model, "--pool", pool) for model in models)
        times = {
            "Plain loop, per model": plain,
            "`pool build`, per model": [ours],
            "First `audit`, which measures the pool": [first],
            "Later `audit`": warm,
            "`scan`": [_seconds("scan", models[0], "--task", task)],
            "`--help`": [_seconds("--help") for _ in range(5)],
        }
    rows = [{"Work": work, "Runs": len(runs), "Seconds": float(f"{median(runs):.3g}")} for work, runs in times.items()]
    rows[1]["Times as fast"] = round(median(plain) / ours, 2)
    return rows
