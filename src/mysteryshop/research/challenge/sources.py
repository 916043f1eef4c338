"""Where each data source's images and network come from: a task, or a pool with its task."""

from collections.abc import Mapping
from pathlib import Path

from mysteryshop.errors import TaskError
from mysteryshop.pools.pool import Pool, open_pool
from mysteryshop.research.challenge.layout import source_named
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
