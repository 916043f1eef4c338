"""What a pool holds, without its secret."""

from typing import Literal

from mysteryshop.pools.members import Member
from mysteryshop.pools.pool import PoolLike, open_pool
from mysteryshop.records import Record
from mysteryshop.tasks.task import TaskLike


class PoolSummary(Record):
    format: Literal[1] = 1
    path: str
    task: str | None
    fingerprint: str
    detector: str
    alpha: float
    classes: tuple[str, ...]
    clean: int
    backdoored: int
    controls: int
    members: list[Member]


def describe_pool(pool: PoolLike, *, task: TaskLike | None = None) -> PoolSummary:
    """Like every other use of a pool, this is an error if the task has changed."""
    pool = open_pool(pool, task)
    clean, backdoored = len(pool.references), sum(member.backdoored for member in pool.members)
    return PoolSummary(
        path=str(pool.path),
        task=str(pool.task.path.resolve()) if pool.task.path else None,
        fingerprint=pool.fingerprint,
        detector=pool.manifest.detector,
        alpha=pool.manifest.alpha,
        classes=pool.manifest.classes,
        clean=clean,
        backdoored=backdoored,
        controls=len(pool.members) - clean - backdoored,
        members=sorted(pool.members, key=lambda member: (member.attack or "", member.name)),
    )
