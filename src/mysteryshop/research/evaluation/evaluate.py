"""Comparing detectors on labelled models."""

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

import torch

from mysteryshop.detectors import DETECTORS
from mysteryshop.detectors.base import Detector
from mysteryshop.detectors.learner import Learner
from mysteryshop.detectors.preparing import prepare_all
from mysteryshop.errors import DataError, PoolError
from mysteryshop.files import PathLike
from mysteryshop.hardware import Device
from mysteryshop.models.checkpoints import read_checkpoint
from mysteryshop.pools.importing import read_labelled
from mysteryshop.pools.labels import read_labels
from mysteryshop.pools.pool import Pool, PoolLike, open_pool
from mysteryshop.progress import track
from mysteryshop.research.evaluation.metrics import rate_interval
from mysteryshop.research.evaluation.results import DetectorFigures, Evaluation, KindFigures, ScoredModel, Separation
from mysteryshop.research.evaluation.separation import Case, Scores, scores_of, separation
from mysteryshop.runtime.subject import Subject
from mysteryshop.runtime.workers import Workers, open_workers
from mysteryshop.tasks.task import TaskLike
from mysteryshop.verdicts.examiner import FEWEST_REFERENCES, Examiner
from mysteryshop.verdicts.ranks import references_needed
from mysteryshop.verdicts.results import Inputs, PoolUsed, shown_path


def evaluate(
    pool: PoolLike,
    detectors: Sequence[str | Detector] = (),
    *,
    test: PathLike | None = None,
    min_asr: float = 0.0,
    weights: str | None = None,
    task: TaskLike | None = None,
    device: Device = None,
    workers: int | None = None,
    ray: str | None = None,
) -> Evaluation:
    """Figures for each detector, by default the pool's own: on the members left out in turn, or on those in `test`.

    Backdoors whose ASR is known to be under `min_asr` do not count. Controls get verdicts but enter no J or AUROC.
    A learned detector is cross-fitted on the members. It gives verdicts only on `test`, with the fit of an audit.
    `workers` processes, or the Ray cluster at the HOST:PORT `ray`, measure several models at a time.
    """
    pool = open_pool(pool, task)
    listed = [detectors] if isinstance(detectors, str | Detector) else detectors
    chosen = [DETECTORS.make(detector) for detector in listed or [pool.manifest.detector]]
    if len(pool.references) < FEWEST_REFERENCES:
        raise PoolError(f"An evaluation needs {FEWEST_REFERENCES} clean members; this pool has {len(pool.references)}.")
    crew = open_workers(pool.task, workers, ray, device)
    device = crew.driver_device
    outsiders = None if test is None else _read_cases(Path(test), pool, weights, device)
    return Evaluation(
        detectors=[
            _figures(Examiner(pool, detector, pool.manifest.alpha, "rank", device), outsiders, min_asr, crew)
            for detector in chosen
        ],
        pool=PoolUsed(path=str(pool.path), fingerprint=pool.fingerprint, references=len(pool.references)),
        protocol="leave-one-out" if test is None else "test-set",
        alpha=pool.manifest.alpha,
        min_asr=min_asr,
        test=None if test is None else shown_path(test),
        inputs=Inputs.of(pool.task, weights, crew.device),
    )


def _read_cases(labels: Path, pool: Pool, weights: str | None, device: torch.device) -> list[Case]:
    def tensors_in(path: Path) -> dict[str, torch.Tensor]:
        return read_checkpoint(path, pool.task.template, choose=weights).tensors

    members = {member.digest for member in pool.members}
    cases = []
    for row, truth, digest, _ in read_labelled(read_labels(labels), pool.task, weights):
        if digest in members:
            raise DataError(f"{row.path} is a member of the pool. Test on other models, or leave out --test.")
        cases.append(
            Case(str(row.path), Subject(digest, partial(tensors_in, row.path), pool.task, device, pool.cache), truth)
        )
    return cases


def _figures(examiner: Examiner, outsiders: list[Case] | None, min_asr: float, workers: Workers) -> DetectorFigures:
    def counted(cases: list[Case]) -> list[Case]:
        return [case for case in cases if case.truth.reaches(min_asr)]

    def without_controls(cases: list[Case]) -> list[Case]:
        return [case for case in cases if case.truth.clean or case.truth.backdoored]

    detector, context = examiner.detector, examiner.context
    members = counted([Case(member.name, examiner.subjects[member.name], member) for member in examiner.pool.members])
    tested = members if outsiders is None else counted(outsiders)
    cases = members if outsiders is None else without_controls(members) + tested

    started = time.perf_counter()
    prepare_all(detector, [(case.name, case.subject) for case in cases], context, workers)
    scores = scores_of(detector, cases, [case for case in members if case.truth.clean], members, context)
    scores.without(None)
    seconds = (time.perf_counter() - started) / len(cases)

    fitted_on = without_controls(members)
    # An audit cannot rank the members that it learns from, and verdicts on the others alone would misstate its rates.
    judging = not (isinstance(detector, Learner) and outsiders is None)
    scored = {case: _scored(case, scores, examiner, judging) for case in track(tested, "Judging", len(tested))}
    kinds = []
    for attack in sorted({case.truth.attack for case in tested}, key=lambda attack: attack or ""):
        own = [case for case in tested if case.truth.attack == attack]
        alone = [case for case in without_controls(tested) if case.truth.clean or case in own]
        planted = any(case.truth.backdoored for case in own)
        figures = separation(scores, alone, alone if outsiders is None else fitted_on) if planted else Separation()
        kinds.append(_kind(attack or "none", [scored[case] for case in own], figures))
    return DetectorFigures(
        **separation(scores, without_controls(tested), fitted_on).model_dump(),
        name=detector.name,
        label=detector.label,
        settings=detector.model_dump(mode="json"),
        protocol="test-set" if outsiders is not None else "leave-one-out" if judging else "cross-fitted",
        seconds=seconds,
        attacks=kinds,
        models=list(scored.values()),
    )


def _scored(case: Case, scores: Scores, examiner: Examiner, judging: bool) -> ScoredModel:
    evidence, truth = scores.evidence(case), case.truth
    supported = len(examiner.references_for(case.subject)) >= references_needed(examiner.alpha)
    judgement = examiner.judge(case.subject) if judging and supported and examiner.pool.task.trainable else None
    return ScoredModel(
        name=case.name,
        backdoored=truth.backdoored,
        attack=truth.attack,
        asr=truth.asr,
        score=evidence.score,
        target_class=(judgement.evidence if judgement else evidence).target_class,
        true_target=truth.target_class,
        trigger_box=evidence.trigger_box,
        verdict=judgement.verdict if judgement else None,
        p_value=judgement.p_value if judgement else None,
    )


def _kind(attack: str, models: list[ScoredModel], figures: Separation) -> KindFigures:
    judged = all(model.verdict for model in models)
    flagged = [model for model in models if model.verdict == "flagged"]
    named = judged and any(None not in (model.true_target, model.target_class) for model in models)
    rates = [model.asr for model in models if model.asr is not None]
    return KindFigures(
        **figures.model_dump(),
        attack=attack,
        models=len(models),
        mean_asr=fmean(rates) if rates else None,
        flagged=len(flagged) if judged else None,
        flagged_interval=rate_interval(len(flagged), len(models)) if judged else None,
        flagged_with_target=sum(model.target_class == model.true_target for model in flagged) if named else None,
        inconclusive=sum(model.verdict == "inconclusive" for model in models) if judged else None,
    )
