"""A pool: a folder of reference models for one task, with the secret that its probes are drawn from."""

import json
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Literal

import torch
from filelock import FileLock, Timeout
from pydantic import Field

from mysteryshop.backdoors.groups import Groups
from mysteryshop.errors import PoolError
from mysteryshop.files import PARTIAL_SUFFIX, PathLike, digest_of, seed_from, write_atomically
from mysteryshop.models.architectures import architecture_digest
from mysteryshop.pools.members import Member, read_members, read_weights
from mysteryshop.records import Record
from mysteryshop.runtime.subject import Cache, Subject
from mysteryshop.tasks.task import Task, TaskLike, load_task

_MANIFEST = "pool.json"
_LOCK = ".lock"


class Manifest(Record):
    format: Literal[1] = 1
    task_paths: tuple[str, ...]  # relative to the pool, then absolute, so that the two can move together or apart
    task_identity: dict[str, str | None]
    classes: tuple[str, ...]
    secret: str = Field(repr=False)
    detector: str = "class-evidence"
    alpha: float = 0.05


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

    @property
    def references(self) -> list[Member]:
        return [member for member in self.members if member.clean]

    @cached_property
    def task(self) -> Task:
        """The pool's task, checked to be what the members were trained on."""
        paths = [self.path / path for path in self.manifest.task_paths]
        source = self.given_task or next((path for path in paths if path.is_file()), None)
        if source is None:
            where = f"is no longer at {paths[-1]}" if paths else "was made in Python"
            raise PoolError(f"The task of the pool {self.path} {where}. Give it with --task (in Python, task=).")
        task = load_task(source)
        self._compare(task, task.identity)
        return task

    def _check_code(self) -> None:
        """The architecture's file is read anew for every model, so it can change under a pool that is open."""
        task = self.task
        if isinstance(task.architecture, str):
            self._compare(task, task.identity | {"architecture": architecture_digest(task.architecture, task.folder)})

    def _compare(self, task: Task, identity: Mapping[str, str | None]) -> None:
        changed = [part for part, digest in self.manifest.task_identity.items() if identity[part] != digest]
        if changed:
            raise PoolError(
                f"The {' and the '.join(changed)} of {task.path or 'the task'} changed after the pool {self.path} "
                "was built. Undo the change, or build a new pool."
            )

    @property
    def fingerprint(self) -> str:
        """Commits to the task, members, probes, detector and α, and reveals none of them."""
        members = sorted((member.digest, member.clean, member.backdoored) for member in self.members)
        manifest = self.manifest
        return digest_of(manifest.task_identity, members, manifest.secret, manifest.detector, manifest.alpha)

    @cached_property
    def groups(self) -> Groups:
        return Groups(self.task, self.seed("groups"))

    @cached_property
    def cache(self) -> Cache:
        scope = digest_of(self.manifest.task_identity, self.manifest.secret)
        return Cache(self.path / "cache", scope, self._check_code)

    def seed(self, *purpose: object) -> int:
        return seed_from(self.manifest.secret, *purpose)

    def subject(self, member: Member, device: torch.device) -> Subject:
        return Subject(member.digest, partial(read_weights, self.members_folder, member), self.task, device, self.cache)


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
        return Pool(path, Manifest.model_validate(stored), task)
    except (FileNotFoundError, NotADirectoryError):
        raise PoolError(f"{path} is not a pool: it has no {_MANIFEST}. Make one with `pool build`.") from None
    except (ValueError, KeyError, TypeError):
        raise PoolError(f"{path / _MANIFEST} is damaged.") from None


@contextmanager
def writing_to(
    out: PathLike, task: Task, *, seed: int | None, detector: str | None, alpha: float | None
) -> Iterator[Pool]:
    """The pool at `out`, made if there is none, and locked against other builds."""
    path = Path(out).expanduser().resolve()
    if alpha is not None:
        check_alpha(alpha)
    if detector is not None:  # found by name, since detectors import this module
        detector = resolve_name("mysteryshop.detectors:DETECTORS").make(detector).label
    if path.is_file() or (path.is_dir() and not (path / _MANIFEST).exists() and any(path.glob("[!.]*"))):
        raise PoolError(f"{path} already exists and is not a pool. Choose a new or empty folder.")
    path.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path / _LOCK)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise PoolError(f"Another build is writing to {path}. Wait for it to finish.") from None
    try:
        manifest = _manifest_for(path, task, seed)
        chosen = {key: value for key, value in (("detector", detector), ("alpha", alpha)) if value is not None}
        pool = Pool(path, manifest.model_copy(update=chosen), task)
        write_atomically(path / _MANIFEST, pool.manifest.model_dump_json(indent=1))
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
    paths = (os.path.relpath(task.path, path), str(task.path)) if task.path else ()
    secret = secrets.token_hex(32) if seed is None else digest_of(seed)
    if not (path / _MANIFEST).exists():
        return Manifest(task_paths=paths, task_identity=task.identity, classes=task.classes, secret=secret)
    existing = open_pool(path, task)
    existing.task  # noqa: B018 (reading it checks it)
    if seed is not None and secret != existing.manifest.secret:
        raise PoolError(f"The pool {path} was started with another seed. Leave out --seed to continue it.")
    return existing.manifest.model_copy(update={"task_paths": paths or existing.manifest.task_paths})
