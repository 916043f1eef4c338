"""How long a pool will take here, from a few steps of the real loop."""

import inspect
import math
from itertools import pairwise, takewhile
from statistics import median
from time import perf_counter

import torch

from mysteryshop.backdoors.base import Run
from mysteryshop.backdoors.groups import Groups
from mysteryshop.pools.build import build_pool
from mysteryshop.records import Record
from mysteryshop.runtime.processes import cores
from mysteryshop.runtime.workers import default_workers
from mysteryshop.tasks.task import Task
from mysteryshop.train_script import Batch, train_steps

_FEWEST_STEPS, _MOST_STEPS, _SECONDS = 3, 30, 2.0


class Estimate(Record):
    device: str
    workers: int
    models: int
    seconds_per_model: float
    seconds: float


def estimate_pool(task: Task, device: torch.device) -> Estimate:
    """The time to train the members of a default pool."""
    defaults = inspect.signature(build_pool).parameters
    models = defaults["clean"].default + defaults["backdoored"].default
    workers = min(default_workers(device), models)
    run, threads = Run(task, 0, device, Groups(task, 0)), torch.get_num_threads()
    if workers > 1:
        torch.set_num_threads(max(1, cores() // workers))  # as in each worker
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []), torch.enable_grad():
            per_model = _seconds_per_step(run) * run.steps()
    finally:
        torch.set_num_threads(threads)
    seconds = per_model * math.ceil(models / workers)
    return Estimate(device=str(device), workers=workers, models=models, seconds_per_model=per_model, seconds=seconds)


def _seconds_per_step(run: Run) -> float:
    times: list[float] = []

    def is_wanted(batch: Batch) -> bool:
        batch[1].cpu()  # waits for an accelerator to finish the last step
        times.append(perf_counter())
        return len(times) <= _FEWEST_STEPS or times[-1] - times[0] <= _SECONDS

    train_steps(run.untrained(), takewhile(is_wanted, run.batches()), _MOST_STEPS, run.recipe)
    return median(end - start for start, end in pairwise(times))
