"""A detector's slow work on many models, done by workers and brought home to each model's cache."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NoReturn

import torch

from mysteryshop.detectors.base import Context, Detector
from mysteryshop.errors import ModelError
from mysteryshop.progress import track
from mysteryshop.runtime.subject import Findings, Subject
from mysteryshop.runtime.workers import Workers

Named = tuple[str, Subject]


class _NotCached(Exception):
    pass


def prepare_all(detector: Detector, models: Sequence[Named], context: Context, workers: Workers) -> None:
    """`detector.prepare` on each model. Their names serve only in messages."""
    if type(detector).prepare is not Detector.prepare:
        for _ in track(_prepared(detector, models, context, workers), detector.label, len(models)):
            pass


def _prepared(detector: Detector, models: Sequence[Named], context: Context, workers: Workers) -> Iterator[None]:
    waiting = deque(models)
    for name, subject in workers.driver_share(waiting):
        with _blaming(name):
            detector.prepare(subject, context)
        yield

    # What a context remembers may hold on to a stand-in for a model, so stand-ins get contexts of their own.
    rehearsal, missing = replace(context, _remembered={}), []
    for name, subject in waiting:
        try:
            with _blaming(name):
                detector.prepare(replace(subject, weights=_refuse), rehearsal)
        except _NotCached:
            missing.append((name, subject))
        else:
            yield

    work = partial(_prepare, detector, replace(context, _remembered={}))
    jobs = ((place, name, subject.detached()) for place, (name, subject) in enumerate(missing))
    for place, findings in workers.run(work, jobs, len(missing)):
        missing[place][1].adopt(findings)
        yield


def _prepare(
    detector: Detector, context: Context, job: tuple[int, str, Subject], device: torch.device
) -> tuple[int, Findings]:
    place, name, subject = job
    with _blaming(name):
        return place, replace(subject, device=device).findings_of(lambda own: detector.prepare(own, context))


def _refuse() -> NoReturn:
    raise _NotCached


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{name}: {error}") from None
