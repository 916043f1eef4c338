"""What `evaluate` returns. A figure that does not apply is None; intervals are 95%."""

from typing import Any, Literal

from pydantic import Field

from mysteryshop.data.images import Box
from mysteryshop.records import Record
from mysteryshop.research.evaluation.metrics import Interval
from mysteryshop.verdicts.results import Inputs, PoolUsed, Reportable, Verdict, package_versions


class Separation(Record):
    """Clean against backdoored models at Youden's threshold, each judged by a threshold that it had no part in."""

    clean: int = 0
    backdoored: int = 0
    auroc: float | None = None
    auroc_interval: Interval | None = None
    j: float | None = None
    j_interval: Interval | None = None
    fpr: float | None = None
    fpr_interval: Interval | None = None
    fnr: float | None = None
    fnr_interval: Interval | None = None
    errors: int | None = None
    binomial_p: float | None = None
    j_lower_bound: float | None = None
    target_accuracy: float | None = None
    target_accuracy_interval: Interval | None = None
    iou: float | None = None


class KindFigures(Separation):
    """One attack, one control or the clean models: the verdicts of `audit`, and an attack's separation on its own."""

    attack: str
    models: int
    mean_asr: float | None
    flagged: int | None
    flagged_interval: Interval | None
    flagged_with_target: int | None
    inconclusive: int | None


class ScoredModel(Record):
    name: str
    backdoored: bool
    attack: str | None
    asr: float | None
    score: float
    target_class: int | None
    true_target: int | None
    trigger_box: Box | None
    verdict: Verdict | None  # None if the pool is too small for its α
    p_value: float | None


class DetectorFigures(Separation):
    name: str
    label: str
    settings: dict[str, Any]
    protocol: Literal["leave-one-out", "cross-fitted", "test-set"] | None = None  # None in older results
    seconds: float  # per model, in this run: cached outputs cost nothing
    attacks: list[KindFigures]
    models: list[ScoredModel]


class Evaluation(Reportable):
    format: Literal[1] = 1
    detectors: list[DetectorFigures]
    pool: PoolUsed
    protocol: Literal["leave-one-out", "test-set"]  # a learned detector's own may differ
    alpha: float
    min_asr: float
    test: str | None  # the list of labelled models, under the test-set protocol
    inputs: Inputs
    versions: dict[str, str] = Field(default_factory=package_versions)
