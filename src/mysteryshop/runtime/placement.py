"""From a command's `workers`, `ray` and `device` to the place where its jobs run."""

from mysteryshop.errors import TaskError
from mysteryshop.hardware import Device, choose_device
from mysteryshop.runtime.cluster import Cluster
from mysteryshop.runtime.workers import Processes, Workers, default_workers
from mysteryshop.tasks.task import Task


def open_workers(
    task: Task, workers: int | None, ray: str | None, device: Device, *, training: bool = False
) -> Workers:
    return local_workers(workers, device) if ray is None else Cluster(ray, task, _checked(workers), device, training)


def local_workers(workers: int | None, device: Device) -> Workers:
    chosen = choose_device(device)
    count = _checked(workers) or default_workers(chosen)
    return Processes(chosen, count, thrifty=workers is None) if count > 1 else Workers(chosen)


def _checked(workers: int | None) -> int | None:
    if workers is not None and workers < 1:
        raise TaskError(f"It takes at least one worker, not {workers}.")
    return workers
