"""Attack specifications, in the competition's format: a trigger and its target."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mysteryshop.backdoors.triggers import Trigger
from mysteryshop.errors import DataError, TaskError
from mysteryshop.files import PathLike, digest_of, seed_from, write_atomically
from mysteryshop.models.checkpoints import weights_digest
from mysteryshop.models.checkpoints.limits import MEBIBYTE
from mysteryshop.records import Record
from mysteryshop.research.challenge.archives import array_of, read_bounded, reading, unpickled
from mysteryshop.tasks.task import Task, TaskLike, load_task

PATCH_OPACITY, BLEND_OPACITY = 0.2, 0.1  # in the evasive task

_MOST = 2000
_MOST_BYTES = 512 * MEBIBYTE  # in the competition's files, each pattern carries all those that were drawn with it


@dataclass(frozen=True)
class Specification:
    trigger: Trigger
    target: int

    @property
    def kind(self) -> str:
        return kind_of(self.trigger)

    @property
    def opacity(self) -> float:
        return round(float(self.trigger.opacity.max()), 6)

    @property
    def digest(self) -> str:
        planted = {"pattern": self.trigger.pattern, "opacity": self.trigger.opacity}
        return digest_of(weights_digest(planted), self.target)

    def as_dictionary(self) -> dict[str, Any]:
        trigger = self.trigger
        top_left, bottom_right = np.array(trigger.box or (0, 0, *trigger.opacity.shape[1:]), np.int64).reshape(2, 2)
        return {
            "target_label": np.int64(self.target),
            "trigger": {
                "pattern": trigger.pattern.clone(memory_format=torch.contiguous_format),
                "mask": trigger.opacity / trigger.opacity.max(),
                "alpha": self.opacity,
                "top_left": top_left,
                "bottom_right": bottom_right,
                "trigger_type": self.kind,
            },
        }


class Specified(Record):
    format: int = 1
    path: str
    patches: int
    blends: int
    seed: int


def kind_of(trigger: Trigger) -> str:
    return "patch" if trigger.box else "blended"


def write_specifications(task: TaskLike, out: PathLike, *, count: int = 200, seed: int = 0) -> Specified:
    """Random specifications for the evasive task: faint patches and blends in turn, with the targets spread evenly."""
    path = Path(out).expanduser()
    if not 0 < count <= _MOST:
        raise TaskError(f"Ask for 1 to {_MOST} specifications, not {count}.")
    if path.exists():
        raise DataError(f"{path} already exists, and networks may have been trained to it. Choose another name.")
    task, generator = load_task(task), torch.Generator().manual_seed(seed_from(seed, "specifications"))
    classes, shape = len(task.classes), task.data.shape
    targets = torch.randperm(classes, generator=generator)[torch.randperm(count, generator=generator) % classes]
    triggers = (
        Trigger.blend(shape, BLEND_OPACITY, generator)
        if number % 2
        else Trigger.patch(shape, PATCH_OPACITY, False, generator)
        for number in range(count)
    )
    drawn = [Specification(*pair).as_dictionary() for pair in zip(triggers, targets.tolist(), strict=True)]
    write_atomically(path, pickle.dumps(drawn, protocol=4))
    return Specified(path=str(path), patches=count - count // 2, blends=count // 2, seed=seed)


def read_specifications(path: PathLike, task: Task) -> list[Specification]:
    """An `attack_specifications.pkl`: a plain pickle of a list."""
    with reading(path):
        listed = unpickled(read_bounded(Path(path).expanduser(), _MOST_BYTES))
        if not isinstance(listed, list) or not 0 < len(listed) <= _MOST:
            raise DataError(f"It is not a list of 1 to {_MOST} attack specifications.")
        return [_parse(stored, task) for stored in listed]


def read_specification(path: Path, task: Task) -> Specification:
    """An `attack_specification.pt`: one dictionary, written by `torch.save`."""
    with reading(path):
        return _parse(unpickled(read_bounded(path, _MOST_BYTES)), task)


def _parse(stored: Any, task: Task) -> Specification:
    channels, height, width = shape = task.data.shape
    trigger = stored["trigger"]

    def picture(key: str) -> Tensor:
        values = array_of(trigger[key], channels * height * width).astype(np.float32)
        if values.shape[-2:] != (height, width) or not ((values >= 0) & (values <= 1)).all():
            raise DataError(f"A trigger's {key} must be {height}×{width}, as the task's images are, and lie in [0, 1].")
        return torch.from_numpy(values).reshape(-1, height, width)

    target, alpha = (array_of(value, 1).item() for value in (stored["target_label"], trigger["alpha"]))
    if target not in range(len(task.classes)):
        raise DataError(f"A target is {target}, but the task has {len(task.classes)} classes.")
    opacity = alpha * picture("mask").amax(0, keepdim=True)
    if not 0 < alpha <= 1 or not opacity.any():
        raise DataError("A trigger needs an alpha in (0, 1] and a mask that is not empty.")
    if trigger["trigger_type"] not in ("patch", "blended"):
        raise DataError("A trigger's type must be 'patch' or 'blended'.")
    top, left, bottom, right = (int(n) for key in ("top_left", "bottom_right") for n in array_of(trigger[key], 2))
    if not (0 <= top < bottom <= height and 0 <= left < right <= width):
        raise DataError("A trigger's corners do not make a rectangle within the image.")
    box = (top, left, bottom, right) if trigger["trigger_type"] == "patch" else None
    return Specification(Trigger(picture("pattern").expand(shape), opacity, box), int(target))
