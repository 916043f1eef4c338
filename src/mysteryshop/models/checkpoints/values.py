"""Checking delivered tensors against the architecture's shapes and types, and converting them."""

from collections.abc import Mapping

import torch
from torch import Tensor

from mysteryshop.errors import ModelError
from mysteryshop.models.checkpoints.matching import COUNTER, first_few, tied_names


def cast_to_template(delivered: Mapping[str, Tensor], template: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A tensor for every name in the template, in its type."""
    weights = {name: tensor for name, tensor in delivered.items() if not name.endswith(COUNTER)}
    _refuse(
        "Tensors have the wrong shape for the task's architecture",
        [
            f"{name} is {list(tensor.shape)}, not {list(template[name].shape)}"
            for name, tensor in weights.items()
            if tensor.shape != template[name].shape
        ],
    )
    _refuse(
        "Tensors have the wrong type, as in a quantised model",
        [
            f"{name} is {_type_name(tensor)}"
            for name, tensor in weights.items()
            if tensor.is_complex() != template[name].is_complex()
            or (template[name].is_floating_point() and not tensor.is_floating_point())
        ],
    )
    cast = {name: tensor.to(template[name].dtype).contiguous() for name, tensor in weights.items()}
    _refuse("Tensors hold NaN or infinite values", [name for name, tensor in cast.items() if not _finite(tensor)])
    variances = (name for name in cast if name.endswith("running_var"))
    _refuse("BatchNorm variances are negative", [name for name in variances if (cast[name] < 0).any()])

    for tied in tied_names(template):
        if tied[0].endswith(COUNTER):
            cast |= dict.fromkeys(tied, _counter(delivered.get(tied[0]), template[tied[0]]))
            continue
        first, *others = (name for name in tied if name in cast)
        _refuse(
            f"The architecture shares the tensor {first}, but its copies differ",
            [name for name in others if not torch.equal(cast[name], cast[first])],
        )
        cast |= dict.fromkeys(tied, cast[first])
    return {name: cast[name] for name in template}


def precision_of(delivered: Mapping[str, Tensor]) -> str:
    weights = (tensor for name, tensor in delivered.items() if not name.endswith(COUNTER))
    types = {_type_name(tensor) for tensor in weights if tensor.is_floating_point()}
    return types.pop() if len(types) == 1 else "mixed"


def _finite(tensor: Tensor) -> bool:
    # A sum is several times quicker than the exact test, which is then needed only if it overflows.
    total = abs(tensor.sum().item())
    return total < float("inf") or bool(tensor.isfinite().all())


def _counter(delivered: Tensor | None, template: Tensor) -> Tensor:
    """No output depends on it. Old files lack it, and a cast to half precision can make it infinite."""
    if delivered is None or delivered.shape != template.shape or delivered.dtype != template.dtype:
        return torch.zeros_like(template, device="cpu")
    return delivered


def _type_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _refuse(problem: str, cases: list[str]) -> None:
    if cases:
        raise ModelError(f"{problem}: {first_few(cases)}.")
