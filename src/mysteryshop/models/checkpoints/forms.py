"""Weights that PyTorch keeps in another form, computed as a layer computes them outside training."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from mysteryshop.errors import ModelError
from mysteryshop.models.checkpoints.formats import excerpt
from mysteryshop.models.checkpoints.limits import Limits


def _weight_norm(direction: Tensor, length: Tensor) -> Tensor | None:
    sizes = length.shape or (1,) * direction.dim()
    if len(sizes) != direction.dim() or any(a not in (1, b) for a, b in zip(sizes, direction.shape, strict=True)):
        return None
    return direction * (length / direction.square().sum_to_size(sizes).sqrt())


def _spectral_norm(weight: Tensor, left: Tensor, right: Tensor) -> Tensor | None:
    if weight.dim() < 2 or (*left.shape, *right.shape) != weight.flatten(1).shape:
        return None
    return weight / torch.dot(left, torch.mv(weight.flatten(1), right))


def _pruned(weight: Tensor, mask: Tensor) -> Tensor | None:
    return weight * mask if weight.shape == mask.shape else None


# How each form names the parts of a tensor called {}, and how they combine.
_FORMS: dict[tuple[str, ...], Callable[..., Tensor | None]] = {
    ("{}_v", "{}_g"): _weight_norm,
    ("parametrizations.{}.original1", "parametrizations.{}.original0"): _weight_norm,
    ("{}_orig", "{}_u", "{}_v"): _spectral_norm,
    ("parametrizations.{}.original", "parametrizations.{}.0._u", "parametrizations.{}.0._v"): _spectral_norm,
    ("{}_orig", "{}_mask"): _pruned,
}


class PlainForms:
    """A form that the task's own network uses for a tensor is left as it is."""

    def __init__(self, network: nn.Module, limits: Limits) -> None:
        self.limits = limits
        self.own = tuple(f".{name}" for name in network.state_dict())
        self.attributes = {name.rpartition(".")[2] for name in self.own}
        transposed = (name for name, layer in network.named_modules() if getattr(layer, "transposed", False))
        self.transposed = tuple(f".{name}." for name in transposed)

    def __call__(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        plain = dict(tensors)
        for patterns, combine in _FORMS.items():
            for attribute in self.attributes:
                first = patterns[0].format(attribute)
                for name in [name for name in plain if f".{name}".endswith(f".{first}")]:
                    layer = name.removesuffix(first)
                    parts = [layer + pattern.format(attribute) for pattern in patterns]
                    if (
                        f".{name}".endswith(self.own)
                        or layer + attribute in plain
                        or not all(p in plain for p in parts)
                    ):
                        continue
                    self.limits.tensors.spend(4 * plain[name].numel())
                    values = [plain.pop(part).float() for part in parts]
                    swapped = combine is _spectral_norm and f".{layer}".endswith(self.transposed)
                    weight = combine(values[0].transpose(0, 1) if swapped else values[0], *values[1:])
                    if weight is None:
                        raise ModelError(f"The parts of '{excerpt(layer + attribute)}' do not fit each other.")
                    plain[layer + attribute] = weight.transpose(0, 1) if swapped else weight
        for name in plain:
            if f".{name}".endswith(".original") and "parametrizations." in name and not f".{name}".endswith(self.own):
                raise ModelError(
                    f"'{excerpt(name)}' goes through a parametrisation that the file does not describe. "
                    "Ask the provider to call torch.nn.utils.parametrize.remove_parametrizations before saving."
                )
        return plain
