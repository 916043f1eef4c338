"""Choosing a device, and setting a process up for tensor work."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from mysteryshop.errors import TaskError

Device = str | torch.device | None

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def choose_device(device: Device = None) -> torch.device:
    """The one asked for, or else the best one present."""
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        usable = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise TaskError(f"The device '{device}' cannot be used: {str(error).splitlines()[0]}") from None
    return torch.device("cuda") if str(device) == "cuda" else usable  # without a number, it stands for every GPU


def worker_devices(device: torch.device) -> list[torch.device]:
    """The devices that workers can be spread over: every visible GPU for plain "cuda", or else just this one."""
    if device == torch.device("cuda"):
        return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [device]


def arithmetic_of(device: torch.device) -> str:
    """Whatever decides how sums are rounded there."""
    chip = torch.cuda.get_device_name(device) if device.type == "cuda" and torch.cuda.is_available() else None
    return f"torch {torch.__version__} on {device.type}, {chip or torch.backends.cpu.get_cpu_capability()}"


def kept_random_state(device: torch.device) -> AbstractContextManager[None]:
    """Whatever is seeded or drawn inside, on the CPU or on `device`, leaves the caller's generators as they were."""
    return torch.random.fork_rng(devices=[device] if device.type == "cuda" else [])


def full_precision(device: torch.device) -> AbstractContextManager[None]:
    """True float32, for measuring. cuDNN's default, TF32, rounds by more than fine-tuned runs differ."""
    return _whatever_the_caller_has_set(device, cudnn_precision="ieee")


def default_precision(device: torch.device) -> AbstractContextManager[None]:
    """As in a new process, for training. References that round otherwise make every honest delivery stand out."""
    return _whatever_the_caller_has_set(device, cudnn_precision="tf32")


@contextmanager
def _whatever_the_caller_has_set(device: torch.device, cudnn_precision: str) -> Iterator[None]:
    backends: Any = torch.backends
    with ExitStack() as stack:
        for operation in (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv):
            stack.callback(setattr, operation, "fp32_precision", operation.fp32_precision)
            operation.fp32_precision = cudnn_precision if operation is backends.cudnn.conv else "ieee"
        # Only the outermost autocast clears its cache, so a loop with one of its own would train on stale weights.
        stack.enter_context(torch.autocast(device.type, enabled=False, cache_enabled=False))
        with torch.inference_mode(False), torch.enable_grad():
            yield


def keep_freed_memory() -> None:
    """Stop glibc from handing each step's activations back to the kernel, which costs a tenth of the time.

    It changes the whole process, so only the command line and our own workers call it.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 512 << 20)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
