"""Running a study by name."""

from collections.abc import Callable, Sequence
from pathlib import Path

from pydantic import ValidationError

from mysteryshop.detectors.methods.model_distance import ProbeSet
from mysteryshop.errors import TaskError, suggest
from mysteryshop.files import PathLike
from mysteryshop.hardware import Device
from mysteryshop.pools.integrity import check_pool
from mysteryshop.pools.pool import PoolLike, open_pool
from mysteryshop.records import explain
from mysteryshop.research.studies import StudyName
from mysteryshop.research.studies.adaptive import adaptive
from mysteryshop.research.studies.design import design_space, inversion, significance
from mysteryshop.research.studies.generalisation import mixed, transfer
from mysteryshop.research.studies.health import health
from mysteryshop.research.studies.pool_size import pool_size
from mysteryshop.research.studies.results import DRAWS, TEST_SHARE, Findings, Settings, Study
from mysteryshop.research.studies.selection import Selection
from mysteryshop.runtime.placement import local_workers
from mysteryshop.tasks.task import TaskLike
from mysteryshop.verdicts.results import PoolUsed

_MEMBERS = ("attacks", "min_asr", "most")
_DETECTORS = ("probes", "detectors", "images")

# Each study, and the settings that it reads.
_STUDIES: dict[StudyName, tuple[Callable[[Selection], Findings], tuple[str, ...]]] = {
    "design-space": (design_space, (*_MEMBERS, "probes", "images")),
    "significance": (significance, (*_MEMBERS, *_DETECTORS)),
    "pool-size": (pool_size, (*_MEMBERS, *_DETECTORS, "test_share", "draws")),
    "adaptive": (adaptive, ("attacks", "most", *_DETECTORS)),
    "transfer": (transfer, (*_MEMBERS, *_DETECTORS)),
    "mixed": (mixed, (*_MEMBERS, *_DETECTORS, "test_share")),
    "inversion": (inversion, _MEMBERS),
    "health": (health, (*_MEMBERS, "images", "robust_images", "epsilon")),
}


def run_study(
    name: StudyName,
    pool: PoolLike,
    *,
    out: PathLike | None = None,
    probes: Sequence[ProbeSet] = (),
    detectors: Sequence[str] = (),
    images: int | None = None,
    attacks: Sequence[str] = (),
    min_asr: float = 0.0,
    most: int | None = None,
    test_share: float = TEST_SHARE,
    draws: int = DRAWS,
    robust_images: int = 0,
    epsilon: float | None = None,
    task: TaskLike | None = None,
    device: Device = None,
) -> Study:
    """One of the paper's experiments on the members of `pool`. With `out`, its files are written to that folder.

    The paper's detector runs on each of `probes`, with `images` of each, beside any other `detectors`. With neither
    given, it runs on test, train and random probes. `attacks`, `min_asr` and `most` (of each kind) choose the members.
    `test_share` of them form the test pool where there is one, and `draws` counts the sub-pools of each size. Robust
    accuracy is measured on `robust_images` test images, at `epsilon` or else the recipe's. A setting that the study
    does not read is an error.
    """
    if name not in _STUDIES:
        raise TaskError(f"Unknown study '{name}'. {suggest(name, _STUDIES)}")
    study, read = _STUDIES[name]
    lists = {"probes": probes, "detectors": detectors, "attacks": attacks}
    given: dict[str, object] = {key: [value] if isinstance(value, str) else value for key, value in lists.items()}
    given |= {"images": images, "min_asr": min_asr, "most": most, "test_share": test_share, "draws": draws}
    try:
        settings = Settings.model_validate(given | {"robust_images": robust_images, "epsilon": epsilon})
    except ValidationError as error:
        raise TaskError(explain(error, Settings)) from None
    if unread := [key for key in settings.model_dump(exclude_defaults=True) if key not in read]:
        raise TaskError(f"The study '{name}' has no use for '{unread[0]}'. It takes: {', '.join(read)}.")
    selection = Selection(open_pool(pool, task), settings, local_workers(None, device))
    check_pool(selection.pool, selection.workers.device)
    selection.pool.announce_set_aside()
    folder = None if out is None else Path(out).expanduser()
    if folder:
        folder.mkdir(parents=True, exist_ok=True)  # a bad path shows before hours of work

    findings, pool = study(selection), selection.pool
    result = Study(
        name=name,
        pool=PoolUsed(path=str(pool.path), fingerprint=pool.fingerprint, references=len(pool.references)),
        settings=settings.model_dump(mode="json", include=set(read)),
        tables=findings.tables,
        notes=list(findings.notes),
        plots=findings.plots,
    )
    if folder:
        result.save(folder)
    return result
