"""Training a pool's members, in a way that can be stopped at any moment and continued."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice

import torch
from torch import Tensor

from mysteryshop.backdoors import ATTACKS
from mysteryshop.backdoors.base import Attack, Run, train_honestly
from mysteryshop.backdoors.triggers import Trigger
from mysteryshop.errors import Diverged, ModelError, PoolError, TaskError
from mysteryshop.files import PathLike
from mysteryshop.hardware import Device, default_precision, kept_random_state
from mysteryshop.models.checkpoints import plain_tensors, weights_digest
from mysteryshop.pools.integrity import check_pool
from mysteryshop.pools.members import Member, accuracy_of, first_outputs, read_weights, write_member
from mysteryshop.pools.pool import Pool, open_pool, writing_to
from mysteryshop.progress import track
from mysteryshop.runtime.placement import open_workers
from mysteryshop.runtime.workers import Workers
from mysteryshop.tasks.task import TaskLike, load_task

_PARENT = "parent-"
_MOST_LOST = 3  # runs that are set aside, for each one of their kind that counts
_TRIAL_RUNS = 5  # a run fails only beside a good one, so an unlucky start is no reason to stop
_Finished = tuple[Member, dict[str, Tensor], Trigger | None]


@dataclass(frozen=True)
class _Job:
    name: str
    run: Run
    attack: Attack | None = None

    @property
    def parent(self) -> str | None:
        """Runs with the same number share a parent. Those of one attack thus stay independent, at little cost."""
        return f"{_PARENT}{self.run.number:04}" if self.attack and self.attack.fine_tunes else None


def build_pool(
    task: TaskLike,
    out: PathLike,
    *,
    clean: int = 19,
    backdoored: int = 14,
    attacks: Sequence[str | Attack] = ("semantic",),
    seed: int | None = None,
    detector: str | None = None,
    alpha: float | None = None,
    workers: int | None = None,
    device: Device = None,
    ray: str | None = None,
) -> Pool:
    """Train what the pool at `out` still lacks. `backdoored` members are shared evenly among `attacks`.

    `detector` and `alpha` fix the pool's test. Without `seed`, the pool's secret is random. Failed runs are replaced.
    `ray` is the HOST:PORT of a Ray cluster to train on.
    """
    chosen = list({attack.label: attack for attack in map(ATTACKS.make, attacks)}.values())
    if clean < 1 or backdoored < 0 or (workers is not None and workers < 1):
        raise PoolError("A build needs at least one clean member, at least one worker, and no negative count.")
    if backdoored and not 0 < len(chosen) <= backdoored:
        raise PoolError(f"{backdoored} backdoored member(s) cannot be shared among {len(chosen)} attacks.")
    task = load_task(task)
    task.training()
    for attack in chosen if backdoored else ():
        attack.check(task)
    task.untrained(0)  # any fault in the architecture shows before a folder is made
    crew = open_workers(task, workers, ray, device, training=True)
    with writing_to(out, task, seed=seed, detector=detector, alpha=alpha) as pool:
        check_pool(pool, crew.driver_device)
        task = pool.task
        if clean > len(pool.references):
            pool.refuse_other_trainers(imported=False)
        seen = dict(pool.by_digest)
        while jobs := _plan(pool, clean, backdoored, chosen, crew.device):
            for member, tensors, trigger in track(_train(pool, jobs, crew), "Training", len(jobs)):
                if replace(task).identity != task.identity:
                    raise PoolError(
                        "The task's code or starting weights changed during the build. Undo that, and run it again."
                    )
                if (twin := seen.setdefault(member.digest, member)) is not member and twin.clean and member.clean:
                    raise TaskError(
                        f"The trainer ignores its seed: {member.name} has the very weights of {twin.name}. References "
                        "must be independent runs, so make it seed everything that it draws, and start a new pool."
                    )
                folder = pool.parents_folder if member.name.startswith(_PARENT) else pool.members_folder
                write_member(folder, member, tensors, trigger)
                if member.diverged:
                    _stop_if_hopeless(open_pool(out, task), member)
            pool = open_pool(out, task)
            for member in pool.members:
                if member.name in pool.set_aside and any(job.name == member.name for job in jobs):
                    _stop_if_hopeless(pool, member)
    pool.announce_set_aside()
    return pool


def _stop_if_hopeless(pool: Pool, lost: Member) -> None:
    """Or else replacing members would never end."""
    alike = [one for one in (*pool.members, *pool.parents) if one.attack == lost.attack and one.seed is not None]
    useless = sum(one.diverged or one.name in pool.set_aside for one in alike)
    if useless >= _MOST_LOST * max(1 if lost.diverged else _TRIAL_RUNS, len(alike) - useless):
        why = pool.set_aside.get(lost.name, f"{lost.name} diverged.")
        raise TaskError(f"{useless} runs were of no use. {why} Try a lower learning rate.")


@contextmanager
def seeded_training(run: Run, name: str) -> Iterator[None]:
    """Around one run and the first use of its model, which shows whether it has diverged."""
    try:
        with kept_random_state(run.device), default_precision(run.device):
            torch.manual_seed(run.seed)  # dropout and PGD draw from the global generator
            yield
    except ModelError as error:
        raise Diverged(f"Training {name} diverged. {error} Try a lower learning rate.") from None


def _plan(pool: Pool, clean: int, backdoored: int, attacks: list[Attack], device: torch.device) -> list[_Job]:
    names = {member.name for member in (*pool.members, *pool.parents)}
    diverged = {parent.name for parent in pool.parents if parent.diverged}
    have = Counter(member.attack for member in pool.counted)

    def job(name: str, number: int = 0, attack: Attack | None = None) -> _Job:
        return _Job(name, Run(pool.task, pool.seed("member", name), device, pool.groups, number), attack)

    def missing(attack: Attack | None, wanted: int) -> Iterator[_Job]:
        stem = re.sub(r"[^\w.-]+", "_", attack.label) if attack else "clean"
        free = (job(name, number, attack) for number in count() if (name := f"{stem}-{number:04}") not in names)
        return islice((one for one in free if one.parent not in diverged), max(0, wanted))

    attacked = [
        planned
        for place, attack in enumerate(attacks)
        for planned in missing(attack, len(range(place, backdoored, len(attacks))) - have[attack.label])
    ]
    parents = sorted({planned.parent for planned in attacked if planned.parent} - names)
    return [*map(job, parents), *missing(None, clean - len(pool.references)), *attacked]


def _train(pool: Pool, jobs: list[_Job], workers: Workers) -> Iterator[_Finished]:
    # Attacks need clean models to exist, so those come first; the ones that would leave a worker idle wait.
    honest = [job for job in jobs if job.attack is None]
    needed = sum(job.name.startswith(_PARENT) for job in honest) + (not pool.references)
    first = min(len(honest), max(needed, len(honest) // workers.count * workers.count))
    yield from workers.run(_work, jobs[:first], first)

    pool = open_pool(pool.path)
    parents, references = {parent.name: parent for parent in pool.parents}, pool.references
    if not references or any(parents[job.parent].diverged for job in jobs if job.parent):
        return  # the next round makes up for them first

    def supplied(job: _Job) -> _Job:
        if job.attack is None:
            return job
        clean = (pool.parents_folder, parents[job.parent]) if job.parent else (pool.members_folder, references[0])
        return replace(job, run=replace(job.run, clean_weights=read_weights(*clean)))

    # One at a time, since hundreds of parents need not fit in memory.
    yield from workers.run(_work, map(supplied, jobs[first:]), len(jobs) - first)


def _work(job: _Job, device: torch.device) -> _Finished:
    run, attack = replace(job.run, device=device), job.attack
    record = partial(
        Member,
        name=job.name,
        seed=run.seed,
        parent=job.parent,
        backdoored=bool(attack and attack.backdoored),
        attack=attack.label if attack else None,
    )
    try:
        with seeded_training(run, job.name):
            trained = attack.train(run) if attack else train_honestly(run)
            accuracy = accuracy_of(trained.model, run.task)
    except Diverged:
        tensors = {"seed": torch.tensor(run.seed)}  # it goes on record, so that this seed is never tried again
        return record(digest=weights_digest(tensors), accuracy=0, diverged=True), tensors, None
    tensors = plain_tensors(trained.model.network.state_dict())
    member = record(
        digest=weights_digest(tensors),
        accuracy=accuracy,
        outputs=first_outputs(tensors, run.task),
        target_class=trained.target_class,
        trigger_box=trained.trigger.box if trained.trigger else None,
        asr=trained.asr,
        notes=trained.notes,
    )
    return member, tensors, trained.trigger
