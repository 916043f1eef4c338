"""Training references only when a sequential test asks for them."""

import os
from dataclasses import replace
from pathlib import Path

from mysteryshop.detectors import DETECTORS
from mysteryshop.detectors.base import Detector
from mysteryshop.errors import PoolError
from mysteryshop.pools.build import build_pool
from mysteryshop.pools.failures import least_accuracy
from mysteryshop.pools.members import accuracy_measurement
from mysteryshop.pools.pool import Pool, PoolLike, check_alpha, open_pool, writing_to
from mysteryshop.progress import console
from mysteryshop.runtime.subject import Subject
from mysteryshop.tasks.task import TaskLike, load_task
from mysteryshop.text import printable
from mysteryshop.verdicts.rank_test import Judgement, RankTest
from mysteryshop.verdicts.results import Growth, Rule
from mysteryshop.verdicts.scorer import bind
from mysteryshop.verdicts.sequential import FIRST_STAGE, full_size, stop_early

_INSTEAD = "Train the pool with `pool build`, and audit without --grow."


def pool_to_grow(
    pool: PoolLike,
    task: TaskLike | None,
    detector: str | Detector | None,
    alpha: float | None,
    rule: Rule,
    same_provider: bool,
) -> Pool:
    """The pool as it is now, or an empty one for `task` with this test as its own. Refusals come before any work."""
    if same_provider:
        raise PoolError(f"The test of a provider cannot stop early. {_INSTEAD}")
    if rule != "rank":
        raise PoolError(f"Only the rank rule can stop early, not '{rule}'. {_INSTEAD}")
    if alpha is not None:
        check_alpha(alpha)
    chosen = DETECTORS.make(detector) if detector else None
    if isinstance(pool, Pool):
        task, pool = task or pool.task, pool.path
    path = Path(pool).expanduser()
    if not path.is_file() and not any(path.glob("[!.]*")):
        if task is None:
            raise PoolError(f"There is no pool at {path}. To start one, give --task as well (in Python, task=).")
        _refuse_learner(chosen)
        task = load_task(task)
        task.training()
        task.untrained(0)  # any fault in the architecture shows before a folder is made
        with writing_to(path, task, seed=None, detector=chosen.label if chosen else None, alpha=alpha):
            console.print(printable(f"Started a new pool in {path}"))

    opened = open_pool(path, task)
    _refuse_learner(chosen or DETECTORS.make(opened.manifest.detector))
    have, needed = len(opened.references), full_size(alpha or opened.manifest.alpha)
    if have < needed:
        opened.refuse_other_trainers(imported=False)
        if not os.access(opened.path, os.W_OK):
            raise PoolError(
                f"The pool {opened.path} has {have} of the {needed} references that the test may need, and cannot "
                "grow: it is read-only. Audit against a copy."
            )
    return opened


def _refuse_learner(detector: Detector | None) -> None:
    if detector and detector.fewest_examples:
        raise PoolError(f"'{detector.name}' learns from a finished pool, so it cannot grow one. {_INSTEAD}")


class Grower:
    """Puts models to the sequential test, and keeps the pool as large as that needs."""

    def __init__(self, test: RankTest, workers: int | None) -> None:
        self.test, self.workers = test, workers
        self.at_start, self.used = len(test.scorer.references), 0
        self._full = full_size(test.alpha)

    def judge(self, subject: Subject) -> Judgement:
        judgement = stop_early(subject, self.test.alpha, lambda count: self._grown(count, subject))
        judgement = judgement or self._grown(max(self._full, self.at_start), subject).judge(subject)
        self.used = max(self.used, len(judgement.comparison.reference_scores))
        return judgement

    def as_far_as_used(self) -> RankTest:
        """Without references that spare workers trained ahead, on which no result may depend."""
        scorer = self.test.scorer
        return replace(self.test, scorer=replace(scorer, references=scorer.references[: max(self.at_start, self.used)]))

    def record(self) -> Growth:
        scorer = self.test.scorer
        trained = len(scorer.references) - self.at_start
        return Growth(used=self.used, trained=trained, full=self._full, fingerprint=scorer.pool.fingerprint)

    def _sound_references(self, subject: Subject) -> int:
        """If every run so far has failed, only the subject shows it."""
        pool = self.test.scorer.pool
        own = float(subject.measure(accuracy_measurement(subject.task))["accuracy"])
        others = [run.accuracy for run in pool.references if run.digest != subject.digest]
        least = least_accuracy([own, *others], pool.guessing, kept=1)
        return min(len(self.test.references_for(subject)), sum(accuracy >= least for accuracy in others))

    def _grown(self, count: int, subject: Subject) -> RankTest:
        """Unless workers were asked for, none trains ahead: that saves time, but costs training runs."""
        while self._sound_references(subject) < count and len(self.test.scorer.references) < self._full:
            scorer, pool = self.test.scorer, self.test.scorer.pool
            wanted = min(self._full, max(count, FIRST_STAGE, len(scorer.references) + (self.workers or 1)))
            console.print(f"Growing the pool to {wanted} of at most {self._full} references")
            grown = build_pool(
                pool.task, pool.path, clean=wanted, backdoored=0, workers=self.workers, device=scorer.workers.device
            )
            self.test = replace(self.test, scorer=bind(scorer.detector, grown, wanted, scorer.workers, scorer))
        return self.test
