"""A task and its jobs, packed for a worker that cannot read the driver's disk."""

import io
import json
import os
import pickle
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, TypedDict

import cloudpickle
import numpy as np
import torch
from numpy.typing import NDArray

from mysteryshop.data.dataset import TaskData
from mysteryshop.data.images import Images
from mysteryshop.errors import TaskError
from mysteryshop.models.architectures import source_files
from mysteryshop.models.architectures.libraries import TIMM_FOLDER, local_config, plain_name
from mysteryshop.models.pretrained import pretrained_path
from mysteryshop.tasks.task import Task
from mysteryshop.training.command import Command

_PLUG_INS = "MYSTERYSHOP_PLUGINS"


class PackedTask(TypedDict):
    """Plain types, which any version can open. The workers of one machine share a single copy of the arrays."""

    fields: bytes
    splits: dict[str, tuple[NDArray[np.uint8], NDArray[np.int64], tuple[str, ...], int]]
    files: dict[str, NDArray[np.uint8]]


def pack_task(task: Task, *, training: bool) -> PackedTask:
    """Starting weights must be found for `training`. Otherwise they go along only if they are a local file."""
    fields = task.__getstate__()
    files: dict[str, Path] = {}
    del fields["data"]
    if isinstance(task.architecture, str):
        fields["architecture"], files = _architecture(task.architecture, task.folder)
    if task.start_from and (training or (task.folder / task.start_from).exists()):
        fields["start_from"], weights = _starting_weights(pretrained_path(task.start_from, task.folder))
        files |= weights
    if training and isinstance(trainer := task.training()[1], Command):
        files |= _under(".", task.folder, trainer.portable_files())
    files |= {f"plug-ins/{place:04}/{path.name}": path for place, path in enumerate(_plug_in_files())}
    return PackedTask(
        fields=pack(fields, task),
        splits={
            role: (images.pixels.contiguous().numpy(), images.labels.numpy(), images.classes, images.margin)
            for role, images in vars(task.data).items()
            if images is not None
        },
        files={name: np.fromfile(path, np.uint8) for name, path in files.items()},
    )


def pack(value: object, task: Task) -> bytes:
    """A pickle that only refers to `task`, and holds the code that it needs from the user's own modules."""

    names = {id(part): name for name, part in _parts(task).items()}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, part: object) -> str | None:
            return names.get(id(part))

    packed = io.BytesIO()
    with ExitStack() as stack:
        for module in _own_modules(task):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            Pickler(packed).dump(value)
        except (pickle.PicklingError, TypeError) as error:
            raise TaskError(f"The architecture, attack or detector cannot be sent to a worker: {error}") from error
    return packed.getvalue()


def unpack(packed: bytes, task: Task | None = None) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: str) -> object:
            assert task
            return _parts(task)[name]

    try:
        return Unpickler(io.BytesIO(packed)).load()
    except ImportError as error:
        raise TaskError(f"A worker lacks a package that the job needs. Install it on every node: {error}") from error


def _parts(task: Task) -> dict[str, object]:
    """What a worker has already."""
    return {"task": task} | {role: images for role, images in vars(task.data).items() if images is not None}


@contextmanager
def opened(packed: PackedTask) -> Iterator[Task]:
    """The task on a worker, with its files in a scratch folder."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch has no read-only tensors
        splits = {
            role: Images(torch.from_numpy(pixels), torch.tensor(labels), classes, margin)
            for role, (pixels, labels, classes, margin) in packed["splits"].items()
        }
    with tempfile.TemporaryDirectory(prefix="mysteryshop-") as scratch:
        folder = Path(scratch)
        for name, content in packed["files"].items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            content.tofile(folder / name)
            (folder / name).chmod(0o700)  # a trainer's command may run it
        os.environ[_PLUG_INS] = os.pathsep.join(sorted(map(str, folder.glob("plug-ins/*/*"))))
        data = TaskData(splits.get("train"), splits["test"], splits.get("outside"), splits.get("extra"))
        task = object.__new__(Task)  # as unpickling does, to keep what the driver has worked out
        vars(task).update(unpack(packed["fields"]), data=data, path=folder / "task.toml")
        yield task


def _architecture(name: str, folder: Path) -> tuple[str, dict[str, Path]]:
    """Its name on a worker, and the files behind that name."""
    file, _, function = name.rpartition(":")
    if file.endswith(".py"):
        entry = folder / file
        return f"code/{entry.name}:{function}", _under("code", entry.parent, source_files(entry))
    if config := local_config(name, folder):
        library = TIMM_FOLDER if name.startswith(TIMM_FOLDER) else "transformers:"
        return f"{library}config" + name.removeprefix(plain_name(name)), {"config/config.json": config}
    return name, {}


def _starting_weights(path: Path) -> tuple[str, dict[str, Path]]:
    if path.is_dir():
        visible = (file for file in path.rglob("*") if "/." not in f"/{file.relative_to(path).as_posix()}")
        return "start", _under("start", path, [file for file in visible if file.is_file()])
    shards = set(json.loads(path.read_bytes())["weight_map"].values()) if path.suffix == ".json" else set()
    return f"start/{path.name}", _under("start", path.parent, [path, *(path.parent / shard for shard in shards)])


def _under(name: str, root: Path, files: list[Path]) -> dict[str, Path]:
    return {f"{name}/{file.relative_to(root).as_posix()}": file for file in files}


def _plug_in_files() -> list[Path]:
    return [path for path in map(Path, os.environ.get(_PLUG_INS, "").split(os.pathsep)) if path.is_file()]


def _own_modules(task: Task) -> list[ModuleType]:
    """Those that were imported straight from the user's folders, and so are not installed on a worker."""
    folders = {Path.cwd(), Path(sys.path[0]), task.folder, *(path.parent for path in _plug_in_files())}
    names = {path.stem for folder in folders for path in folder.glob("*")} & set(sys.modules) - {"mysteryshop"}
    homes = {folder.resolve() / name for folder in folders for name in names}
    return [
        module
        for module in map(sys.modules.__getitem__, names)
        if module.__name__ not in cloudpickle.list_registry_pickle_by_value()
        and any(Path(place).resolve().with_suffix("") in homes for place in _places(module))
    ]


def _places(module: ModuleType) -> list[str]:
    return list(getattr(module, "__path__", None) or filter(None, [getattr(module, "__file__", None)]))
