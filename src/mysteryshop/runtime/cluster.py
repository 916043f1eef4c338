"""Workers on a Ray cluster that is already running. None is ever started here, so neither is a dashboard."""

import logging
import socket
import sysconfig
from collections.abc import Callable, Collection
from concurrent.futures import Future
from contextlib import chdir
from functools import cached_property
from importlib.metadata import version
from types import ModuleType
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

import torch

from mysteryshop.errors import MysteryshopError, PoolError, TaskError
from mysteryshop.extras import import_extra
from mysteryshop.files import package_digest
from mysteryshop.hardware import Device, choose_device
from mysteryshop.runtime.processes import environment_default
from mysteryshop.runtime.workers import Elsewhere
from mysteryshop.tasks.task import Task

_ATTEMPTS = 4  # at a job whose worker dies
_CONNECT_SECONDS = 10
# With "0" at import, Ray does not look up the route to a public DNS server to learn this machine's address.
_FINDS_OWN_ADDRESS = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"


class Cluster(Elsewhere):
    """Each job takes one of the cluster's CPUs, and one of its GPUs if the device is cuda. Ray places it."""

    def __init__(self, address: str, task: Task, count: int | None, device: Device, training: bool) -> None:
        if device is not None and str(device) not in ("cpu", "cuda"):
            raise TaskError(f"With Ray, the device is cpu or cuda, not '{device}': the cluster chooses the GPU.")
        self._ray, self._task, self._training = _connect(address), task, training
        resources = self._ray.cluster_resources()
        chosen = torch.device(device or ("cuda" if resources.get("GPU") else "cpu"))
        self._needs = {"CPU": 1, "GPU": 1} if chosen.type == "cuda" else {"CPU": 1}
        if lacking := [name for name in self._needs if resources.get(name, 0) < 1]:
            raise PoolError(f"The Ray cluster at {address} has no {' and no '.join(lacking)} for a job to run on.")
        super().__init__(chosen, count or int(min(resources[name] for name in self._needs)))
        self.driver_device = choose_device() if chosen.type == "cuda" else chosen
        self._references: WeakKeyDictionary[Future[Any], object] = WeakKeyDictionary()

    @cached_property
    def _packed_task(self) -> object:
        from mysteryshop.runtime.transport import pack_task

        return self._ray.put(pack_task(self._task, training=self._training))

    @cached_property
    def _remote(self) -> Any:
        options = {"num_cpus": 1, "num_gpus": self._needs.get("GPU", 0), "max_retries": _ATTEMPTS - 1}
        return self._ray.remote(**options)(_entry_point(version("mysteryshop"), package_digest()))

    def submit(self, slot: int, call: Callable[[], Any], sharing: int) -> Future[Any]:
        from mysteryshop.runtime.transport import pack

        reference = self._remote.remote(self._packed_task, pack(call, self._task))
        future: Future[Any] = reference.future()
        self._references[future] = reference
        return future

    def abandon(self, futures: Collection[Future[Any]], error: BaseException) -> None:
        for future in futures:
            self._ray.cancel(self._references[future], force=True)
        if isinstance(error, self._ray.exceptions.RayTaskError):
            if isinstance(error.cause, MysteryshopError):
                raise error.cause from None
            if isinstance(error.cause, ImportError):
                raise PoolError(str(error.cause)) from None
        elif isinstance(error, self._ray.exceptions.RayError):
            raise PoolError(f"The cluster could not finish a job. Run it again to continue.\n{error}") from None


def _entry_point(release: str, digest: str) -> Callable[[Any, bytes], Any]:
    """A nested function travels whole, so it can check a worker's package before it relies on anything in it."""

    def mysteryshop_job(packed: Any, call: bytes) -> Any:
        import platform
        from importlib.metadata import version

        try:
            from mysteryshop.files import package_digest

            found, same = f"mysteryshop {version('mysteryshop')} ({package_digest()[:8]})", package_digest() == digest
        except ImportError:
            found, same = "no usable mysteryshop", False
        if not same:
            raise ImportError(
                f"The worker on {platform.node()} has {found}, but this machine has mysteryshop {release} "
                f"({digest[:8]}). Install the same version on every node."
            )
        from mysteryshop.hardware import keep_freed_memory
        from mysteryshop.runtime.transport import opened, unpack

        keep_freed_memory()
        with opened(packed) as task:
            return unpack(call, task)()

    return mysteryshop_job


def _connect(address: str) -> ModuleType:
    """The connection stays open, so that later calls find their workers ready."""
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise TaskError(f"Give the Ray cluster as HOST:PORT, as `ray start --head` prints it, not '{address}'.")
    ray = _import_ray()
    try:
        if ray.is_initialized():
            joined = ray.get_runtime_context().gcs_address
            if not _endpoints(joined) & _endpoints(address):
                raise PoolError(f"This process is connected to the Ray cluster at {joined}. Call ray.shutdown() first.")
            return ray
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()  # Ray would retry for minutes
        # Ray puts the current folder first on its workers' import path, and a delivery may have left a module in it.
        # Under `uv run` it would also upload that folder, and the variable that stops this is read only at import.
        without_uv = patch("ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)
        with chdir(sysconfig.get_path("stdlib")), without_uv:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ray.exceptions.RayError) as error:
        raise PoolError(
            f"Cannot join the Ray cluster at {address}: {error}\nIt must be running, with this machine as a node."
        ) from None
    return ray


def _endpoints(address: str) -> set[object]:
    host, _, port = address.rpartition(":")
    return {found[4] for found in socket.getaddrinfo(host.strip("[]"), port)}


def _import_ray() -> ModuleType:
    with environment_default(_FINDS_OWN_ADDRESS, "0"):
        return import_extra("ray", extra="ray", purpose="Running on a cluster")
