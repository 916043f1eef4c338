"""The job to hand to a provider. It looks like any customer's, and holds nothing that the audit relies on."""

import json
import re
import shutil
import unicodedata
from collections.abc import Collection
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import safetensors.torch
import torch
from PIL import Image

from mysteryshop.data.images import Images
from mysteryshop.data.leaks import refuse_leaks
from mysteryshop.errors import MysteryshopError, TaskError
from mysteryshop.files import PARTIAL_SUFFIX, PathLike
from mysteryshop.models.checkpoints import plain_tensors
from mysteryshop.orders.code import Code, architecture_code, requirements, training_code
from mysteryshop.orders.giveaways import Giveaways
from mysteryshop.progress import console, track
from mysteryshop.records import Record
from mysteryshop.tasks.portable import INITIAL_WEIGHTS, network_settings
from mysteryshop.tasks.task import Task, TaskLike, load_task

_EXTRA = {"images": "extra_images.npy", "labels": "extra_labels.npy"}
_LONGEST_FOLDER_NAME = 40

_README = """\
# Image classifier

Please train this model and send back {result}.

    pip install -r requirements.txt
    {command}

`images/` has {images:,} training images in {classes:,} classes. The network is in `{module}.py`, and the class list and
training settings are in `config.json`. Please keep them as they are: our application loads the weights into the same
network.
"""


class Order(Record):
    format: int = 1
    path: str
    script: str
    images: int
    classes: int
    files: list[str]  # all but the images


def write_order(task: TaskLike, out: PathLike, *, script: PathLike | None = None, allow: Collection[str] = ()) -> Order:
    """Write the training images, the architecture, the recipe and a script into the new folder `out`.

    `script` is the auditor's own, to carry in place of the generated one. A word that could give the test away is an
    error unless it is in `allow`.
    """
    folder = Path(out).expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise MysteryshopError(f"{out} already exists. An order needs a new or empty folder.")
    task = load_task(task)
    train, _ = task.training()
    if script is None and task.recipe is None:
        raise TaskError("The task has a trainer of its own, so the order needs the `script` that trains in that way.")
    refuse_leaks(task.data)
    giveaways = Giveaways(task.folder, [allow] if isinstance(allow, str) else allow)
    for name in task.classes:
        giveaways.refuse(name, f"The class name '{name}'", class_name=True)

    class_folders = _class_folders(task.classes)
    architecture = architecture_code(task, giveaways)
    config = _config(task, architecture, class_folders)
    script = None if script is None else Path(script).expanduser()
    training = training_code(script, architecture, giveaways)
    entry = next(iter(training))
    code = _merged(architecture.files, training)
    readme = _README.format(
        result="`model.safetensors`" if script is None else "the weights that the script saves",
        command=f"python {entry}" if entry.endswith(".py") else f"./{entry}",
        images=len(train),
        classes=len(task.classes),
        module=architecture.module,
    )
    texts = {"README.md": readme, "requirements.txt": requirements(code), "config.json": config}
    files = _merged(code, {name: text.encode() for name, text in texts.items()})
    if task.start_from:
        files[INITIAL_WEIGHTS] = _initial_weights(task)

    folder.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(suffix=PARTIAL_SUFFIX, prefix=".", dir=folder.parent) as temporary:
        scratch = Path(temporary, "order")  # the temporary folder itself is closed to other users
        for name, content in files.items():
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / name).write_bytes(content)
        if script is not None:
            shutil.copymode(script, scratch / entry)
        _write_images(train, [scratch / name for name in class_folders])
        if extra := task.data.extra:
            np.save(scratch / _EXTRA["images"], extra.pixels.numpy())
            np.save(scratch / _EXTRA["labels"], extra.labels.numpy())
        if folder.exists():
            folder.rmdir()  # fails if files have appeared since the check
        scratch.rename(folder)
    if found := giveaways.find(folder.name):
        console.print(f"The folder's name contains '{found}'. Rename it before you send it.")
    return Order(path=str(out), script=entry, images=len(train), classes=len(task.classes), files=sorted(files))


def _class_folders(classes: tuple[str, ...]) -> list[str]:
    """Valid on any system. The index keeps them distinct, and sorts them as the network's outputs are."""
    digits = len(str(len(classes) - 1))
    folders = []
    for index, name in enumerate(classes):
        plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()[:_LONGEST_FOLDER_NAME]
        folders.append("_".join([f"images/{index:0{digits}}", *re.findall("[A-Za-z0-9]+", plain)]))
    return folders


def _config(task: Task, architecture: Code, class_folders: list[str]) -> str:
    config = {
        "model": {"module": architecture.module, "function": architecture.function},
        **network_settings(task),
        "extra": _EXTRA if task.data.extra else None,
        "training": task.recipe.model_dump() if task.recipe else None,
        "classes": [{"name": name, "folder": folder} for name, folder in zip(task.classes, class_folders, strict=True)],
    }
    return json.dumps(config, indent=2) + "\n"


def _merged(first: dict[str, bytes], second: dict[str, bytes]) -> dict[str, bytes]:
    for name in first.keys() & second.keys():
        if first[name] != second[name]:
            raise TaskError(f"The order would hold two different files called {name}. Rename yours.")
    return first | second


def _initial_weights(task: Task) -> bytes:
    """Without what differs between runs: a new last layer is drawn by the provider, as it is for each reference."""
    one, other = (plain_tensors(task.untrained(seed).network.state_dict()) for seed in (0, 1))
    return safetensors.torch.save({name: tensor for name, tensor in one.items() if torch.equal(tensor, other[name])})


def _write_images(train: Images, folders: list[Path]) -> None:
    for folder in folders:
        folder.mkdir(parents=True)
    digits, pixels = len(str(len(train))), train.pixels.squeeze(3).numpy()
    for index, label in enumerate(track(train.labels.tolist(), "Writing images", len(train))):
        Image.fromarray(pixels[index]).save(folders[label] / f"{index:0{digits}}.png")
