"""A model as detectors see it: nameless, loaded on demand, and with everything measured on it cached."""

import secrets
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NoReturn, Self

import torch
from torch import Tensor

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
    """Images to run models on. `key` must change whenever they do. They are made anew, in batches, on each use."""

    key: str
    batches: Callable[[], Iterator[Tensor]]
    label_of: Callable[[int], str] | None = None

    @property
    def logits(self) -> Measurement:
        return Measurement(f"logits/{self.key}", lambda model: {"logits": model.predict(self.batches())})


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
