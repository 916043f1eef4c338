"""A pool: a folder of reference models for one task, with the secret that its probes are drawn from."""

import json
import os
import re
import secrets
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Literal

import torch
from filelock import FileLock, Timeout
from pydantic import Field

from mysteryshop.backdoors.groups import Groups
from mysteryshop.detectors import DETECTORS
from mysteryshop.detectors.base import Context, Detector, cacheable
from mysteryshop.detectors.examples import Example
from mysteryshop.errors import PoolError
from mysteryshop.files import PARTIAL_SUFFIX, PathLike, digest_of, seed_from, write_atomically
from mysteryshop.models.architectures import architecture_digest
from mysteryshop.pools.failures import least_accuracy
from mysteryshop.pools.kinship import find_copies
from mysteryshop.pools.members import Member, read_members, read_weights
from mysteryshop.progress import console
from mysteryshop.records import Record
from mysteryshop.runtime.cache import Cache
from mysteryshop.runtime.subject import Subject
from mysteryshop.runtime.workers import Workers
from mysteryshop.tasks.task import Task, TaskLike, load_task
from mysteryshop.text import printable

DEFAULT_DETECTOR = "class-evidence"

_MANIFEST = "pool.json"
_LOCK = ".lock"
_PROBE_LIKE = re.compile(r"\bgenerated-\d")  # groups that older releases planted


class Manifest(Record):
    format: Literal[1] = 1
    task_paths: tuple[str, ...]  # relative to the pool, then absolute, so that the two can move together or apart
    task_identity: dict[str, str | None]
    classes: tuple[str, ...]
    secret: str = Field(repr=False)
    detector: str = DEFAULT_DETECTOR
    detector_version: str | None = None  # unknown in a pool from before it was recorded, when all were "1"
    alpha: float = 0.05
    guessing: float | None = None  # the accuracy of always naming the commonest class


@dataclass(frozen=True, eq=False)
class Pool:
    """Made by `build_pool`, `import_pool` and `open_pool`. It shows the folder as it was when first read."""

    path: Path
    manifest: Manifest
    given_task: TaskLike | None = None

    @property
    def members_folder(self) -> Path:
        return self.path / "members"

    @property
    def parents_folder(self) -> Path:
        return self.path / "parents"

    @cached_property
    def members(self) -> list[Member]:
        return read_members(self.members_folder)

    @cached_property
    def parents(self) -> list[Member]:
        return read_members(self.parents_folder)

    @cached_property
    def by_digest(self) -> dict[str, Member]:
        return {member.digest: member for member in reversed(self.members)}

    @cached_property
    def set_aside(self) -> dict[str, str]:
        """The members that a pool does not count, by name, each with a sentence that says why.

        An audit still ranks a failed run where the delivery lowers the standard for failure.
        """
        faults = [(copy, f"is a copy of {original.title}, not a run of its own") for copy, original in self._copies]
        faults += [(run, f"is a failed run, {run.accuracy:.1%} accurate") for run in self.failed_runs]
        faults += [(member, "diverged") for member in self.members if member.diverged]
        faults += [
            (member, "was planted with patterns of the very kind that the default detector probes with")
            for member in self.members
            if member.seed is not None and member.backdoored and _PROBE_LIKE.search(member.notes.get("group", ""))
        ]
        return {member.name: f"The pool's member {member.title} {why}, and does not count." for member, why in faults}

    def refuse_other_trainers(self, *, imported: bool) -> None:
        """Before references are added: those of two trainers are not alike, which voids the false-alarm rate."""
        if any((member.seed is None) != imported for member in self.references):
            here, instead = ("here", "`pool build`") if imported else ("by another program", "`pool import`")
            raise PoolError(
                f"The references of the pool {self.path} were trained {here}, and a pool never mixes trainers. "
                f"Add more with {instead}, or start a new pool."
            )

    def announce_set_aside(self) -> None:
        for reason in self.set_aside.values():
            console.print(printable(reason))

    @cached_property
    def counted(self) -> list[Member]:
        return [member for member in self.members if member.name not in self.set_aside]

    @cached_property
    def references(self) -> list[Member]:
        return [member for member in self.counted if member.clean]

    @cached_property
    def failed_runs(self) -> list[Member]:
        copies = {copy.name for copy, _ in self._copies}
        runs = [one for one in self.members if one.clean and not one.diverged and one.name not in copies]
        least = least_accuracy([run.accuracy for run in runs], self.guessing, kept=1)
        return [run for run in runs if run.accuracy < least]

    @property
    def guessing(self) -> float:
        return self.manifest.guessing or 1 / len(self.manifest.classes)

    @cached_property
    def _copies(self) -> list[tuple[Member, Member]]:
        return find_copies(self.members, self.members_folder, Cache(self.path / "cache"))

    @cached_property
    def task(self) -> Task:
        """The pool's task, checked to be what the members were trained on."""
        paths = [self.path / path for path in self.manifest.task_paths]
        source = self.given_task or next((path for path in paths if path.is_file()), None)
        if source is None:
            where = f"is no longer at {paths[-1]}" if paths else "was made in Python"
            raise PoolError(f"The task of the pool {self.path} {where}. Give it with --task (in Python, task=).")
        task = load_task(source).as_stored(self.manifest.task_identity)
        self._compare(task, task.identity)
        return task

    def _check_code(self) -> None:
        """The architecture's file is read anew for every model, so it can change under a pool that is open."""
        task = self.task
        if isinstance(task.architecture, str):
            self._compare(task, task.identity | {"architecture": architecture_digest(task.architecture, task.folder)})

    def _compare(self, task: Task, identity: Mapping[str, str | None]) -> None:
        names = {"recipe": "trainer"} if task.trainer else {}
        changed = [
            names.get(part, part) for part, digest in self.manifest.task_identity.items() if identity[part] != digest
        ]
        if changed:
            raise PoolError(
                f"The {' and the '.join(changed)} of {task.path or 'the task'} changed after the pool {self.path} "
                "was built. Undo the change, or build a new pool."
            )

    @property
    def fingerprint(self) -> str:
        """Commits to the task, members, probes, α and detector in its version, and reveals none of them."""
        members = sorted((member.digest, member.clean, member.backdoored) for member in self.members)
        manifest = self.manifest
        test = [manifest.detector, manifest.alpha, *filter(None, [manifest.detector_version])]
        return digest_of(manifest.task_identity, members, manifest.secret, *test)

    @cached_property
    def groups(self) -> Groups:
        return Groups(self.task, self.seed("groups"))

    def seed(self, *purpose: object) -> int:
        return seed_from(self.manifest.secret, *purpose)

    def context(self) -> Context:
        return Context(self.task, self.seed("probes"), self.groups.split()[1])

    def cache(self, workers: Workers, *detectors: Detector) -> Cache:
        folder = self.path / "cache" if cacheable(detectors) else None
        return Cache(folder, [self.task.identity, workers.arithmetic], self._check_code)

    def example(self, member: Member, device: torch.device, cache: Cache | None = None) -> Example:
        weights = partial(read_weights, self.members_folder, member)
        return Example(Subject(member.digest, weights, self.task, device, cache or Cache()), member, member.name)


