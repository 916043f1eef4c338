"""A pool's models on disk. The weights are written first and the record last, so a record marks a finished member."""

from collections.abc import Mapping
from pathlib import Path

import torch
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from mysteryshop.backdoors.triggers import Trigger
from mysteryshop.detectors.examples import Truth
from mysteryshop.errors import PoolError
from mysteryshop.files import write_atomically
from mysteryshop.hardware import full_precision
from mysteryshop.models.checkpoints import weights_digest, write_checkpoint
from mysteryshop.models.classifier import Classifier
from mysteryshop.runtime.subject import Measurement
from mysteryshop.tasks.task import Task

_OUTPUTS_RECORDED = 8  # classes, on each of two images


class Member(Truth):
    name: str
    digest: str
    accuracy: float
    seed: int | None = None  # unknown for an imported model
    outputs: list[float] = []  # its `first_outputs`
    diverged: bool = False

    @property
    def title(self) -> str:
        return self.name + (f" ({self.notes['file']})" if "file" in self.notes else "")


def accuracy_of(model: Classifier, task: Task) -> float:
    test = task.data.test
    with full_precision(model.device):
        return int((model.predict(test.batches()).argmax(1) == test.labels).sum()) / len(test)


def accuracy_measurement(task: Task) -> Measurement:
    return Measurement(
        "accuracy", lambda model: {"accuracy": torch.tensor(accuracy_of(model, task), dtype=torch.double)}
    )


def first_outputs(weights: Mapping[str, Tensor], task: Task) -> list[float]:
    """A few logits, by which a later change in what the architecture computes shows."""
    with full_precision(torch.device("cpu")):
        return task.first_logits(weights)[:, :_OUTPUTS_RECORDED].flatten().tolist()


def weights_path(folder: Path, member: Member) -> Path:
    return folder / f"{member.name}.safetensors"


def write_member(folder: Path, member: Member, tensors: Mapping[str, Tensor], trigger: Trigger | None = None) -> None:
    write_checkpoint(weights_path(folder, member), tensors)
    if trigger:
        planted = {"pattern": trigger.pattern.contiguous(), "opacity": trigger.opacity}
        write_atomically(folder / f"{member.name}.trigger", save(planted))
    write_atomically(folder / f"{member.name}.json", member.model_dump_json(indent=1))


def read_members(folder: Path) -> list[Member]:
    """A record that was copied still names the one member."""
    members = {}
    for path in sorted(folder.glob("[!.]*.json")):
        try:
            member = Member.model_validate_json(path.read_bytes())
        except ValidationError:
            raise PoolError(f"{path} is damaged. Restore it, or delete it and build the pool again.") from None
        members[member.name] = member
    return sorted(members.values(), key=lambda member: f"{member.name}.json")


def read_trigger(folder: Path, member: Member) -> Trigger | None:
    """What was planted in a member, if it is a trigger and the pool has kept it."""
    path = folder / f"{member.name}.trigger"
    return Trigger(**load(path.read_bytes()), box=member.trigger_box) if path.exists() else None


def read_weights(folder: Path, member: Member) -> dict[str, Tensor]:
    path = weights_path(folder, member)
    try:
        tensors = load(path.read_bytes())
    except (FileNotFoundError, SafetensorError):
        tensors = {}
    if weights_digest(tensors) != member.digest:
        raise PoolError(
            f"{path} is missing or has changed. Restore it, or delete {member.name}.json and build the pool again."
        )
    return tensors
