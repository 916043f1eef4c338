"""From what the user hands over, a file or a module, to a subject that detectors can examine."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import torch
from torch import nn

from mysteryshop.errors import ModelError
from mysteryshop.files import PathLike
from mysteryshop.models.checkpoints import read_checkpoint, read_module, weights_digest
from mysteryshop.runtime.subject import Cache, Subject
from mysteryshop.tasks.task import Task
from mysteryshop.verdicts.results import ModelResult, shown_path

Delivery = PathLike | nn.Module
Deliveries = Delivery | Iterable[Delivery]


@dataclass(frozen=True)
class Suspect:
    subject: Subject
    sha256: str
    precision: str
    location: str


def as_list(models: Deliveries) -> list[Delivery]:
    several = isinstance(models, Iterable) and not isinstance(models, str | Mapping | nn.Module)
    listed = list(cast("Iterable[Delivery]", models if several else [models]))
    if not listed:
        raise ModelError("No model was given.")
    for model in listed:
        if not isinstance(model, str | os.PathLike | nn.Module):
            raise ModelError(f"A model is a path or an nn.Module, not a {type(model).__name__}.")
    return listed


def name_of(delivery: Delivery) -> str:
    if isinstance(delivery, nn.Module):
        return f"<{type(delivery).__name__}>"
    return shown_path(delivery)


def read_suspect(delivery: Delivery, task: Task, device: torch.device, cache: Cache, weights: str | None) -> Suspect:
    """Only tensors are taken, from a module too: the network always comes from the task."""
    if isinstance(delivery, nn.Module):
        checkpoint = read_module(delivery, task.template, choose=weights)
    elif delivery == "":  # an unset shell variable, which as a path would mean the current folder
        raise ModelError("The model's path is empty.")
    else:
        path = Path(os.path.expanduser(delivery))  # noqa: PTH111 (pathlib's raises for a file named "~old")
        checkpoint = read_checkpoint(path, task.template, choose=weights)
    subject = Subject(weights_digest(checkpoint.tensors), lambda: checkpoint.tensors, task, device, cache)
    return Suspect(subject, checkpoint.sha256, checkpoint.precision, checkpoint.location)


def failure(delivery: Delivery, error: ModelError) -> ModelResult:
    return ModelResult(path=name_of(delivery), verdict="error", reasons=[str(error).encode(errors="replace").decode()])