PoolLike = Pool | PathLike


def open_pool(pool: PoolLike, task: TaskLike | None = None) -> Pool:
    """`task` is needed only if its file has moved away, or if it was made in Python."""
    if isinstance(pool, Pool):
        return pool if task is None else Pool(pool.path, pool.manifest, task)
    path = Path(pool).expanduser().resolve()
    try:
        stored = json.loads((path / _MANIFEST).read_bytes())
        if stored["format"] > 1:
            raise PoolError(f"The pool {path} was made by a newer mysteryshop. Upgrade to open it.")
        manifest = Manifest.model_validate(stored)
    except (FileNotFoundError, NotADirectoryError):
        raise PoolError(f"{path} is not a pool: it has no {_MANIFEST}. Make one with `pool build`.") from None
    except (ValueError, KeyError, TypeError):
        raise PoolError(f"{path / _MANIFEST} is damaged.") from None
    if manifest.detector_version is None:  # the releases that wrote none also left the secret readable by all
        with suppress(OSError):
            (path / _MANIFEST).chmod((path / _MANIFEST).stat().st_mode & ~stat.S_IRWXO)
    return Pool(path, manifest, task)


@contextmanager
def writing_to(
    out: PathLike, task: Task, *, seed: int | None, detector: str | None, alpha: float | None
) -> Iterator[Pool]:
    """The pool at `out`, made if there is none, and locked against other builds."""
    path = Path(out).expanduser().resolve()
    if alpha is not None:
        check_alpha(alpha)
    test: dict[str, object] = {} if alpha is None else {"alpha": alpha}
    if detector is not None or not (path / _MANIFEST).exists():
        chosen = DETECTORS.make(DEFAULT_DETECTOR if detector is None else detector)
        test |= {"detector": chosen.label, "detector_version": chosen.version}
    if path.is_file() or (path.is_dir() and not (path / _MANIFEST).exists() and any(path.glob("[!.]*"))):
        raise PoolError(f"{path} already exists and is not a pool. Choose a new or empty folder.")
    path.mkdir(0o700, parents=True, exist_ok=True)
    lock = FileLock(path / _LOCK)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise PoolError(f"Another build is writing to {path}. Wait for it to finish.") from None
    try:
        pool = Pool(path, _manifest_for(path, task, seed).model_copy(update=test), task)
        write_atomically(path / _MANIFEST, pool.manifest.model_dump_json(indent=1), private=True)
        for folder in (path, pool.members_folder, pool.parents_folder):
            for leftover in folder.glob(f".*{PARTIAL_SUFFIX}"):
                leftover.unlink()
        yield pool
    finally:
        lock.release()


def check_alpha(alpha: float) -> None:
    if not 0 < alpha < 1:
        raise PoolError(f"α is a false-alarm rate between 0 and 1, such as 0.05, not {alpha}.")


def _manifest_for(path: Path, task: Task, seed: int | None) -> Manifest:
    paths: tuple[str, ...] = ()
    if task.path:
        with suppress(ValueError):  # on Windows, no relative path leads to another drive
            paths = (os.path.relpath(task.path, path),)
        paths += (str(task.path),)
    secret = secrets.token_hex(32) if seed is None else digest_of(seed)
    if not (path / _MANIFEST).exists():
        guessing = int(task.data.test.labels.bincount().max()) / len(task.data.test)
        return Manifest(
            task_paths=paths, task_identity=task.identity, classes=task.classes, secret=secret, guessing=guessing
        )
    existing = open_pool(path, task)
    existing.task  # noqa: B018 (reading it checks it)
    if seed is not None and secret != existing.manifest.secret:
        raise PoolError(f"The pool {path} was started with another seed. Leave out --seed to continue it.")
    return existing.manifest.model_copy(update={"task_paths": paths or existing.manifest.task_paths})
