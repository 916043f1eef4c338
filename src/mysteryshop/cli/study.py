"""`study`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast, get_args

from typer import Argument, Option

import mysteryshop
from mysteryshop.cli.options import Device, Json, MovedTask, PoolFolder
from mysteryshop.cli.output import present, say, table, working
from mysteryshop.research.studies import StudyName

if TYPE_CHECKING:
    from mysteryshop.research.studies.results import Study

_PROBES = "test, train, random, adversarial or inverted; repeatable. Default: the first three, which are cheap."


def study(
    name: Annotated[str, Argument(metavar="NAME", help=f"{', '.join(get_args(StudyName))}.")],
    pool: PoolFolder,
    out: Annotated[Path | None, Option(metavar="DIR", help="Write CSV, JSON and SVG files here.")] = None,
    probes: Annotated[list[str] | None, Option(metavar="SET", help=_PROBES)] = None,
    detector: Annotated[list[str] | None, Option(metavar="NAME", help="Another detector; repeatable.")] = None,
    images: Annotated[int | None, Option(help="Images per probe set. Default: a whole split.")] = None,
    attack: Annotated[list[str] | None, Option(metavar="NAME", help="Only this attack's members; repeatable.")] = None,
    min_asr: Annotated[float | None, Option(help="Leave out backdoors with a lower ASR.")] = None,
    most: Annotated[int | None, Option(help="At most this many members of each kind.")] = None,
    test_share: Annotated[float | None, Option(help="pool-size, mixed: the share to test on. Default: 0.3.")] = None,
    draws: Annotated[int | None, Option(help="pool-size: sub-pools of each size. Default: 500.")] = None,
    robust_images: Annotated[int | None, Option(help="health: run AutoAttack on this many test images.")] = None,
    epsilon: Annotated[float | None, Option(help="health: AutoAttack's radius. Default: the recipe's.")] = None,
    task: MovedTask = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Repeat one of the mystery shopping paper's experiments on a pool."""
    options: dict[str, Any] = {"probes": probes, "detectors": detector, "images": images, "attacks": attack}
    options |= {"min_asr": min_asr, "most": most, "test_share": test_share, "draws": draws}
    options |= {"robust_images": robust_images, "epsilon": epsilon}
    given = {key: value for key, value in options.items() if value is not None}
    with working():
        result = mysteryshop.run_study(cast(StudyName, name), pool, out=out, task=task, device=device, **given)
    present(result, as_json, _show)
    if not as_json:
        say(f"Tables and plots are in {out}." if out else "Add --out DIR for CSV, JSON and plots.", "dim")


def _show(result: "Study") -> None:
    for shown in result.tables:
        if not shown.detail:
            headers, rows = shown.for_reading()
            numbers = [any(isinstance(row[header], int | float) for row in shown.rows) for header in headers]
            say(shown.title, "bold")
            table(headers, rows, text_columns=numbers.index(True))
            say()
    for note in result.notes:
        say(note, "dim")
    say("In brackets: 95% intervals.", "dim")
