"""What `audit` and `scan` return. Their JSON is a contract."""

import os
from collections.abc import Iterable
from importlib.metadata import version
from platform import python_version
from typing import Any, Literal, cast

from pydantic import Field

from mysteryshop.data.images import Box
from mysteryshop.detectors.base import Detector, EvidenceKind
from mysteryshop.files import PathLike
from mysteryshop.records import Record
from mysteryshop.tasks.task import Task
from mysteryshop.training.command import Command

Verdict = Literal["flagged", "no-evidence", "inconclusive", "error"]
Cause = Literal["misfit", "failed-run", "off-recipe", "weak-evidence", "small-pool", "unconfirmed"]
Rule = Literal["rank", "youden"]
INCOMPARABLE: tuple[Cause, ...] = ("misfit", "failed-run", "off-recipe")  # the score of such a model says nothing

_EXIT_CODES: dict[Verdict, int] = {"error": 2, "flagged": 1, "inconclusive": 3, "no-evidence": 0}  # by precedence


class Check(Record):
    """One way in which a model is compared with those that followed the recipe."""

    name: str
    value: float
    reference_low: float
    reference_high: float
    departs: bool


class Exhibit(Record):
    """An image that the suspect puts in the attacked class far more firmly than the references do."""

    source: str  # the kind of probe
    label: str | None = None  # its outside group or its true class
    probability: float
    reference_probability: float
    png: bytes = Field(b"", exclude=True, repr=False)


class ModelResult(Record):
    path: str
    sha256: str | None = None
    verdict: Verdict
    p_value: float | None = None
    score: float | None = None
    bar: float | None = None  # the score that an accusation also takes, if the detector has one
    strength: float | None = None  # the score as a multiple of that
    target_class: int | None = None
    target_name: str | None = None
    trigger_box: Box | None = None
    reasons: list[str]
    precision: str | None = None
    weights: str | None = None  # where in the file the examined tensors were
    member: str | None = None  # its name, if it is one of the pool's own models
    misfit: str | None = None  # why the model and the task do not belong together
    cause: Cause | None = None  # of an inconclusive verdict
    evidence_kind: EvidenceKind | None = None
    stopped_early: bool = False  # a sequential test was settled before the pool was full
    reference_scores: list[float] = []
    class_scores: list[float] | None = None
    shares: dict[str, float] = {}
    checks: list[Check] = []
    exhibits: list[Exhibit] = []


class ProviderResult(Record):
    verdict: Verdict
    p_value: float | None = None
    reasons: list[str]


class Power(Record):
    """What the same test makes of this pool's planted backdoors of one kind."""

    attack: str
    members: int
    flagged: int
    inconclusive: int
    undecided: int = 0  # not yet cleared when a sequential test ran out of references
    mean_asr: float | None


class Growth(Record):
    """What a sequential audit took, in references."""

    used: int  # by the delivery that needed most
    trained: int
    full: int  # needed to flag
    fingerprint: str  # of the pool as the audit left it


class DetectorUsed(Record):
    name: str
    label: str  # as `--detector` takes it
    settings: dict[str, Any]
    version: str | None = None
    glossary: dict[str, str] = {}  # of the terms in a model's `shares`

    @classmethod
    def of(cls, detector: Detector) -> "DetectorUsed":
        settings, version = detector.model_dump(mode="json"), detector.version
        return cls(
            name=detector.name, label=detector.label, settings=settings, version=version, glossary=detector.glossary
        )


class PoolUsed(Record):
    path: str
    fingerprint: str
    references: int


class Inputs(Record):
    """What else it takes to repeat a result."""

    task: str | None  # None if it was made in Python
    architecture: str | None  # likewise
    recipe: dict[str, Any] | None
    command: list[str] | None = None  # of the trainer
    test_data: str  # a digest
    weights: str | None
    device: str

    @classmethod
    def of(cls, task: Task, weights: str | None, device: object) -> "Inputs":
        return cls(
            task=shown_path(task.folder.resolve() / task.path.name) if task.path else None,
            architecture=task.architecture if isinstance(task.architecture, str) else None,
            recipe=task.recipe.model_dump(mode="json", exclude_none=True) if task.recipe else None,
            command=list(task.trainer.command) if isinstance(task.trainer, Command) else None,
            test_data=task.data.test.digest,
            weights=weights,
            device=str(device),
        )


def shown_path(path: PathLike) -> str:
    return os.fsencode(path).decode(errors="backslashreplace")


def package_versions() -> dict[str, str]:
    return {"python": python_version(), **{name: version(name) for name in ("mysteryshop", "torch", "numpy")}}


class Reportable(Record):
    def _repr_html_(self) -> str:
        # A notebook asks the result itself. This is the one import that runs the wrong way, as pyproject.toml says.
        from mysteryshop.report.pages import notebook_view

        return notebook_view(cast("Any", self))


class Results(Reportable):
    format: Literal[1] = 1
    models: list[ModelResult]
    detector: DetectorUsed
    classes: tuple[str, ...]
    inputs: Inputs
    notes: list[str] = []
    versions: dict[str, str] = Field(default_factory=package_versions)

    @property
    def exit_code(self) -> int:
        return _exit_code(model.verdict for model in self.models)


class Audit(Results):
    pool: PoolUsed
    alpha: float
    rule: Rule
    threshold: float | None = None  # under the Youden rule
    exploratory: bool  # the test is not the one that the pool's fingerprint commits to
    power: list[Power] = []
    backdoors_fitted_on: int = 0  # by a learned detector, and so left out of `power`
    left_out: str | None = None  # the parts of the test that could not run on this task or these models
    set_aside: list[str] = []  # why members of the pool did not count
    provider: ProviderResult | None = None
    growth: Growth | None = None

    @property
    def exit_code(self) -> int:
        return _exit_code(judged.verdict for judged in (*self.models, self.provider) if judged)


def _exit_code(verdicts: Iterable[Verdict]) -> int:
    given = set(verdicts)
    return next((code for verdict, code in _EXIT_CODES.items() if verdict in given), _EXIT_CODES["error"])
