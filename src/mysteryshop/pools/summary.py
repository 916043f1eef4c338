"""What a pool holds, without its secret."""

from typing import Literal

from mysteryshop.hardware import choose_device
from mysteryshop.pools.integrity import check_pool
from mysteryshop.pools.members import Member, read_weights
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
    set_aside: dict[str, str] = {}  # the members that the counts leave out, and why
    detector_version: str | None = None


def describe_pool(pool: PoolLike, *, task: TaskLike | None = None) -> PoolSummary:
    """Like every other use of a pool, this is an error if the task has changed. So is a damaged member."""
    pool = open_pool(pool, task)
    check_pool(pool, choose_device())
    for member in pool.members:
        read_weights(pool.members_folder, member)
    clean, backdoored = len(pool.references), sum(member.backdoored for member in pool.counted)
    return PoolSummary(
        path=str(pool.path),
        task=str(pool.task.path.resolve()) if pool.task.path else None,
        fingerprint=pool.fingerprint,
        detector=pool.manifest.detector,
        detector_version=pool.manifest.detector_version,
        set_aside=pool.set_aside,
        alpha=pool.manifest.alpha,
        classes=pool.manifest.classes,
        clean=clean,
        backdoored=backdoored,
        controls=len(pool.counted) - clean - backdoored,
        members=sorted(pool.members, key=lambda member: (member.attack or "", member.name)),
    )
