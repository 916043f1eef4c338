"""Running jobs side by side: in this process, in a process per core or GPU, or on a Ray cluster.

Workers only compute. The driver reads and writes every file, so a killed worker leaves nothing half done.
"""

import os
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import nullcontext
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import torch

from mysteryshop.errors import PoolError
from mysteryshop.hardware import arithmetic_of, worker_devices
from mysteryshop.runtime import processes

Job = TypeVar("Job")
Outcome = TypeVar("Outcome")
Work = Callable[[Job, torch.device], Outcome]

# Processes take seconds to start, and then save only part of the time: this one has a thread on every core.
_WORTH_SPREADING_SECONDS = 30


class Workers:
    """Runs `count` jobs at a time on the devices that `device` stands for. This base class is the driver alone."""

    def __init__(self, device: torch.device, count: int = 1) -> None:
        self.device, self.count = device, count
        self.driver_device = device

    @property
    def arithmetic(self) -> list[str]:
        """For the cache, which must not mix what was rounded in different ways."""
        return sorted({arithmetic_of(self.device), arithmetic_of(self.driver_device)})

    def run(self, work: Work[Job, Outcome], jobs: Iterable[Job], total: int) -> Iterator[Outcome]:
        """Outcomes as they finish. A job is drawn only when a worker is free for it; there are at most `total`."""
        return (work(job, self.device) for job in jobs)

    def driver_share(self, waiting: deque[Job]) -> Iterator[Job]:
        """Takes out the jobs that are not worth sending. Do each before asking for the next, and `run` the rest."""
        while waiting:
            yield waiting.popleft()


class Elsewhere(Workers):
    """Workers outside this process, in numbered slots that each have a device."""

    def devices(self) -> list[torch.device]:
        return [self.device]

    def submit(self, slot: int, call: Callable[[], Any], sharing: int) -> Future[Any]:
        """Start `call`, as one of `sharing` at a time."""
        raise NotImplementedError

    def abandon(self, futures: Collection[Future[Any]], error: BaseException) -> None:
        """End the jobs after `error`, and raise a clearer error if there is one."""
        raise NotImplementedError

    def driver_share(self, waiting: deque[Job]) -> Iterator[Job]:
        return iter(())

    def run(self, work: Work[Job, Outcome], jobs: Iterable[Job], total: int) -> Iterator[Outcome]:
        known, waiting, count = self.devices(), iter(jobs), min(self.count, total)
        devices = [known[slot % len(known)] for slot in range(count)]
        running: dict[Future[Outcome], int] = {}

        def fill() -> None:
            for job in islice(waiting, count - len(running)):
                slot = free_slot(devices, running.values())
                running[self.submit(slot, partial(_work_on, devices[slot], work, job), count)] = slot

        try:
            fill()
            while running:
                done = wait(running, return_when=FIRST_COMPLETED).done
                # One failure must not cost the outcomes that arrived with it.
                future = min(done, key=lambda future: future.exception() is not None)
                del running[future]
                yield future.result()
                fill()
        except BaseException as error:
            self.abandon(running, error)
            raise


class Processes(Elsewhere):
    """With `thrifty`, `driver_share` keeps jobs until their pace shows that starting processes will pay."""

    def __init__(self, device: torch.device, count: int, *, thrifty: bool = False) -> None:
        super().__init__(device, count)
        self._thrifty = thrifty

    def devices(self) -> list[torch.device]:
        return worker_devices(self.device)

    def run(self, work: Work[Job, Outcome], jobs: Iterable[Job], total: int) -> Iterator[Outcome]:
        return super().run(work, jobs, total) if total > 1 else Workers.run(self, work, jobs, total)

    def driver_share(self, waiting: deque[Job]) -> Iterator[Job]:
        seconds = deque([0.0], maxlen=2)  # the quicker of two, since a first job also pays for imports
        while len(waiting) == 1 or (
            waiting and self._thrifty and min(seconds) * len(waiting) < _WORTH_SPREADING_SECONDS
        ):
            started = time.perf_counter()
            yield waiting.popleft()
            seconds.append(time.perf_counter() - started)

    def submit(self, slot: int, call: Callable[[], Any], sharing: int) -> Future[Any]:
        threads = torch.get_num_threads() if "OMP_NUM_THREADS" in os.environ else processes.cores() // sharing
        return processes.submit(slot, _with_threads, max(1, threads), call)

    def abandon(self, futures: Collection[Future[Any]], error: BaseException) -> None:
        processes.stop()
        if isinstance(error, BrokenExecutor):
            raise PoolError(
                f"A worker failed, perhaps for lack of memory. Run it again with fewer workers to continue.\n{error}"
            ) from None


def default_workers(device: torch.device) -> int:
    return processes.cores() if device.type == "cpu" else len(worker_devices(device))


def free_slot(devices: Sequence[torch.device], busy: Collection[int]) -> int:
    """The first idle slot on the device that has the fewest jobs."""
    load = Counter(devices[slot] for slot in busy)
    return min((slot for slot in range(len(devices)) if slot not in busy), key=lambda slot: load[devices[slot]])


def _work_on(device: torch.device, work: Work[Job, Outcome], job: Job) -> Outcome:
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        return work(job, device)


def _with_threads(threads: int, call: Callable[[], Outcome]) -> Outcome:
    torch.set_num_threads(threads)
    return call()
