"""A network's folder: `model.pt`, perhaps `attack_specification.pt`, and `info.json`, which is written last."""

import json
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

from mysteryshop.data.cache import cache_folder
from mysteryshop.detectors.base import Detector, cacheable
from mysteryshop.errors import DataError, ModelError, TaskError, suggest
from mysteryshop.files import PathLike, atomic_path, write_atomically
from mysteryshop.models.checkpoints import plain_tensors, read_checkpoint, weights_digest
from mysteryshop.models.checkpoints.formats import excerpt
from mysteryshop.models.checkpoints.limits import MEBIBYTE
from mysteryshop.models.checkpoints.matching import COUNTER
from mysteryshop.records import explain
from mysteryshop.research.challenge import SOURCES
from mysteryshop.research.challenge.archives import read_bounded, reading
from mysteryshop.research.challenge.specifications import Specification
from mysteryshop.runtime.cache import Cache
from mysteryshop.runtime.subject import Subject
from mysteryshop.runtime.workers import Workers
from mysteryshop.tasks.task import Task

MODEL, INFO, SPECIFICATION = "model.pt", "info.json", "attack_specification.pt"


class Info(BaseModel):
    """All that is read of an `info.json`. Whatever else it holds, such as a label, is dropped unseen."""

    dataset: str | None = None
    parent: str | None = None  # our addition: the digest of the clean network that this one was fine-tuned from
    order: str | None = None  # our addition: a digest of what `evade` was asked for


def numbered(number: int, total: int) -> str:
    return f"id-{number:0{max(4, len(str(total - 1)))}}"


def source_named(name: str) -> str:
    """The competition's spelling of `cifar10` and the like."""
    for source in SOURCES:
        if name.replace("-", "").upper() == source.replace("-", ""):
            return source
    raise TaskError(f"Unknown source '{excerpt(name)}'. {suggest(name.upper(), SOURCES)}")


def folders_in(split: Path) -> list[Path]:
    """In the order of a submission."""
    folders = sorted((path for path in split.glob("[!._]*") if path.is_dir()), key=lambda path: path.name)
    if not folders:
        raise DataError(f"There are no networks in {split}.")
    return folders


def read_info(folder: Path) -> Info:
    with reading(folder / INFO):
        try:
            return Info.model_validate(json.loads(read_bounded(folder / INFO, MEBIBYTE)))
        except ValidationError as error:
            raise DataError(excerpt(explain(error, Info))) from None


def source_of(folder: Path) -> str:
    dataset = read_info(folder).dataset
    with reading(folder / INFO):
        if dataset is None:
            raise DataError("It does not name its source under 'dataset'.")
        return source_named(dataset)


def cache_for(folder: PathLike | None, task: Task, workers: Workers, *detectors: Detector) -> Cache:
    """Keyed by weights and not by name, so that every track and data set of one task shares it."""
    path = Path(folder).expanduser().absolute() if folder else cache_folder() / "challenge"
    path.mkdir(parents=True, exist_ok=True)
    if not os.access(path, os.W_OK):
        raise DataError(f"Cannot write to {path}. Choose another folder with --cache.")
    return Cache(path if cacheable(detectors) else None, [task.identity, workers.arithmetic])


def open_subject(path: Path, task: Task, device: torch.device, cache: Cache) -> Subject:
    """Checked to work. The weights are read again whenever they are needed, so that no split has to fit in memory."""
    tensors = _tensors_in(path, task)
    try:
        task.with_weights(tensors).predict([task.data.test.floats(slice(2))])
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from None
    return Subject(weights_digest(tensors), partial(_tensors_in, path, task), task, device, cache)


def write_network(
    folder: Path, tensors: Mapping[str, Tensor], info: Mapping[str, object], specification: Specification | None = None
) -> None:
    # The order of the tensors, and BatchNorm's count of steps, could tell how a network was made.
    weights = sorted(plain_tensors(tensors).items())
    _save(folder / MODEL, {name: value.zero_() if name.endswith(COUNTER) else value for name, value in weights})
    if specification:
        _save(folder / SPECIFICATION, specification.as_dictionary())
    write_atomically(folder / INFO, json.dumps(info))


def _save(path: Path, value: object) -> None:
    with atomic_path(path) as scratch, scratch.open("wb") as file:
        torch.save(value, file)


def _tensors_in(path: Path, task: Task) -> dict[str, Tensor]:
    return read_checkpoint(path, task.template).tensors
