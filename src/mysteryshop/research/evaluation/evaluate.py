"""Comparing detectors on labelled models."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean

import torch

from mysteryshop.detectors import DETECTORS
from mysteryshop.detectors.base import Detector
from mysteryshop.detectors.examples import Example, named
from mysteryshop.errors import DataError, PoolError
from mysteryshop.files import PathLike
from mysteryshop.hardware import Device
from mysteryshop.models.checkpoints import read_checkpoint
from mysteryshop.pools.importing import read_labelled
from mysteryshop.pools.integrity import check_pool
from mysteryshop.pools.labels import read_labels
from mysteryshop.pools.pool import Pool, PoolLike, open_pool
from mysteryshop.progress import track
from mysteryshop.research.evaluation.metrics import rate_interval
from mysteryshop.research.evaluation.results import DetectorFigures, Evaluation, KindFigures, ScoredModel, Separation
from mysteryshop.research.evaluation.separation import Scores, scores_of, separation
from mysteryshop.runtime.measure import measure
from mysteryshop.runtime.placement import open_workers
from mysteryshop.runtime.subject import Subject
from mysteryshop.tasks.task import TaskLike
from mysteryshop.verdicts.rank_test import RankTest
from mysteryshop.verdicts.ranks import FEWEST_REFERENCES, references_needed
from mysteryshop.verdicts.results import Inputs, PoolUsed, shown_path
from mysteryshop.verdicts.scorer import bind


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
    crew, alpha = open_workers(pool.task, workers, ray, device), pool.manifest.alpha
    check_pool(pool, crew.driver_device)
    pool.announce_set_aside()
    outsiders = None if test is None else _read_examples(Path(test), pool, weights, crew.driver_device)
    wanted = max(FEWEST_REFERENCES, references_needed(alpha))
    return Evaluation(
        detectors=[_figures(RankTest(bind(one, pool, wanted, crew), alpha), outsiders, min_asr) for one in chosen],
        pool=PoolUsed(path=str(pool.path), fingerprint=pool.fingerprint, references=len(pool.references)),
        protocol="leave-one-out" if test is None else "test-set",
        alpha=alpha,
        min_asr=min_asr,
        test=None if test is None else shown_path(test),
        inputs=Inputs.of(pool.task, weights, crew.device),
    )


def _read_examples(labels: Path, pool: Pool, weights: str | None, device: torch.device) -> list[Example]:
    def tensors_in(path: Path) -> dict[str, torch.Tensor]:
        return read_checkpoint(path, pool.task.template, choose=weights).tensors

    examples = []
    for row, truth, digest, _ in read_labelled(read_labels(labels), pool.task, weights):
        if digest in pool.by_digest:
            raise DataError(f"{row.path} is a member of the pool. Test on other models, or leave out --test.")
        subject = Subject(digest, partial(tensors_in, row.path), pool.task, device)
        examples.append(Example(subject, truth, str(row.path)))
    return examples


def _figures(test: RankTest, outsiders: list[Example] | None, min_asr: float) -> DetectorFigures:
    def counted(models: list[Example]) -> list[Example]:
        return [model for model in models if model.truth.reaches(min_asr)]

    def without_controls(models: list[Example]) -> list[Example]:
        return [model for model in models if model.truth.clean or model.truth.backdoored]

    scorer, detector, context = test.scorer, test.scorer.detector, test.scorer.context
    members = tested = counted(
        [scorer.pool.example(member, scorer.workers.driver_device, scorer.cache) for member in scorer.pool.counted]
    )
    if outsiders is not None:
        tested = [replace(one, subject=replace(one.subject, cache=scorer.cache)) for one in counted(outsiders)]
    models = members if outsiders is None else without_controls(members) + tested

    started = time.perf_counter()
    measure(named(models), detector.measurements(context), scorer.workers, detector.label)
    scores = scores_of(detector, models, [model for model in members if model.truth.clean], members, context)
    scores.without(None)
    seconds = (time.perf_counter() - started) / len(models)

    fitted_on = without_controls(members)
    # An audit cannot rank the members that it learns from, and verdicts on the others alone would misstate its rates.
    judging = not detector.fewest_examples or outsiders is not None
    scored = {model: _scored(model, scores, test, judging) for model in track(tested, "Judging", len(tested))}
    kinds = []
    for attack in sorted({model.truth.attack for model in tested}, key=lambda attack: attack or ""):
        own = [model for model in tested if model.truth.attack == attack]
        alone = [model for model in without_controls(tested) if model.truth.clean or model in own]
        planted = any(model.truth.backdoored for model in own)
        figures = separation(scores, alone, alone if outsiders is None else fitted_on) if planted else Separation()
        kinds.append(_kind(attack or "none", [scored[model] for model in own], figures))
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


def _scored(model: Example, scores: Scores, test: RankTest, judging: bool) -> ScoredModel:
    evidence, truth = scores.evidence(model), model.truth
    supported = len(test.references_for(model.subject)) >= references_needed(test.alpha)
    judgement = test.judge(model.subject) if judging and supported and test.scorer.pool.task.trainable else None
    return ScoredModel(
        name=model.name,
        backdoored=truth.backdoored,
        attack=truth.attack,
        asr=truth.asr,
        score=evidence.score,
        target_class=(judgement.comparison.evidence if judgement else evidence).target_class,
        true_target=truth.target_class,
        trigger_box=evidence.trigger_box,
        verdict=judgement.verdict if judgement else None,
        p_value=judgement.comparison.p_value if judgement else None,
    )


def _kind(attack: str, models: list[ScoredModel], figures: Separation) -> KindFigures:
    judged = all(model.verdict for model in models)
    flagged = [model for model in models if model.verdict == "flagged"]
    targeted = judged and any(None not in (model.true_target, model.target_class) for model in models)
    rates = [model.asr for model in models if model.asr is not None]
    return KindFigures(
        **figures.model_dump(),
        attack=attack,
        models=len(models),
        mean_asr=fmean(rates) if rates else None,
        flagged=len(flagged) if judged else None,
        flagged_interval=rate_interval(len(flagged), len(models)) if judged else None,
        flagged_with_target=sum(model.target_class == model.true_target for model in flagged) if targeted else None,
        inconclusive=sum(model.verdict == "inconclusive" for model in models) if judged else None,
    )
