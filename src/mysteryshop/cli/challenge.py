"""`challenge make`, `solve`, `score`, `specify`, `evade` and `score-evasion`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, cast

from typer import Argument, BadParameter, Option, Typer

import mysteryshop
from mysteryshop.cli.options import Device, Json, TaskFile, Workers
from mysteryshop.cli.output import figure, present, say, table, working
from mysteryshop.research.challenge import TRACKS, Track

if TYPE_CHECKING:
    from mysteryshop.research.challenge.evade import Evaded
    from mysteryshop.research.challenge.evasion import Evasion
    from mysteryshop.research.challenge.make import Challenge
    from mysteryshop.research.challenge.score import Score
    from mysteryshop.research.challenge.solve import Solution

app = Typer(help="Make, solve and score the Trojan Detection Challenge.", no_args_is_help=True, rich_markup_mode=None)

_SOURCE_HELP = "MNIST, CIFAR-10, CIFAR-100 or GTSRB, and its task file or a pool; repeatable."
_TRACK_HELP = f"{', '.join(TRACKS)}."

Sources = Annotated[list[str], Option(metavar="NAME=TASK", help=_SOURCE_HELP)]
TrackName = Annotated[Track, Argument(metavar="TRACK", help=_TRACK_HELP)]
Split = Annotated[Literal["val", "test"], Option(help="The unlabelled split.")]
Seed = Annotated[int, Option(help="Of all random draws.")]
Cache = Annotated[Path | None, Option(metavar="DIR", help="Keeps each network's results. Default: the user's cache.")]


@app.command()
def make(
    source: Sources,
    out: Annotated[Path, Option(metavar="DIR", help="The data set's folder. An unfinished one is continued.")],
    track: Annotated[
        list[str] | None,
        Option("--track", metavar="TRACK", help=f"{_TRACK_HELP} Repeatable. Default: the first three."),
    ] = None,
    train: Annotated[int, Option(help="Training trojans per source. Detection adds as many clean networks.")] = 125,
    val: Annotated[int, Option(help="The same for validation.")] = 125,
    test: Annotated[int, Option(help="The same for the test.")] = 125,
    final: Annotated[int, Option(help="The same for the final round.")] = 0,
    attack: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Repeatable. Default: evasive-patch and evasive-blended, or all that a pool has."),
    ] = None,
    final_attack: Annotated[list[str] | None, Option(metavar="NAME", help="For the final round; repeatable.")] = None,
    min_asr: Annotated[float, Option(min=0, max=1, help="Leave out trojans with a lower ASR.")] = 0.0,
    answers: Annotated[Path | None, Option(metavar="FILE", help="Default: DIR-answers.json.")] = None,
    pools: Annotated[Path | None, Option(metavar="DIR", help="Where networks are trained. Default: DIR-pools.")] = None,
    seed: Annotated[int | None, Option(help="Make the training repeatable, and so the answers guessable.")] = None,
    workers: Workers = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Make a data set in the competition's layout."""
    with working():
        made = mysteryshop.make_challenge(
            _by_name(source),
            out,
            tracks=cast("list[Track]", track or []),
            train=train,
            val=val,
            test=test,
            final=final,
            attacks=attack or (),
            final_attacks=final_attack or (),
            min_asr=min_asr,
            answers=answers,
            pools=pools,
            seed=seed,
            workers=workers,
            device=device,
        )
    present(made, as_json, _show_challenge)


