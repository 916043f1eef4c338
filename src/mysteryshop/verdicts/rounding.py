"""Rounding the references as a delivery was. Fine-tuned runs can differ by less than half precision does."""

from collections.abc import Iterable

import torch
from torch import Tensor

from mysteryshop.models.checkpoints import weights_digest
from mysteryshop.runtime.subject import Subject

Rounding = frozenset[tuple[str, torch.dtype]]  # tensors by name, each with the type that it went through

_TYPES = (torch.bfloat16, torch.float16)  # the coarser first


def rounding_of(subject: Subject) -> Rounding:
    """Read from the values, since a model that was cast back to full precision is still rounded."""
    weights = {name: tensor for name, tensor in subject.weights().items() if tensor.is_floating_point()}
    sizes = {name: parameter.numel() for name, parameter in subject.task.template.named_parameters()}
    for dtype in _TYPES:
        exact = [name for name, tensor in weights.items() if _through(tensor, dtype).equal(tensor)]
        if 2 * sum(sizes.get(name, 0) for name in exact) > sum(sizes.values()):  # constants are exact in any model
            return frozenset((name, dtype) for name in exact)
    return frozenset()


def joined(roundings: Iterable[Rounding]) -> Rounding:
    """The coarsest type for each tensor."""
    finest_first = sorted(frozenset().union(*roundings), key=lambda entry: -_TYPES.index(entry[1]))
    return frozenset(dict(finest_first).items())


def rounded(subject: Subject, rounding: Rounding) -> Subject:
    def weights() -> dict[str, Tensor]:
        tensors = dict(subject.weights())
        return tensors | {name: _through(tensors[name], dtype) for name, dtype in rounding}

    digest = weights_digest(weights())
    if digest == subject.digest:
        return subject
    return Subject(digest, weights, subject.task, subject.device, subject.cache)


def _through(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    largest = torch.finfo(dtype).max
    return tensor.float().clamp(-largest, largest).to(dtype).to(tensor.dtype)
