"""Filling a pool with models that another program trained."""

from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from mysteryshop.detectors.examples import Truth
from mysteryshop.errors import DataError, ModelError
from mysteryshop.files import PathLike
from mysteryshop.hardware import Device, choose_device
from mysteryshop.models.checkpoints import read_checkpoint, weights_digest
from mysteryshop.pools.integrity import check_pool
from mysteryshop.pools.labels import LabelRow, read_labels
from mysteryshop.pools.members import Member, accuracy_of, first_outputs, write_member
from mysteryshop.pools.pool import Pool, open_pool, writing_to
from mysteryshop.progress import console, track
from mysteryshop.tasks.task import Task, TaskLike, load_task

_HONEST = {"clean", "honest", "benign"}  # in the `attack` column; any other word marks a control


def import_pool(
    task: TaskLike,
    labels: PathLike,
    out: PathLike,
    *,
    weights: str | None = None,
    seed: int | None = None,
    detector: str | None = None,
    alpha: float | None = None,
    device: Device = None,
) -> Pool:
    """Copy the models that `labels` lists into the pool at `out`. `weights` chooses among several sets in a file."""
    task, device, listed = load_task(task), choose_device(device), read_labels(Path(labels))
    task.wiring  # noqa: B018 (any fault in the architecture shows before a folder is made)
    if not task.trainable:
        console.print(
            "`audit` will refuse this pool, because its task lacks data.train, or a [recipe] or [trainer]. To audit, "
            "complete the task and import into a new folder."
        )
    with writing_to(out, task, seed=seed, detector=detector, alpha=alpha) as pool:
        check_pool(pool, device)
        task, known = pool.task, pool.by_digest
        for row, truth, digest, tensors in track(read_labelled(listed, task, weights), "Importing", len(listed)):
            if digest in known and known[digest].seed is not None:
                continue  # this pool trained it
            if truth.clean:
                pool.refuse_other_trainers(imported=True)
            try:
                accuracy = accuracy_of(task.with_weights(tensors).to(device), task)
            except ModelError as error:
                raise ModelError(f"{row.path}: {error}") from None
            member = Member(
                name=f"imported-{digest[:12]}",
                digest=digest,
                accuracy=accuracy,
                outputs=first_outputs(tensors, task),
                **truth.model_dump(),
            )
            write_member(pool.members_folder, member, tensors)
    pool = open_pool(out, task)
    pool.announce_set_aside()
    return pool


def read_labelled(
    listed: list[LabelRow], task: Task, weights: str | None = None
) -> Iterator[tuple[LabelRow, Truth, str, dict[str, Tensor]]]:
    """Each row with its truth, digest and tensors. A model listed twice would count as two independent ones."""
    truths = [_truth_of(row, task) for row in listed]
    seen: dict[str, Path] = {}
    for row, truth in zip(listed, truths, strict=True):
        tensors = read_checkpoint(row.path, task.template, choose=weights).tensors
        digest = weights_digest(tensors)
        if digest in seen:
            raise DataError(f"{row.path} and {seen[digest]} hold the same weights. List only one of them.")
        seen[digest] = row.path
        yield row, truth, digest, tensors


def _truth_of(row: LabelRow, task: Task) -> Truth:
    if row.target_class is not None and row.target_class >= len(task.classes):
        raise DataError(
            f"{row.path}: target_class is {row.target_class}, but the task has {len(task.classes)} classes."
        )
    honest = not row.backdoored and (row.attack or "clean").lower() in _HONEST
    return Truth(
        backdoored=row.backdoored,
        attack=None if honest else row.attack or "unknown",
        target_class=row.target_class,
        trigger_box=row.trigger_box,
        asr=_stated_asr(row),
        notes={"file": row.path.name, **row.notes},
    )


def _stated_asr(row: LabelRow) -> float | None:
    """The `asr` column, where it is plainly a share. Anything else stays a note."""
    text = next((value for key, value in row.notes.items() if key.lower() == "asr"), "")
    try:
        asr = float(text.removesuffix("%").replace(",", ".")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return None
    return asr if 0 <= asr <= 1 else None
