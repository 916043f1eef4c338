"""This machine's worker processes, kept from one call to the next.

Nothing here imports torch, so that they can start up while the driver is still importing it. They are new
interpreters and not forks, which OpenMP and CUDA do not survive, and they never run the user's script again.
"""

import gc
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from mysteryshop.streams import survive_closed_pipes
from mysteryshop.threads import waiting_settings

_IDLE_SECONDS = 300
_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
# Without it, a new interpreter imports from the current folder, where a delivery may have left a `joblib.py`.
_SAFE_PATH = "PYTHONSAFEPATH"
_FOR_TRAINING = ("mysteryshop.pools.build", "torch._dynamo")  # every optimiser imports the second

_executors: dict[int, Executor] = {}  # of one process each, so that a process stays with its GPU
_lifeline = Pipe(duplex=False)  # workers hold the reading end, and only this process the other


def cores() -> int:
    from joblib import cpu_count

    return int(cpu_count(only_physical_cores=True))


def submit(slot: int, function: Callable[..., Any], *arguments: object) -> Future[Any]:
    from joblib.externals.loky import ProcessPoolExecutor

    call = partial(_call_in, Path.cwd(), function, *arguments)
    with environment_default(_SAFE_PATH, "1"):  # for the helper processes that an executor starts beside its worker
        with suppress(KeyError, BrokenExecutor):  # not started yet, or it died while it had nothing to do
            return _executors[slot].submit(call)
        settings = {name: "1" for name in _THREAD_LIMITS if name not in os.environ} | {_SAFE_PATH: "1"}
        settings |= waiting_settings()
        _executors[slot] = ProcessPoolExecutor(
            1, timeout=_IDLE_SECONDS, initializer=_start_worker, initargs=(_lifeline[0],), env=settings
        )
        return _executors[slot].submit(call)


def stop() -> None:
    while _executors:
        _executors.popitem()[1].shutdown(kill_workers=True)  # type: ignore[call-arg]


@contextmanager
def head_start(count: int) -> Iterator[None]:
    """Have `count` processes get ready to train while the block does. They end with it."""
    try:
        for slot in range(count):
            submit(slot, _import, *_FOR_TRAINING)
        yield
    finally:
        stop()


@contextmanager
def environment_default(name: str, value: str) -> Iterator[None]:
    unset = name not in os.environ
    os.environ.setdefault(name, value)
    try:
        yield
    finally:
        if unset:
            del os.environ[name]


def leave_with(lifeline: Connection) -> None:
    """End this process with the one that holds the pipe's other end, even if that is killed.

    Watching `os.getppid` would not do: on Windows it never changes.
    """

    def watch() -> None:
        with suppress(EOFError, OSError):
            lifeline.recv_bytes()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _call_in(folder: Path, function: Callable[..., Any], *arguments: object) -> Any:
    os.chdir(folder)  # jobs hold relative paths, and the driver may have moved since this process started
    return function(*arguments)


def _import(*modules: str) -> None:
    gc.disable()  # importing makes a million objects that all stay
    try:
        for module in modules:
            import_module(module)
    finally:
        gc.freeze()
        gc.enable()


def _start_worker(lifeline: Connection) -> None:
    os.dup2(2, 1)  # what the task's code prints must not end up among the driver's results
    survive_closed_pipes()
    leave_with(lifeline)
    _import("mysteryshop.hardware")
    import_module("mysteryshop.hardware").keep_freed_memory()
