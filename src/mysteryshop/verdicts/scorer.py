"""A detector bound to a pool: the members that it ranks a model among, learns from, and is tried on."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from mysteryshop.detectors.base import Assess, Context, Detector
from mysteryshop.detectors.examples import Example, named
from mysteryshop.errors import ModelError, PoolError
from mysteryshop.pools.kinship import families
from mysteryshop.pools.members import Member
from mysteryshop.pools.pool import Pool
from mysteryshop.runtime.cache import Cache
from mysteryshop.runtime.measure import measure
from mysteryshop.runtime.subject import Measurement, Subject
from mysteryshop.runtime.workers import Workers

_RANKED_SHARE = 1 / 3  # of the clean members, where that is more than α takes
_UNSEEN_SHARE = 1 / 4  # of each attack's members


@dataclass(frozen=True, eq=False)
class Scorer:
    detector: Detector
    pool: Pool
    context: Context
    workers: Workers
    cache: Cache
    references: list[Example]
    failed: list[Example]  # runs that are ranked only if a suspect lowers the accuracy under which one has failed
    planted: list[Example]
    learnt_from: list[Example]

    def measure(self, members: Sequence[tuple[str, Subject]], *more: Measurement) -> None:
        with self._blaming_the_pool():
            measure(members, [*self.detector.measurements(self.context), *more], self.workers, "Measuring the pool")

    @cached_property
    def assess(self) -> Assess:
        """Learning is slow, and so is left until evidence is wanted."""
        self.measure(named(self.learnt_from))
        with self._blaming_the_pool():
            return self.detector.assessor(self.learnt_from, self.context)

    @contextmanager
    def _blaming_the_pool(self) -> Iterator[None]:
        """A fault in one of its models must not be laid at a suspect's door."""
        try:
            yield
        except ModelError as error:
            raise PoolError(f"The pool {self.pool.path} cannot be used. {error}") from None


def bind(
    detector: Detector, pool: Pool, references_wanted: int, workers: Workers, kept: Scorer | None = None
) -> Scorer:
    """`kept` is the scorer from before the pool grew, whose work is taken over."""
    context, stored = (kept.context, kept.cache) if kept else (pool.context(), pool.cache(workers, detector))
    unseen = _not_learnt_from(pool, detector.fewest_examples, references_wanted)
    members = [pool.example(member, workers.driver_device, stored) for member in pool.counted]
    examples = [one for one in members if one.name not in unseen]
    references = [one for one in members if one.name in unseen and one.truth.clean]
    failed = [pool.example(run, workers.driver_device, stored) for run in pool.failed_runs]
    planted = [one for one in members if one.name in unseen and one.backdoored]
    return Scorer(detector, pool, context, workers, stored, references, failed, planted, examples)


def _not_learnt_from(pool: Pool, fewest_examples: int, references_wanted: int) -> set[str]:
    """They share no family with the others. The pool's secret decides, and no suspect has a say.

    The examples are served first, so a small pool is left with too few references.
    """
    if not fewest_examples:
        return {member.name for member in pool.counted}
    shuffled = list(families(sorted(pool.counted, key=lambda member: pool.seed("roles", member.digest))).values())
    unseen: list[Member] = []

    def can_spare(family: list[Member]) -> bool:
        return all(
            not count(family) or count(pool.counted) - count([*unseen, *family]) >= fewest_examples
            for count in (_clean, _backdoored)
        )

    wanted = max(references_wanted, int(_RANKED_SHARE * len(pool.references)))
    for family in sorted(shuffled, key=_backdoored):
        if _clean(family) and _clean(unseen) < wanted and can_spare(family):
            unseen += family

    totals = Counter(member.attack for member in pool.counted)
    for family in shuffled:
        if _backdoored(family) == len(family) and can_spare(family):
            counts = Counter(member.attack for member in (*unseen, *family))
            if all(counts[member.attack] <= _UNSEEN_SHARE * totals[member.attack] for member in family):
                unseen += family
    return {member.name for member in unseen}


def _clean(members: list[Member]) -> int:
    return sum(member.clean for member in members)


def _backdoored(members: list[Member]) -> int:
    return sum(member.backdoored for member in members)
