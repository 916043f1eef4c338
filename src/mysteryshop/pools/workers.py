"""Running jobs side by side: a process per core, or just this one on a GPU."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from typing import TypeVar

import torch

from mysteryshop.errors import PoolError
from mysteryshop.hardware import keep_freed_memory

Job = TypeVar("Job")
Outcome = TypeVar("Outcome")


def default_workers(device: torch.device) -> int:
    from joblib import cpu_count

    return int(cpu_count(only_physical_cores=True)) if device.type == "cpu" else 1


def run_jobs(work: Callable[[Job], Outcome], jobs: Sequence[Job], workers: int) -> Iterator[Outcome]:
    """Outcomes in the order that they finish. Workers write nothing, so a killed one leaves nothing half done."""
    from joblib import Parallel, delayed, parallel_config

    workers = min(workers, len(jobs))
    if workers <= 1:
        yield from map(work, jobs)
        return
    with parallel_config("loky", initializer=_start_worker, initargs=(os.getpid(),)):
        parallel = Parallel(workers, return_as="generator_unordered", batch_size=1, max_nbytes=None)
        try:
            yield from parallel(delayed(work)(job) for job in jobs)
        except BrokenExecutor as error:
            raise PoolError(
                f"A worker failed, perhaps for lack of memory. Run it again with fewer workers to continue.\n{error}"
            ) from None


def _start_worker(driver: int) -> None:
    def leave_with_driver() -> None:
        while os.getppid() == driver:
            time.sleep(0.5)
        os._exit(1)

    keep_freed_memory()
    os.dup2(2, 1)  # what the task's code prints must not end up among the driver's results
    threading.Thread(target=leave_with_driver, daemon=True).start()
