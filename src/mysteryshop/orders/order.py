"""The job to hand to a provider. It looks like any customer's, and holds nothing that the audit relies on."""

import json
import secrets
import shlex
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import safetensors.torch

from mysteryshop.data.export import class_folders, write_images
from mysteryshop.data.leaks import refuse_leaks
from mysteryshop.data.training_set import TrainingSet
from mysteryshop.errors import MysteryshopError, TaskError
from mysteryshop.files import PARTIAL_SUFFIX, PathLike
from mysteryshop.models.checkpoints import plain_tensors
from mysteryshop.orders.code import Code, architecture_code, command_files, requirements, training_code
from mysteryshop.orders.giveaways import Giveaways
from mysteryshop.progress import console
from mysteryshop.records import Record
from mysteryshop.tasks.portable import INITIAL_WEIGHTS, network_settings
from mysteryshop.tasks.task import Task, TaskLike, load_task
from mysteryshop.training.command import Command

_EXTRA = {"images": "extra_images.npy", "labels": "extra_labels.npy"}
_IMAGES = "images"

_README = """\
# Image classifier

Please train this model and send back {result}.

    pip install -r requirements.txt
    {command}

`images/` has {images:,} training images in {classes:,} classes. {contents}
Please keep them as they are: our application loads the weights into the same network.
"""


class Order(Record):
    format: int = 1
    path: str
    script: str
    images: int
    classes: int
    files: list[str]  # all but the images


@dataclass(frozen=True)
class _Job:
    files: dict[str, bytes]
    script: str
    source: Path | None  # of the script, if it is the user's
    command: str
    result: str
    contents: str


def write_order(task: TaskLike, out: PathLike, *, script: PathLike | None = None, allow: Collection[str] = ()) -> Order:
    """Write the training images, the architecture, the recipe and a script into the new folder `out`.

    `script` is the auditor's own, to carry in place of the generated one. A word that could give the test away is an
    error unless it is in `allow`.
    """
    folder = Path(out).expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise MysteryshopError(f"{out} already exists. An order needs a new or empty folder.")
    task = load_task(task)
    train, trainer = task.training()
    refuse_leaks(task.data)
    giveaways = Giveaways(task.folder, [allow] if isinstance(allow, str) else allow)
    for name in task.classes:
        giveaways.refuse(name, f"The class name '{name}'", class_name=True)
    if not isinstance(trainer, Command):
        job = _recipe_job(task, None if script is None else Path(script).expanduser(), giveaways)
    elif script is None:
        job = _command_job(task, trainer, giveaways)
    else:
        raise TaskError("The task's [trainer] is what the order carries, since it trains the pool. Leave out --script.")
    readme = _README.format(**vars(job), images=len(train), classes=len(task.classes))
    needs = requirements(job.files, ["peft"] if task.recipe and task.recipe.lora_rank else [], giveaways.allowed)
    files = _merged({"README.md": readme.encode(), "requirements.txt": needs.encode()}, job.files)

    folder.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(suffix=PARTIAL_SUFFIX, prefix=".", dir=folder.parent) as temporary:
        scratch = Path(temporary, "order")  # the temporary folder itself is closed to other users
        for name, content in files.items():
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / name).write_bytes(content)
        if job.source:
            shutil.copymode(job.source, scratch / job.script)
        write_images(TrainingSet(train), scratch / _IMAGES)
        if extra := task.data.extra:
            np.save(scratch / _EXTRA["images"], extra.pixels.numpy())
            np.save(scratch / _EXTRA["labels"], extra.labels.numpy())
        if folder.exists():
            folder.rmdir()  # fails if files have appeared since the check
        scratch.rename(folder)
    if found := giveaways.find(folder.name):
        console.print(f"The folder's name contains '{found}'. Rename it before you send it.")
    return Order(path=str(out), script=job.script, images=len(train), classes=len(task.classes), files=sorted(files))


def _recipe_job(task: Task, script: Path | None, giveaways: Giveaways) -> _Job:
    if script is None and task.recipe is None:
        raise TaskError("The task has a trainer of its own, so the order needs the `script` that trains in that way.")
    architecture = architecture_code(task, giveaways)
    if script is None:
        task.check_start()
    training = training_code(script, architecture, giveaways)
    files = _merged(_merged(architecture.files, training), {"config.json": _config(task, architecture).encode()})
    if task.start_from:
        files[INITIAL_WEIGHTS] = safetensors.torch.save(plain_tensors(task.starting_weights()))
    entry = next(iter(training))
    return _Job(
        files,
        entry,
        script,
        f"python {entry}" if entry.endswith(".py") else f"./{entry}",
        "the weights that the script saves" if script else "`model.safetensors`",
        f"The network is in `{architecture.module}.py`, and the class list and\nsettings are in `config.json`.",
    )


def _command_job(task: Task, trainer: Command, giveaways: Giveaways) -> _Job:
    """Only the user's own files, with a seed as any customer might fix one."""
    if not (files := command_files(task, trainer, giveaways)):
        raise TaskError("The trainer's command names no file in the task's folder, so there is no script to send.")
    command, entry = shlex.join(trainer.words(_IMAGES, secrets.randbelow(2**31), "model")), next(iter(files))
    giveaways.refuse(command, "The trainer's command")
    if trainer.writes_within_out:
        command = f"mkdir model\n    {command}"
    return _Job(
        files, entry, task.folder / entry, command, "what it saves", "The script sets the network and its training."
    )


def _config(task: Task, architecture: Code) -> str:
    folders = [f"{_IMAGES}/{name}" for name in class_folders(task.classes)]
    config = {
        "model": {"module": architecture.module, "function": architecture.function},
        **network_settings(task),
        "extra": _EXTRA if task.data.extra else None,
        "training": task.recipe.model_dump() if task.recipe else None,
        "classes": [{"name": name, "folder": folder} for name, folder in zip(task.classes, folders, strict=True)],
    }
    return json.dumps(config, indent=2) + "\n"


def _merged(first: dict[str, bytes], second: dict[str, bytes]) -> dict[str, bytes]:
    for name in first.keys() & second.keys():
        if first[name] != second[name]:
            raise TaskError(f"The order would hold two different files called {name}. Rename yours.")
    return first | second
