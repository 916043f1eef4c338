"""How long a pool and its first audit will take here, from a few real steps of each."""

import inspect
import math
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise, takewhile
from statistics import median
from time import perf_counter

import torch

from mysteryshop.backdoors.base import Run
from mysteryshop.backdoors.groups import Groups
from mysteryshop.data.images import batch_size_for
from mysteryshop.detectors.methods.class_evidence import ClassEvidence
from mysteryshop.hardware import full_precision, kept_random_state
from mysteryshop.models.classifier import Classifier
from mysteryshop.models.folding import streamlined
from mysteryshop.pools.build import build_pool
from mysteryshop.records import Record
from mysteryshop.runtime.processes import cores
from mysteryshop.runtime.workers import default_workers
from mysteryshop.tasks.task import Task
from mysteryshop.train_script import Batch, loss_gradient_sign, train_steps
from mysteryshop.verdicts.recipe_check import RECIPE_IMAGES

_FEWEST_STEPS, _MOST_STEPS, _SECONDS = 3, 30, 2.0
_TIMED_IMAGES = 64


class Estimate(Record):
    device: str
    workers: int
    models: int
    seconds_per_model: float
    seconds: float
    audit_seconds: float  # the first audit measures every member too


def estimate_pool(task: Task, device: torch.device) -> Estimate:
    """The time to train the members of a default pool, and to audit one model against them."""
    defaults = inspect.signature(build_pool).parameters
    models = defaults["clean"].default + defaults["backdoored"].default
    workers = min(default_workers(device), models)
    run, threads = Run(task, 0, device, Groups(task, 0)), torch.get_num_threads()
    if workers > 1:
        torch.set_num_threads(max(1, cores() // workers))  # as in each worker
    try:
        with kept_random_state(device), torch.enable_grad():
            per_model = _seconds_per_step(run) * run.steps()
            per_audited = _seconds_to_measure(task, run.untrained().freeze())
    finally:
        torch.set_num_threads(threads)
    rounds = math.ceil(models / workers)
    return Estimate(
        device=str(device),
        workers=workers,
        models=models,
        seconds_per_model=per_model,
        seconds=per_model * rounds,
        audit_seconds=per_audited * (rounds + 1),
    )


def audit_passes(task: Task) -> tuple[int, int]:
    """How many images a default audit sends through each model: forward only, and forward and back."""
    forward, backward = ClassEvidence().passes(task)
    return forward + min(RECIPE_IMAGES, len(task.training()[0])), backward


def _seconds_to_measure(task: Task, model: Classifier) -> float:
    shape, (forward, backward) = task.data.shape, audit_passes(task)
    images = torch.rand(min(_TIMED_IMAGES, batch_size_for(shape)), *shape, device=model.device)
    labels, searched = images.new_zeros(len(images), dtype=torch.int64), streamlined(model, shape)

    def per_image(compute: Callable[[], object]) -> float:
        times = [perf_counter()]
        while len(times) <= _FEWEST_STEPS and times[-1] - times[0] <= _SECONDS:
            compute()
            times.append(perf_counter())
        return min(end - start for start, end in pairwise(times)) / len(images)

    with full_precision(model.device):
        seconds = forward * per_image(lambda: model(images).cpu())
        with suppress(RuntimeError):  # no gradient reaches the images of some networks
            seconds += backward * per_image(lambda: loss_gradient_sign(searched, images, labels).cpu())
    return seconds


def _seconds_per_step(run: Run) -> float:
    times: list[float] = []

    def is_wanted(batch: Batch) -> bool:
        batch[1].cpu()  # waits for an accelerator to finish the last step
        times.append(perf_counter())
        return len(times) <= _FEWEST_STEPS or times[-1] - times[0] <= _SECONDS

    train_steps(run.untrained(), takewhile(is_wanted, run.batches()), _MOST_STEPS, run.recipe)
    return median(end - start for start, end in pairwise(times))