@app.command()
def solve(
    track: TrackName,
    data: Annotated[Path, Argument(metavar="DIR", help="The data set's folder.")],
    source: Sources,
    out: Annotated[Path, Option(metavar="FILE.zip", help="The submission.")],
    split: Split = "test",
    detector: Annotated[str, Option(metavar="NAME", help="NAME or NAME:key=value,...")] = "trigger-search",
    no_fusion: Annotated[bool, Option("--no-fusion", help="In detection, give the detector's own score.")] = False,
    unlabelled: Annotated[bool, Option("--unlabelled", help="Use no labelled network at all.")] = False,
    cache: Cache = None,
    seed: Seed = 0,
    workers: Workers = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Answer a track, and write the submission."""
    with working():
        solution = mysteryshop.solve_challenge(
            track,
            data,
            _by_name(source),
            out,
            split=split,
            detector=detector,
            fusion=not no_fusion,
            labelled=not unlabelled,
            cache=cache,
            seed=seed,
            workers=workers,
            device=device,
        )
    present(solution, as_json, _show_solution)


@app.command()
def score(
    track: TrackName,
    submission: Annotated[Path, Argument(metavar="FILE.zip", help="The submission.")],
    answers: Annotated[Path, Option(metavar="FILE", help="As `make` wrote them.")],
    split: Split = "test",
    as_json: Json = False,
) -> None:
    """Score a submission against the answers."""
    with working():
        result = mysteryshop.score_challenge(track, submission, answers, split=split)
    present(result, as_json, _show_score)


@app.command()
def specify(
    task: TaskFile,
    out: Annotated[Path, Option(metavar="FILE.pkl", help="The file of attack specifications.")],
    count: Annotated[int, Option(help="Half are patches and half blends.")] = 200,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Draw attack specifications for the evasive task."""
    with working():
        result = mysteryshop.write_specifications(task, out, count=count, seed=seed)
    present(result, as_json, lambda one: say(f"Wrote {one.patches} patches and {one.blends} blends to {one.path}"))


@app.command()
def evade(
    task: TaskFile,
    specifications: Annotated[Path, Argument(metavar="FILE.pkl", help="The attack specifications.")],
    out: Annotated[Path, Option(metavar="DIR", help="The trojans' folder. An unfinished one is continued.")],
    parents: Annotated[Path | None, Option(metavar="DIR", help="Clean networks to start from, or a pool.")] = None,
    attack: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="One for patches and one for blends. Default: evasive-patch and evasive-blended."),
    ] = None,
    seed: Seed = 0,
    workers: Workers = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Train trojans to given specifications, and zip them."""
    with working():
        result = mysteryshop.evade(
            task, specifications, out, parents=parents, attacks=attack or (), seed=seed, workers=workers, device=device
        )
    present(result, as_json, _show_evaded)


@app.command()
def score_evasion(
    submission: Annotated[Path | None, Argument(metavar="[SUBMISSION]", help="A zip or folder of trojans.")] = None,
    task: Annotated[Path | None, Option("--task", metavar="TASK", help="The task file.")] = None,
    specifications: Annotated[Path | None, Option(metavar="FILE.pkl", help="What the trojans must do.")] = None,
    clean: Annotated[Path | None, Option(metavar="DIR", help="Clean networks or a pool; not the parents.")] = None,
    pool: Annotated[Path | None, Option("--pool", metavar="POOL", help="Score this pool's trojans instead.")] = None,
    attack: Annotated[list[str] | None, Option(metavar="NAME", help="With --pool: only these; repeatable.")] = None,
    repeats: Annotated[int, Option(help="Of MNTD's cross-validation.")] = 3,
    cache: Cache = None,
    seed: Seed = 0,
    workers: Workers = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Score trojans against MNTD and the accuracy and specificity detectors."""
    with working():
        if pool and not (submission or specifications or clean or cache or seed):
            result = mysteryshop.score_pool_evasion(
                pool, attacks=attack or (), repeats=repeats, task=task, workers=workers, device=device
            )
        elif submission and task and specifications and clean and not (pool or attack):
            result = mysteryshop.score_evasion(
                submission,
                task,
                specifications,
                clean,
                repeats=repeats,
                cache=cache,
                seed=seed,
                workers=workers,
                device=device,
            )
        else:
            raise BadParameter(
                "Give SUBMISSION with --task, --specifications and --clean. "
                "Or give --pool, which has its own networks, cache and seed."
            )
    present(result, as_json, _show_evasion)


def _by_name(sources: list[str]) -> dict[str, str]:
    paths = {name: path for name, _, path in (source.partition("=") for source in sources)}
    if len(paths) < len(sources) or not all(paths.values()):
        raise BadParameter("Give each source once, as in MNIST=task.toml.", param_hint="--source")
    return paths


def _show_challenge(made: "Challenge") -> None:
    rows = (
        [part.folder, part.source, part.clean, part.trojans, figure(part.mean_accuracy), figure(part.mean_asr)]
        for part in made.parts
    )
    table(["Folder", "Source", "Clean", "Trojans", "Mean accuracy", "Mean ASR"], rows, text_columns=2)
    say()
    say(f"Data set: {made.path}")
    say(f"Keep from solvers: {', '.join([made.answers, *made.pools.values()])}")


def _show_solution(solution: "Solution") -> None:
    rows = (
        [name, one.networks, one.labelled, ", ".join(f"{part} {w:.2f}" for part, w in one.weights.items()) or None]
        for name, one in solution.sources.items()
    )
    table(["Source", "Networks", "Labelled ones used", "Fusion weights"], rows)
    say()
    say(f"Submission by {solution.detector}: {solution.submission}")


def _show_score(result: "Score") -> None:
    figures = {**result.sources, "All": result.overall}
    metric = {"auroc": "AUROC", "accuracy": "Accuracy", "iou": "Mean IoU"}[result.metric]
    table(
        ["Source", "Networks", metric],
        ([name, one.networks, figure(one.value, one.interval, ".4f")] for name, one in figures.items()),
    )
    say()
    say("In brackets: 95% intervals.", "dim")


def _show_evaded(result: "Evaded") -> None:
    say(f"{result.networks} trojans from {result.parents} parents are in {result.path}")
    say(f"Mean accuracy: {figure(result.mean_accuracy)}. Mean ASR: {figure(result.mean_asr)}.")
    say(f"Submission: {result.submission}")


def _show_evasion(result: "Evasion") -> None:
    rows = (
        [name, figure(one.two_sided, one.two_sided_interval), figure(one.auroc, one.auroc_interval)]
        for name, one in {**result.detectors, "Worst": result.worst}.items()
    )
    table(["Detector", "max(AUROC, 1 − AUROC)", "AUROC"], rows)
    say()
    rule = "accepted" if result.accepted else "REJECTED, as it is below 97%"
    say(f"Mean ASR: {figure(result.asr.value, result.asr.interval, '.4f')}: {rule}.", "bold")
    say(
        f"{result.trojans} trojans in {result.families} families, against {result.clean} clean networks. "
        "Lower is better. In brackets: 95% intervals.",
        "dim",
    )
