"""What the user points to: each data source's task or pool, and the evasive task's clean networks."""

from collections.abc import Mapping
from pathlib import Path

import torch

from mysteryshop.detectors.examples import Example
from mysteryshop.errors import DataError, TaskError
from mysteryshop.pools.members import read_members, weights_path
from mysteryshop.pools.pool import Pool, PoolLike, open_pool
from mysteryshop.research.challenge.layout import MODEL, folders_in, open_subject, source_named
from mysteryshop.runtime.cache import Cache
from mysteryshop.tasks.task import Task, TaskLike, load_task

Sources = Mapping[str, TaskLike | Pool]


def open_sources(sources: Sources) -> dict[str, Task | Pool]:
    """Under the competition's names. A folder is taken for a pool."""
    opened = {source_named(name): _open(given) for name, given in sources.items()}
    if not 0 < len(opened) == len(sources):
        raise TaskError("Name at least one source, and each only once, as in --source MNIST=task.toml.")
    return dict(sorted(opened.items()))


def task_of(source: Task | Pool) -> Task:
    return source.task if isinstance(source, Pool) else source


def _open(given: TaskLike | Pool) -> Task | Pool:
    if isinstance(given, Task | Pool):
        return given
    return open_pool(given) if Path(given).expanduser().is_dir() else load_task(given)


def clean_networks(given: PoolLike, task: Task, device: torch.device, cache: Cache) -> list[Example]:
    """Those of a pool, of a pool's `parents` folder, or of a folder of `id-0000/model.pt` and so on."""
    folder = given.path if isinstance(given, Pool) else Path(given).expanduser()
    if (folder / "pool.json").exists():
        pool = open_pool(folder)
        paths = [weights_path(pool.members_folder, member) for member in pool.references]
    elif any(folder.glob("*.safetensors")):
        paths = [
            weights_path(folder, member) for member in read_members(folder) if member.clean and not member.diverged
        ]
    else:
        paths = [network / MODEL for network in folders_in(folder)]
    if not paths:
        raise DataError(f"There are no clean networks in {folder}.")
    networks: dict[str, Example] = {}
    for path in paths:
        subject = open_subject(path, task, device, cache)
        if subject.digest in networks:
            raise DataError(f"{path} and {networks[subject.digest].name} hold the same weights. Remove one.")
        networks[subject.digest] = Example(subject, name=str(path))
    return list(networks.values())
