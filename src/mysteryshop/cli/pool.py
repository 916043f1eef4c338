"""`pool build`, `pool import` and `pool show`."""

import shutil
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

import mysteryshop
from mysteryshop.cli.options import Device, Json, MovedTask, PoolFolder, Ray, TaskFile, Weights
from mysteryshop.cli.output import figure, present, say, table, working
from mysteryshop.cli.supervisor import supervise_ray

if TYPE_CHECKING:
    from mysteryshop.pools.summary import PoolSummary

app = Typer(help="Train, import and inspect reference models.", no_args_is_help=True, rich_markup_mode=None)

Out = Annotated[Path, Option(metavar="POOL", help="The pool's folder. An existing pool is continued.")]
Seed = Annotated[int | None, Option(help="Make the pool repeatable. Leave it out for a real audit.")]
FixedDetector = Annotated[str | None, Option(metavar="NAME", help="The pool's detector. Default: class-evidence.")]
FixedAlpha = Annotated[float | None, Option(help="The pool's false-alarm rate. Default: 0.05.")]


@app.command()
def build(
    task: TaskFile,
    out: Out,
    clean: Annotated[int, Option(help="Clean references; 19 support α = 0.05.")] = 19,
    backdoored: Annotated[int, Option(help="Planted backdoors, shared among the attacks.")] = 14,
    attack: Annotated[
        list[str] | None, Option(metavar="NAME", help="NAME or NAME:key=value,...; repeatable. Default: semantic.")
    ] = None,
    seed: Seed = None,
    workers: Annotated[int | None, Option(help="Models at a time. Default: one per core or GPU.")] = None,
    detector: FixedDetector = None,
    alpha: FixedAlpha = None,
    device: Device = None,
    ray: Ray = None,
    as_json: Json = False,
) -> None:
    """Train a pool, or continue or grow one."""
    from mysteryshop.runtime.processes import cores, head_start

    supervise_ray()
    # Only where they are sure to be needed, as far as one can tell without torch. Any others start on demand.
    on_cpu = device == "cpu" or (device is None and not shutil.which("nvidia-smi"))
    needed = min(workers or (cores() if on_cpu else 1), clean) if ray is None and not out.exists() else 0
    with head_start(needed if needed > 1 else 0), working():
        pool = mysteryshop.build_pool(
            task,
            out,
            clean=clean,
            backdoored=backdoored,
            attacks=attack or ["semantic"],
            seed=seed,
            workers=workers,
            detector=detector,
            alpha=alpha,
            device=device,
            ray=ray,
        )
        summary = mysteryshop.describe_pool(pool)
    present(summary, as_json, _show_kinds)


@app.command("import")
def import_(
    task: TaskFile,
    labels: Annotated[Path, Argument(metavar="LABELS.csv", help="A row per model: path, backdoored and more.")],
    out: Out,
    weights: Weights = None,
    seed: Seed = None,
    detector: FixedDetector = None,
    alpha: FixedAlpha = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Make a pool of models that another program trained."""
    with working():
        pool = mysteryshop.import_pool(
            task, labels, out, weights=weights, seed=seed, detector=detector, alpha=alpha, device=device
        )
        summary = mysteryshop.describe_pool(pool)
    present(summary, as_json, _show_kinds)


@app.command()
def show(pool: PoolFolder, task: MovedTask = None, as_json: Json = False) -> None:
    """List a pool's members and its fingerprint."""
    with working():
        summary = mysteryshop.describe_pool(pool, task=task)
    present(summary, as_json, _show_members)


def _show_kinds(summary: "PoolSummary") -> None:
    rows = []
    counted = [member for member in summary.members if member.name not in summary.set_aside]
    for attack in dict.fromkeys(member.attack for member in counted):
        members = [member for member in counted if member.attack == attack]
        rates = [member.asr for member in members if member.asr is not None]
        accuracy = fmean(member.accuracy for member in members)
        rows.append([attack or "clean", len(members), figure(accuracy), figure(fmean(rates) if rates else None)])
    table(["Kind", "Members", "Mean accuracy", "Mean ASR"], rows)
    say()
    say(f"Test: {summary.detector} at α = {summary.alpha:g}")
    say(f"Fingerprint: {summary.fingerprint}")


def _show_members(summary: "PoolSummary") -> None:
    rows = (
        [
            member.name,
            member.attack or "clean",
            None if member.target_class is None else summary.classes[member.target_class],
            figure(member.accuracy),
            figure(member.asr),
        ]
        for member in summary.members
    )
    table(["Member", "Kind", "Target", "Accuracy", "ASR"], rows, text_columns=3)
    say()
    for reason in summary.set_aside.values():
        say(reason)
    _show_kinds(summary)
