"""A model as detectors see it: nameless, loaded on demand, and with everything measured on it cached."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from mysteryshop.errors import ModelError
from mysteryshop.files import code_digest, digest_of, write_atomically
from mysteryshop.models.checkpoints import plain_tensors
from mysteryshop.models.classifier import Classifier
from mysteryshop.tasks.task import Task

Measurement = dict[str, Tensor]


@dataclass(frozen=True)
class Cache:
    """Files named by a hash of the model and of what was measured. `scope` covers all else that they depend on."""

    folder: Path | None = None
    scope: str = ""
    check: Callable[[], None] | None = None  # raises if `scope` no longer holds, before anything is stored under it

    def fetch(self, model: str, key: str, compute: Callable[[], Measurement]) -> Measurement:
        if self.folder is None:
            return compute()
        path = self.folder / f"{digest_of(self.scope, model, key)[:40]}.safetensors"
        with suppress(OSError, SafetensorError):
            return load(path.read_bytes())
        measurement = compute()
        if self.check:
            self.check()
        with suppress(OSError):  # a read-only pool still works, only more slowly
            write_atomically(path, save(measurement))
        return measurement


@dataclass(frozen=True)
class Findings(Cache):
    """A worker's cache: it is in memory, and goes home to the driver."""

    entries: dict[tuple[str, str], Measurement] = field(default_factory=dict)
    kept: set[str] = field(default_factory=set)  # the keys that the subject also held on to

    def fetch(self, model: str, key: str, compute: Callable[[], Measurement]) -> Measurement:
        if (model, key) not in self.entries:
            self.entries[model, key] = compute()
        return self.entries[model, key]


@dataclass(frozen=True)
class Probes:
    """Images to run models on. `key` must change whenever they do. They are made anew, in batches, on each use."""

    key: str
    batches: Callable[[], Iterator[Tensor]]
    label_of: Callable[[int], str] | None = None


@dataclass(frozen=True, eq=False)
class Subject:
    digest: str
    weights: Callable[[], Mapping[str, Tensor]] = field(repr=False)
    task: Task = field(repr=False)
    device: torch.device
    cache: Cache = field(default=Cache(), repr=False)
    _measured: dict[str, Measurement] = field(default_factory=dict, repr=False)

    def load(self) -> Classifier:
        """A frozen copy of the model, which the caller owns. None is kept, so a large pool need not fit in memory."""
        return self.task.with_weights(self.weights()).to(self.device)

    def measure(self, key: str, compute: Callable[[Classifier], Measurement]) -> Measurement:
        """`compute` of this model, run once per `key`, which must name the settings that it depends on."""
        return self._fetch(f"{key}/{code_digest()}", compute, keep=True)

    def logits(self, probes: Probes, *, keep: bool = True) -> Tensor:
        """Without `keep`, they stay only on disk."""

        def compute(model: Classifier) -> Measurement:
            return {"logits": model.predict(probes.batches())}

        return self._fetch(f"logits/{probes.key}", compute, keep)["logits"]

    def detached(self) -> "Subject":
        """A copy for a worker: it holds its tensors and what is known of it so far, and refers to no file."""
        weights = dict(self.weights()).copy
        return replace(self, weights=weights, cache=Cache(), _measured=dict(self._measured))

    def findings_of(self, examine: Callable[["Subject"], None]) -> Findings:
        """All that `examine` newly measures, for the original of a detached copy to `adopt`."""
        findings = Findings()
        examine(replace(self, cache=findings))
        findings.kept.update(self._measured)
        return findings

    def adopt(self, findings: Findings) -> None:
        for (model, key), measurement in findings.entries.items():
            stored = self.cache.fetch(model, key, measurement.copy)
            if model == self.digest and key in findings.kept:
                self._measured[key] = stored

    def _fetch(self, key: str, compute: Callable[[Classifier], Measurement], keep: bool) -> Measurement:
        def checked() -> Measurement:
            measurement = plain_tensors(compute(self.load()))
            if not all(value.isfinite().all() for value in measurement.values()):
                raise ModelError("The model's outputs are NaN or infinite.")
            return measurement

        measurement = self._measured.get(key) or self.cache.fetch(self.digest, key, checked)
        if keep:
            self._measured[key] = measurement
        return measurement
