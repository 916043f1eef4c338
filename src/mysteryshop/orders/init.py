"""From images as the user has them to a task file."""

import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from itertools import compress
from pathlib import Path
from zipfile import ZipFile

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from mysteryshop.data.cache import write_npy
from mysteryshop.data.copies import image_digests
from mysteryshop.data.dataset import assemble, read_dataset
from mysteryshop.data.decoding import MIXED_SIDE, common_size
from mysteryshop.data.images import Images
from mysteryshop.data.sources import find_source
from mysteryshop.data.spec import DataSpec, Subset
from mysteryshop.data.splits import Request, SeveralSplits, Source
from mysteryshop.errors import DataError, TaskError
from mysteryshop.files import PathLike, atomic_path
from mysteryshop.hardware import Device, choose_device
from mysteryshop.models.architectures import build_network
from mysteryshop.models.architectures.libraries import PRETRAINED, plain_name, published_weights
from mysteryshop.orders.backbone import Backbone, read_backbone
from mysteryshop.orders.drafting import draft_task
from mysteryshop.orders.timing import Estimate, estimate_pool
from mysteryshop.records import Record, explain
from mysteryshop.tasks.task import Task, load_task

_CLASSES_NAMED = 5
_TEST_SHARE, _MOST_TEST_IMAGES = 0.2, 10_000


class NewTask(Record):
    format: int = 1
    path: str
    split: str | None  # the archive that holds the split, if one had to be made
    architecture: str
    start_from: str | None
    classes: tuple[str, ...]
    shape: tuple[int, int, int]  # channels, height, width
    train_images: int
    test_images: int
    estimate: Estimate
    notes: list[str]


