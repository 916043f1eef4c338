"""Weights as their loader gives them to a layer: PyTorch keeps some in another form, and transformers renames them."""

import copy
import re
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from importlib import import_module
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from mysteryshop.errors import ModelError
from mysteryshop.models.checkpoints.formats import excerpt
from mysteryshop.models.checkpoints.limits import MAX_WEIGHT_SETS, Limits


def _weight_norm(direction: Tensor, length: Tensor) -> Tensor | None:
    sizes = length.shape or (1,) * direction.dim()
    if len(sizes) != direction.dim() or any(a not in (1, b) for a, b in zip(sizes, direction.shape, strict=True)):
        return None
    return direction * (length / direction.square().sum_to_size(sizes).sqrt())


def _spectral_norm(weight: Tensor, left: Tensor, right: Tensor) -> Tensor | None:
    if weight.dim() < 2 or (*left.shape, *right.shape) != weight.flatten(1).shape:
        return None
    return weight / torch.dot(left, torch.mv(weight.flatten(1), right))


# How each form names the parts of a tensor called {}, and how they combine.
_FORMS: dict[tuple[str, ...], Callable[..., Tensor | None]] = {
    ("{}_v", "{}_g"): _weight_norm,
    ("parametrizations.{}.original1", "parametrizations.{}.original0"): _weight_norm,
    ("{}_orig", "{}_u", "{}_v"): _spectral_norm,
    ("parametrizations.{}.original", "parametrizations.{}.0._u", "parametrizations.{}.0._v"): _spectral_norm,
    ("{}_orig", "{}_mask"): lambda weight, mask: weight * mask if weight.shape == mask.shape else None,
}


def in_plain_form(tensors: Mapping[str, Tensor], network: nn.Module, limits: Limits) -> dict[str, Tensor]:
    """A form that the task's own network uses for a tensor is left as it is."""
    plain = dict(tensors)
    if not (unusual := [name for name in plain if name.endswith(("_v", "_orig", ".original", ".original1"))]):
        return plain
    own = tuple(f".{name}" for name in network.state_dict())
    unusual = [name for name in unusual if not f".{name}".endswith(own)]
    transposed = tuple(f".{name}." for name, layer in network.named_modules() if getattr(layer, "transposed", False))
    for (patterns, combine), attribute in product(_FORMS.items(), {name.rpartition(".")[2] for name in own}):
        first = patterns[0].format(attribute)
        for layer in (name.removesuffix(first) for name in unusual if f".{name}".endswith(f".{first}")):
            parts = [layer + pattern.format(attribute) for pattern in patterns]
            if layer + attribute in plain or not all(part in plain for part in parts):
                continue
            limits.tensors.spend(4 * plain[parts[0]].numel())
            values = [plain.pop(part).float() for part in parts]
            swapped = combine is _spectral_norm and f".{layer}".endswith(transposed)
            weight = combine(values[0].transpose(0, 1) if swapped else values[0], *values[1:])
            if weight is None:
                raise ModelError(f"The parts of '{excerpt(layer + attribute)}' do not fit each other.")
            plain[layer + attribute] = weight.transpose(0, 1) if swapped else weight
    for name in (name for name in unusual if name in plain and re.search(r"parametrizations\..*original$", name)):
        raise ModelError(
            f"'{excerpt(name)}' goes through a parametrisation that the file does not describe. "
            "Ask the provider to call torch.nn.utils.parametrize.remove_parametrizations before saving."
        )
    return plain


def is_from_transformers(network: nn.Module) -> bool:
    library = sys.modules.get("transformers.modeling_utils")  # loaded already, if the network is theirs
    return library is not None and isinstance(network, library.PreTrainedModel)


def needs_conversions(network: nn.Module) -> bool:
    return is_from_transformers(network) and "transformers.core_model_loading" in sys.modules


class Conversions:
    """The rules by which version 5 of transformers renames, splits and joins what its files hold."""

    def __init__(self, network: Any) -> None:
        self.network, self.template = network, network.state_dict()
        self.loading = import_module("transformers.core_model_loading")
        rules = import_module("transformers.conversion_mapping").get_model_conversion_mapping(network)
        self.renamings = [rule for rule in rules if isinstance(rule, self.loading.WeightRenaming)]
        self.converters = [rule for rule in rules if isinstance(rule, self.loading.WeightConverter)]

    def __call__(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        last = next(reversed(self.template))  # no rule renames a classifier, so it shows what wrappers have prefixed
        prefixes = [name.removesuffix(last) for name in tensors if name.endswith(f".{last}")][:MAX_WEIGHT_SETS]
        obsolete = self.network._keys_to_ignore_on_load_unexpected or ()
        converted: list[tuple[str, Tensor]] = []
        pending: dict[tuple[str, str], Any] = {}
        for name in sorted(tensors, key=self.loading.dot_natural_key):
            prefix = max(filter(name.startswith, prefixes), key=len, default="")
            key = name.removeprefix(prefix)
            renamed, pattern = self.loading.rename_source_key(
                key, self.renamings, self.converters, self.network.base_model_prefix, self.template
            )
            if renamed not in self.template:
                if key in self.template or not any(re.search(ignored, renamed) for ignored in obsolete):
                    converted.append((name, tensors[name]))
            elif pattern is None:
                converted.append((prefix + renamed, tensors[name]))
            else:
                rule = next(rule for rule in self.converters if pattern in rule.source_patterns)
                rule = pending.setdefault((prefix, renamed), copy.deepcopy(rule))
                rule.add_tensor(renamed, key, pattern, tensors[name])
        for (prefix, renamed), rule in pending.items():
            parts = rule.convert(renamed, model=self.network, config=self.network.config)
            converted += [(prefix + key, part[0] if isinstance(part, list) else part) for key, part in parts.items()]
        for name in (name for name, count in Counter(name for name, _ in converted).items() if count > 1):
            raise ModelError(f"It holds '{excerpt(name)}' twice, under its old name and its new one.")
        return dict(converted)
