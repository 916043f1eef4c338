"""A model as detectors see it: nameless, loaded on demand, and with everything measured on it cached."""

import secrets
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import NoReturn, Self

import torch
from torch import Tensor

from mysteryshop.data.images import batch_size_for
from mysteryshop.errors import ModelError, Unsupported
from mysteryshop.hardware import full_precision
from mysteryshop.models.access import BlackBox, ScoreFunction
from mysteryshop.models.checkpoints import plain_tensors
from mysteryshop.models.classifier import Classifier
from mysteryshop.runtime.cache import Cache, Tensors
from mysteryshop.tasks.task import Task


@dataclass(frozen=True)
class Measurement:
    """Something to compute once for each model. `key` must name every setting that it depends on."""

    key: str
    compute: Callable[[Classifier], Tensors]


@dataclass(frozen=True)
class Probes:
    """Images to run models on. `key` must change whenever they do. They are made in batches, on each use."""

    key: str
    batches: Callable[[], Iterator[Tensor]]
    label_of: Callable[[int], str] | None = None
    _on_gpu: dict[torch.device, list[Tensor]] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_on_gpu": {}}

    @property
    def logits(self) -> Measurement:
        return Measurement(f"logits/{self.key}", lambda model: {"logits": model.predict(self._for(model.device))})

    def _for(self, device: torch.device) -> Iterator[Tensor]:
        """A GPU classifies images far faster than they are made, so it keeps them while half its memory is free."""
        if device.type != "cuda" or device in self._on_gpu:
            yield from map(torch.clone, self._on_gpu[device]) if device in self._on_gpu else self.batches()
            return
        kept: list[Tensor] | None = []
        batches = iter(self.batches())
        for first in batches:
            size = batch_size_for((first.shape[1], first.shape[2], first.shape[3]), device)
            batch = torch.cat([part.to(device) for part in (first, *islice(batches, max(0, size // len(first) - 1)))])
            free, total = torch.cuda.mem_get_info(device)
            kept = [*kept, batch.clone()] if kept is not None and 2 * free > total else None
            yield batch
        if kept:
            self._on_gpu[device] = kept


@dataclass(frozen=True, eq=False)
class Subject:
    digest: str
    weights: Callable[[], Mapping[str, Tensor]] = field(repr=False)
    task: Task = field(repr=False)
    device: torch.device
    cache: Cache = field(default_factory=Cache, repr=False)
    function: ScoreFunction | None = None  # in place of weights

    @classmethod
    def of_function(cls, function: ScoreFunction, task: Task) -> Self:
        """Nothing identifies a function, so nothing that is measured on it is stored."""
        return cls(secrets.token_hex(32), _no_weights, task, torch.device("cpu"), function=function)

    def load(self) -> Classifier:
        """A frozen copy of the model, which the caller owns. None is kept, so a large pool need not fit in memory."""
        if self.function is not None:
            return BlackBox(self.function, self.task.wiring)
        return self.task.with_weights(self.weights()).to(self.device)

    def measure(self, measurement: Measurement) -> Tensors:
        return self.cache.fetch(self.key_of(measurement), lambda: self.compute(measurement))

    def logits(self, probes: Probes) -> Tensor:
        return self.measure(probes.logits)["logits"]

    def key_of(self, measurement: Measurement) -> str:
        return f"{self.digest}/{measurement.key}"

    def compute(self, measurement: Measurement) -> Tensors:
        """Here and now, whatever the cache holds."""
        with full_precision(self.device):
            tensors = plain_tensors(measurement.compute(self.load()))
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise ModelError("The model's outputs are NaN or infinite.")
        return tensors


def _no_weights() -> NoReturn:
    raise Unsupported("A function has no weights to read.")
