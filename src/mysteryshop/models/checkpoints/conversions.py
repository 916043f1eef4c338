"""Tensors as `from_pretrained` loads them. Version 5 of transformers renames, splits and joins what its files hold."""

import copy
import re
import sys
from importlib import import_module
from typing import Any

from torch import Tensor, nn

from mysteryshop.errors import ModelError
from mysteryshop.models.checkpoints.formats import excerpt
from mysteryshop.models.checkpoints.limits import MAX_WEIGHT_SETS


def is_from_transformers(network: nn.Module) -> bool:
    library = sys.modules.get("transformers.modeling_utils")  # loaded already, if the network is theirs
    return library is not None and isinstance(network, library.PreTrainedModel)


def needs_conversions(network: nn.Module) -> bool:
    return is_from_transformers(network) and "transformers.core_model_loading" in sys.modules


class Conversions:
    """The library's own rules for one network."""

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
                pending.setdefault((prefix, renamed), copy.deepcopy(rule)).add_tensor(
                    renamed, key, pattern, tensors[name]
                )
        for (prefix, renamed), rule in pending.items():
            parts = rule.convert(renamed, model=self.network, config=self.network.config)
            converted += [(prefix + key, part[0] if isinstance(part, list) else part) for key, part in parts.items()]
        loaded: dict[str, Tensor] = {}
        for name, tensor in converted:
            if name in loaded:
                raise ModelError(f"It holds '{excerpt(name)}' twice, under its old name and its new one.")
            loaded[name] = tensor
        return loaded
