"""`init` and `order`."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

import mysteryshop
from mysteryshop.cli.options import Device, Json, TaskFile
from mysteryshop.cli.output import present, say, working

if TYPE_CHECKING:
    from mysteryshop.orders.init import NewTask
    from mysteryshop.orders.order import Order


def init(
    data: Annotated[str, Argument(metavar="DATA", help="Class folders, images with a label file, parquet or .npz.")],
    architecture: Annotated[
        str | None,
        Option(metavar="NAME", help="Built in (small-cnn by default), file.py:function, timm:NAME and so on."),
    ] = None,
    start_from: Annotated[
        str | None, Option(metavar="WEIGHTS", help="A model to fine-tune: hf:OWNER/NAME, a folder or a file.")
    ] = None,
    out: Annotated[Path, Option(metavar="FILE", help="The task file. It must not exist.")] = Path("task.toml"),
    outside: Annotated[str | None, Option(metavar="DATA", help="Groups of images from outside the task.")] = None,
    size: Annotated[str | None, Option(metavar="SIDE|HxW", help="Resize the images.")] = None,
    label: Annotated[str | None, Option(metavar="NAME", help="The column of labels, if there are several.")] = None,
    outside_label: Annotated[str | None, Option(metavar="NAME", help="The same for the outside images.")] = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Write a task file for your images, and estimate how long its pool and first audit will take."""
    sides = None if size is None else _height_and_width(size)
    with working():
        result = mysteryshop.init_task(
            data,
            out,
            architecture=architecture,
            start_from=start_from,
            outside=outside,
            size=sides,
            label=label,
            outside_label=outside_label,
            device=device,
        )
    present(result, as_json, _show_task)


def order(
    task: TaskFile,
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty folder.")],
    script: Annotated[Path | None, Option(metavar="FILE", help="Your own training script, to send instead.")] = None,
    allow: Annotated[
        list[str] | None,
        Option(metavar="WORD", help="A telling word that is innocent here, or an unusual file to send; repeatable."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Write the training job to hand to a provider."""
    with working():
        result = mysteryshop.write_order(task, out, script=script, allow=allow or ())
    present(result, as_json, _show_order)


def _height_and_width(size: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)(?:[x×,](\d+))?", size)):
        raise BadParameter("give a side, such as 32, or a height and width, such as 32x48.", param_hint="--size")
    return int(match[1]), int(match[2] or match[1])


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 1 else f"{seconds:.1g} s"


def _show_task(task: "NewTask") -> None:
    channels, height, width = task.shape
    say(
        f"Wrote {task.path}: {len(task.classes)} classes, {task.train_images:,} training and {task.test_images:,} "
        f"test images, {height}×{width}, {'grey' if channels == 1 else 'colour'}."
    )
    say(f"It trains {task.architecture} from {task.start_from or 'scratch'}.")
    if task.split:
        say(f"The data had no test split, so {task.split} holds a split copy.")
    for note in task.notes:
        say(note)
    estimate = task.estimate
    say(
        f"The default pool of {estimate.models} models will take about {_duration(estimate.seconds)} "
        f"({_duration(estimate.seconds_per_model)} each, {estimate.workers} at a time on {estimate.device}), "
        f"and the first audit about {_duration(estimate.audit_seconds)} more."
    )


def _show_order(order: "Order") -> None:
    say(f"Wrote {order.path}: {order.images:,} images in {order.classes} classes, {', '.join(order.files)}.")
    say("Read it, then send that folder and nothing else.")
