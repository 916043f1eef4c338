"""Whether a module in memory computes what the task's network does. Its owner runs it already, so we may too."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from mysteryshop.data.images import Shape
from mysteryshop.errors import ModelError
from mysteryshop.models.checkpoints.layers import LIBRARIES, class_of

_HARMLESS = {"clone", "to_copy", "unsafe_view", "squeeze", "unsqueeze", "softmax", "log_softmax"}
_AVERAGES = {"avg_pool2d", "adaptive_avg_pool2d"}


def check_behaviour(module: nn.Module, network: nn.Module, shape: Shape) -> None:
    """Equal outputs are not enough, as a trigger in `forward` would lie dormant. Its test for one would still run."""
    like = next(tensor for tensor in module.state_dict().values() if tensor.is_floating_point())
    images = torch.randn(4, *shape, generator=torch.Generator().manual_seed(0)).to(like)
    (found, steps), (wanted, own_steps) = _run(module, images), _run(network.to(like), images)
    known = {type(layer) for layer in network.modules()}  # which may choose among equivalent kernels
    foreign = any(type(layer) not in known and not class_of(layer).startswith(LIBRARIES) for layer in module.modules())
    if foreign and (extra := steps - own_steps):
        raise ModelError(f"The module is not the task's network: its forward also runs {', '.join(sorted(extra))}.")
    tolerance = max(1e-4, 4 * torch.finfo(like.dtype).eps)
    forms = [form for one in wanted for form in (one, one.softmax(-1), one.log_softmax(-1))]
    if not any(a.shape == b.shape and (a - b).norm() <= tolerance * b.norm() for a in found[:1] for b in forms):
        raise ModelError("The module is not the task's network: with the same weights, it gives other outputs.")


def _run(module: nn.Module, images: Tensor) -> tuple[list[Tensor], Counter[str]]:
    """The outputs that could be scores, the narrowest first, and the operations that gave them."""
    modes = {layer: layer.training for layer in module.modules()}
    try:
        with torch.no_grad(), torch.compiler.set_stance("force_eager"), _Steps(images := images.clone()) as steps:
            output = module.eval()(images)
    except Exception as error:
        raise ModelError(f"The module cannot take the task's images: {error}") from error
    finally:
        for layer, training in modes.items():
            layer.training = training
    outputs = [tensor.float().reshape(len(images), -1) for tensor in _tensors_in(output) if tensor.dim()]
    return sorted(outputs, key=Tensor.numel), steps.counts


class _Steps(TorchDispatchMode):
    """Counts the operations on whatever depends on the images."""

    def __init__(self, images: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.counts: Counter[str] = Counter()
        self._derived = {id(images): images}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(id(tensor) in self._derived for tensor in _tensors_in([args, kwargs])):
            self._derived |= {id(tensor): tensor for tensor in _tensors_in(result)}
            name = func.overloadpacket.__name__.strip("_")
            if not func.is_view and name not in _HARMLESS and torch.Tag.inplace_view not in func.tags:
                self.counts["mean" if name in _AVERAGES else name] += 1
        return result


def _tensors_in(value: Any) -> Iterator[Tensor]:
    value = getattr(value, "logits", value)
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(part)
