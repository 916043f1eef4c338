"""Whether a pool's members are its own, are still there, and still compute what they did when they were made."""

import torch

from mysteryshop.errors import PoolError
from mysteryshop.pools.members import Member, accuracy_of, first_outputs, read_weights, weights_path
from mysteryshop.pools.pool import Pool

_OUTPUT_TOLERANCE, _ACCURACY_TOLERANCE = 1e-3, 0.01


def check_pool(pool: Pool, device: torch.device) -> None:
    """Before its cache is trusted, which would hide these faults."""
    task = pool.task
    if lost := [member.name for member in pool.members if not weights_path(pool.members_folder, member).is_file()]:
        raise PoolError(
            f"The weights of {len(lost)} member(s) are missing from {pool.members_folder}: {', '.join(lost[:3])}"
            f"{', …' * (len(lost) > 3)}. Restore them, or delete their .json files and build the pool again."
        )
    if foreign := [one.name for one in pool.references if one.seed not in (None, pool.seed("member", one.name))]:
        raise PoolError(
            f"{len(foreign)} member(s) of {pool.path} were trained for another pool, and perhaps another task: "
            f"{', '.join(foreign[:3])}{', …' * (len(foreign) > 3)}. Delete their files and build the pool again."
        )
    # Older releases recorded no outputs, and accuracy is a slower and blunter check.
    witnesses = sorted(pool.references, key=lambda member: not member.outputs)[:1]
    if not all(_computes_as_before(member, pool, device) for member in witnesses):
        raise PoolError(
            f"The architecture of {task.path or 'the task'} changed after the pool {pool.path} was built: the member "
            f"{witnesses[0].name} gives other outputs than it did. A file that the architecture reads, or a library, "
            "may have changed. Undo that, or build a new pool."
        )


def _computes_as_before(member: Member, pool: Pool, device: torch.device) -> bool:
    task, weights = pool.task, read_weights(pool.members_folder, member)
    if not member.outputs:
        tolerance = _ACCURACY_TOLERANCE + 1 / len(task.data.test)
        return abs(accuracy_of(task.with_weights(weights).to(device), task) - member.accuracy) <= tolerance
    then, now = torch.tensor(member.outputs), torch.tensor(first_outputs(weights, task))
    return bool((now - then).norm() <= _OUTPUT_TOLERANCE * then.norm())