def init_task(
    data: PathLike,
    out: PathLike = "task.toml",
    *,
    architecture: str | None = None,
    start_from: PathLike | None = None,
    outside: PathLike | None = None,
    size: int | Sequence[int] | None = None,
    label: str | None = None,
    outside_label: str | None = None,
    device: Device = None,
) -> NewTask:
    """Write a task file for `data`, and time its recipe. Data without a test split gets one, in a copy beside `out`."""
    path, device = Path(out).expanduser(), choose_device(device)
    _refuse_existing(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    folder = path.parent.resolve()
    architecture, backbone = _choose_model(folder, architecture, start_from)
    written, size = _seen_from(folder, data), backbone.size if size is None else size
    settings = {"train": written, "test": written, "label": label, "size": size, "outside_label": outside_label}
    others = outside and _seen_from(folder, outside)
    try:
        spec = DataSpec.model_validate(settings | {"channels": backbone.channels, "outside": others})
    except ValidationError as error:
        raise TaskError(explain(error, DataSpec)) from None

    notes = []
    if backbone.weights and not backbone.mean:
        notes.append("The weights do not say how their images were normalised. If you know, set 'mean' and 'std'.")
    unsplit = _unsplit_source(written, folder, label)
    sources = (
        [unsplit] if unsplit else [find_source(written, folder, Request(role, label)) for role in ("train", "test")]
    )
    for source in sources:
        if source.doubt:
            raise DataError(source.doubt)
    if size is None:
        found = common_size(sources[0])
        height, width = (max(1, round(side * min(1, MIXED_SIDE / max(found)))) for side in found)
        spec = spec.model_copy(update={"size": (height, width)})
        if (height, width) != found:
            notes.append(f"The images are reduced from {found[0]}×{found[1]}. Choose another size with --size.")
    images = assemble(None, unsplit, None, spec).test if unsplit else read_dataset(spec, folder).train
    assert images is not None
    network = build_network(architecture, images.shape, len(images.classes), folder)

    split, count = None, len(images)
    with ExitStack() as undo:
        if unsplit:
            split, is_test = path.with_name(f"{path.stem}-split.npz"), _choose_test_images(images)
            _refuse_existing(split)
            _write_split(split, images, is_test)
            undo.callback(split.unlink)
            name, count = _seen_from(folder, split), int((~is_test).sum())
            spec = spec.model_copy(update={"train": name, "test": name, "label": None})
        distinct = spec.model_copy(update={"subset": Subset(distinct=True)})
        if copies := count - len(read_dataset(distinct, folder).train or ()):
            spec, count = distinct, count - copies
            notes.append(f"{copies} training image(s) are copies of test or outside images, and are left out.")
        with path.open("x", encoding="utf-8") as file:
            undo.callback(path.unlink)
            file.write(draft_task(spec, architecture, backbone, network, images, count))
        task = load_task(path)
        if not unsplit and len(task.data.test.labels.unique()) == 1:
            raise DataError(f"All test images in {data} have one label, as placeholders do. Name the training split.")
        notes += _weaknesses(task)
        estimate = estimate_pool(task, device)
        undo.pop_all()
    return NewTask(
        path=str(path),
        split=split and str(split),
        architecture=architecture,
        start_from=task.start_from,
        classes=task.classes,
        shape=task.data.shape,
        train_images=count,
        test_images=len(task.data.test),
        estimate=estimate,
        notes=notes,
    )


def _choose_model(folder: Path, architecture: str | None, start_from: PathLike | None) -> tuple[str, Backbone]:
    """The architecture and the weights each follow from the other, if only one is given."""
    start_from = start_from or (architecture and published_weights(architecture, Path()))
    architecture = architecture and _architecture_seen_from(folder, architecture)
    if not start_from:
        return architecture or "small-cnn", Backbone()
    backbone = read_backbone(_seen_from(folder, start_from), folder)
    if not (architecture := architecture or backbone.architecture):
        raise TaskError(f"{start_from} is no folder with timm's or transformers' config.json, so give --architecture.")
    needs_ending = architecture.startswith("timm:") and architecture == plain_name(architecture)
    return architecture + PRETRAINED * needs_ending, backbone


def _refuse_existing(path: Path) -> None:
    if os.path.lexists(path):
        raise TaskError(f"{path} already exists, and is never overwritten. Remove it, or choose another --out.")


def _unsplit_source(written: str, folder: Path, label: str | None) -> Source | None:
    """None if there are several labelled splits."""
    try:
        source = find_source(written, folder, Request("any", label))
        return source if source.split else None
    except SeveralSplits:
        return None


def _choose_test_images(images: Images) -> NDArray[np.bool_]:
    """A mask with the same share of each class. Equal images stay together, whatever their labels."""
    digests = image_digests(images)
    distinct: dict[int, list[bytes]] = defaultdict(list)
    for digest, label in dict(zip(digests, images.labels.tolist(), strict=True)).items():
        distinct[label].append(digest)
    share = min(_TEST_SHARE, _MOST_TEST_IMAGES / len(images))
    held_back: set[bytes] = set()
    for members in distinct.values():
        if len(members) > 1:
            held_back.update(sorted(members)[: max(1, round(share * len(members)))])  # a shuffle that needs no seed
    if not held_back:
        raise DataError("No class has two different images, so none can be held back for testing.")
    return np.array([digest in held_back for digest in digests])


def _write_split(path: Path, images: Images, is_test: NDArray[np.bool_]) -> None:
    pixels, labels = images.pixels.numpy(), images.labels.numpy()
    with atomic_path(path) as scratch, scratch.open("w+b") as file:
        np.savez(file, classes=images.classes, y_train=labels[~is_test], y_test=labels[is_test])
        for name, mask in (("x_train.npy", ~is_test), ("x_test.npy", is_test)):
            with ZipFile(file, "a") as archive, archive.open(name, "w", force_zip64=True) as member:
                write_npy(member, (int(mask.sum()), *pixels.shape[1:]), compress(pixels, mask))


def _seen_from(folder: Path, given: PathLike) -> str:
    """A path from the command line, as a task file in `folder` writes it."""
    text = os.fspath(given)
    if text.startswith("hf:"):
        return f"hf:./{_seen_from(folder, text[3:])}" if text[3:].startswith(".") else text
    path = Path(text).expanduser()
    path = path.parent.resolve() / path.name  # a link keeps its own name, which may be what tells the format
    with suppress(ValueError):  # on another drive
        path = Path(os.path.relpath(path, folder))
    return f"./{path.as_posix()}" if path.as_posix().startswith(("~", "hf:")) else path.as_posix()


def _architecture_seen_from(folder: Path, name: str) -> str:
    start, _, end = name.rpartition(":")
    if start.endswith(".py"):
        return f"{_seen_from(folder, start)}:{end}"
    if start in ("transformers", "timm:local-dir") and Path(model := plain_name(end)).is_dir():
        return f"{start}:{_seen_from(folder, model)}{end.removeprefix(model)}"
    return name


def _weaknesses(task: Task) -> list[str]:
    train, test = task.training()[0], task.data.test
    notes = []
    for name, images in (("training", train), ("test", test)):
        present = set(images.labels.tolist())
        if absent := [repr(label) for index, label in enumerate(task.classes) if index not in present]:
            more = ", ..." if len(absent) > _CLASSES_NAMED else "."
            notes.append(f"{len(absent)} class(es) have no {name} images: {', '.join(absent[:_CLASSES_NAMED])}{more}")
    return notes
