"""What a network is before it is trained, whichever files, modules or variables its code got that from.

Only what is the same on every machine and in every release of PyTorch may count. So random draws are left out, and so
are strings and whole numbers, which hold paths, devices and thread counts.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor, nn

from mysteryshop.files import digest_of
from mysteryshop.models.architectures.libraries import LIBRARIES

_NESTING = 4  # of settings within settings


def outline_digest(build: Callable[[int], nn.Module]) -> str:
    """Follows the parameters' shapes, which are frozen, rates such as dropout's, and tensors that are not drawn.

    `build` takes a seed. Whatever differs between two seeds was drawn.
    """
    with patch("torch.manual_seed", return_value=torch.default_generator):  # or a constructor could fix its draws
        one, other = build(0), build(1)
    parameters = [(parameter.shape, parameter.requires_grad) for parameter in one.parameters()]
    rates = [f"{rate:.6g}" for rate, again in zip(_rates(one), _rates(other), strict=False) if rate == again]
    pairs = zip(one.state_dict().values(), other.state_dict().values(), strict=False)
    fixed = [_summary(a) for a, b in pairs if isinstance(a, Tensor) and a.is_floating_point() and a.equal(b)]
    return digest_of(parameters, rates, fixed)


def _rates(network: nn.Module) -> Iterator[float]:
    """The real numbers that each layer holds, or that its `forward` takes from around it."""
    for layer in network.modules():
        library = type(layer).__module__.partition(".")[0]
        if library not in LIBRARIES:  # what their layers hold changes between releases
            yield from _reals({name: value for name, value in vars(layer).items() if not name.startswith("_")})
        if library not in (*LIBRARIES, "torch") and inspect.isfunction(type(layer).forward):
            around = inspect.getclosurevars(inspect.unwrap(type(layer).forward))
            yield from _reals(dict(sorted({**around.globals, **around.nonlocals}.items())))


def _reals(value: object, depth: int = _NESTING) -> Iterator[float]:
    if isinstance(value, SimpleNamespace) or is_dataclass(value):
        value = getattr(value, "__dict__", None)
    if isinstance(value, Mapping) and depth:
        for item in value.values():
            yield from _reals(item, depth - 1)
    elif isinstance(value, float) and value:
        yield value


def _summary(tensor: Tensor) -> int:
    """One coarse number, so that the rounding in a computed table next to never moves it."""
    values = tensor.cpu().flatten().double().nan_to_num(0, 0, 0)
    weights = torch.arange(1, len(values) + 1, dtype=torch.float64).cos()
    return round(1000 * float((values @ weights).asinh()))
