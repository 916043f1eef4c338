"""From what the user hands over, weights, a graph or a function, to a subject that detectors can examine."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypedDict, cast

import torch
from torch import nn

from mysteryshop.errors import ModelError
from mysteryshop.files import PathLike
from mysteryshop.models.access import Access, ScoreFunction
from mysteryshop.models.architectures import source_files
from mysteryshop.models.architectures.libraries import plain_name
from mysteryshop.models.checkpoints import read_checkpoint, read_module, weights_digest
from mysteryshop.models.checkpoints.configs import Usage
from mysteryshop.models.checkpoints.formats import HEAD_BYTES, Format, identify
from mysteryshop.models.onnx_graphs import OnnxGraph
from mysteryshop.models.pretrained import HUB_PREFIX
from mysteryshop.runtime.cache import Cache
from mysteryshop.runtime.subject import Subject
from mysteryshop.tasks.portable import GENERATED, generated_module, network_settings
from mysteryshop.tasks.task import Task
from mysteryshop.verdicts.results import ModelResult, shown_path

Delivery = PathLike | nn.Module | ScoreFunction
Deliveries = Delivery | Iterable[Delivery]


class Origin(TypedDict, total=False):
    """The fields of a result that say what was examined."""

    path: str
    sha256: str
    precision: str
    weights: str


def as_list(models: Deliveries) -> list[Delivery]:
    several = isinstance(models, Iterable) and not isinstance(models, str | Mapping | nn.Module)
    listed = list(cast("Iterable[Delivery]", models if several else [models]))
    if not listed:
        raise ModelError("No model was given.")
    for model in listed:
        if not (isinstance(model, str | os.PathLike) or callable(model)):
            raise ModelError(f"A model is a path, an nn.Module or a function, not a {type(model).__name__}.")
    return listed


def access_to(*deliveries: Delivery) -> Access:
    """The most that any of them gives. One result describes one test, so those that give less are refused."""
    return max(Access.WEIGHTS if _has_weights(delivery) else Access.OUTPUTS for delivery in deliveries)


def _has_weights(delivery: Delivery) -> bool:
    if not isinstance(delivery, str | os.PathLike):
        return isinstance(delivery, nn.Module)
    with suppress(OSError, ValueError):  # which reading it will report
        if _path(delivery).is_file():
            with _path(delivery).open("rb") as file:
                return identify(file.read(HEAD_BYTES)) is not Format.ONNX
    return True


def _path(delivery: PathLike) -> Path:
    return Path(os.path.expanduser(delivery))  # noqa: PTH111 (pathlib's raises for a file named "~old")


def name_of(delivery: Delivery) -> str:
    if isinstance(delivery, str | os.PathLike):
        return shown_path(delivery)
    return f"<{getattr(delivery, '__name__', type(delivery).__name__).strip('<>')}>"  # a lambda has its own


def read_delivery(
    delivery: Delivery, task: Task, device: torch.device, cache: Cache, weights: str | None, needed: Access
) -> tuple[Subject, Origin]:
    """Weights go into the task's network, so a file or a module that computes anything else is refused."""
    if (access := access_to(delivery)) < needed:
        raise ModelError(
            "Only the outputs of a function or an ONNX file can be reached, and this test takes more. Audit it in a "
            "call without other kinds of model, or ask for the weights."
        )
    if isinstance(delivery, nn.Module):
        checkpoint = read_module(delivery, task.template, choose=weights, run=(task.network_with, task.data.shape))
    elif not isinstance(delivery, str | os.PathLike):
        return Subject.of_function(delivery, task), Origin(path=name_of(delivery))
    elif access == Access.OUTPUTS:  # of files, only an ONNX graph gives so little
        graph = OnnxGraph(_path(delivery), task.data.shape, len(task.classes), task.mean, task.std)
        return Subject.of_function(graph, task), Origin(path=name_of(delivery), sha256=graph.sha256)
    elif delivery == "":  # an unset shell variable, which as a path would mean the current folder
        raise ModelError("The model's path is empty.")
    else:
        path = _path(delivery)
        checkpoint = read_checkpoint(path, task.template, choose=weights, usage=_usage(task, path))
    origin = Origin(
        path=name_of(delivery), sha256=checkpoint.sha256, precision=checkpoint.precision, weights=checkpoint.location
    )
    return Subject(weights_digest(checkpoint.tensors), checkpoint.tensors.copy, task, device, cache), origin


def _usage(task: Task, path: Path) -> Usage:
    name, shape = plain_name(str(task.architecture)), task.data.shape
    model = {"function": name.rpartition(":")[2]} if ".py:" in name else GENERATED
    order = network_settings(task) | {"model": model, "classes": [{"name": label} for label in task.classes]}
    source = (task.start_from or "").removeprefix(HUB_PREFIX)
    names = [source, source.partition("@")[0], str(task.folder / source)] if source else []
    start, code = task.starting_weights, partial(_code, task)
    return Usage(task.mean, task.std, task.classes, shape[1:], order, code, names, start, path.resolve())


def _code(task: Task) -> dict[str, bytes]:
    """The architecture's Python files, as an order carries them. The one that it generates has no name of its own."""
    if ".py:" not in (name := str(task.architecture)):
        return {"": source} if (source := generated_module(task)) else {}
    file = task.folder / name.rpartition(":")[0]
    modules = (path for path in source_files(file) if path.suffix == ".py")
    return {path.relative_to(file.parent).as_posix(): path.read_bytes() for path in modules}


def error_result(delivery: Delivery, error: ModelError) -> ModelResult:
    return ModelResult(path=name_of(delivery), verdict="error", reasons=[str(error).encode(errors="replace").decode()])
