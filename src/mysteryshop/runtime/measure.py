"""Measuring many models: workers compute what the cache lacks, and this process stores it."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import torch

from mysteryshop.errors import ModelError
from mysteryshop.progress import track
from mysteryshop.runtime.cache import Cache, Tensors
from mysteryshop.runtime.subject import Measurement, Subject
from mysteryshop.runtime.workers import Workers

_Job = tuple[str, Subject, list[Measurement]]


def measure(
    subjects: Iterable[tuple[str, Subject]], measurements: Sequence[Measurement], workers: Workers, title: str
) -> None:
    """Afterwards, `subject.measure` answers each of these from its cache. The names serve only in errors."""
    jobs: dict[str, _Job] = {}
    distinct = {measurement.key: measurement for measurement in measurements}.values()
    for name, subject in subjects:
        if missing := [one for one in distinct if subject.key_of(one) not in subject.cache]:
            jobs[subject.digest] = name, subject, missing
    for digest, results in track(_results(deque(jobs.values()), workers), title, len(jobs)) if jobs else ():
        _, subject, missing = jobs[digest]
        for measurement, tensors in zip(missing, results, strict=True):
            subject.cache.fetch(subject.key_of(measurement), tensors.copy)


def _results(waiting: deque[_Job], workers: Workers) -> Iterator[tuple[str, list[Tensors]]]:
    for job in workers.driver_share(waiting):
        yield _work(_with_weights(job), workers.driver_device)
    yield from workers.run(_work, map(_with_weights, waiting), len(waiting))


def _with_weights(job: _Job) -> _Job:
    """They are read once, and here: a worker may not see this machine's files."""
    name, subject, measurements = job
    return name, replace(subject, weights=dict(subject.weights()).copy, cache=Cache()), measurements


def _work(job: _Job, device: torch.device) -> tuple[str, list[Tensors]]:
    name, subject, measurements = job
    try:
        return subject.digest, list(map(replace(subject, device=device).compute, measurements))
    except ModelError as error:
        raise ModelError(f"{name}: {error}") from None
