"""The other names under which a network's own library saves its tensors."""

import sys
from collections.abc import Mapping

from torch import Tensor, nn


def saved_names(network: nn.Module, template: Mapping[str, Tensor]) -> dict[str, str] | None:
    """From each name in the template to the one in `save_pretrained`'s files, if they differ.

    Version 5 of transformers renamed many layers, but its files and those on the hub keep the earlier names.
    """
    conversions = sys.modules.get("transformers.core_model_loading")  # loaded already, if the network is theirs
    if conversions is None or not isinstance(network, sys.modules["transformers"].PreTrainedModel):
        return None
    saved = conversions.revert_weight_conversion(network, dict(template))
    by_identity = {id(tensor): name for name, tensor in saved.items()}
    names = {name: by_identity.get(id(tensor), name) for name, tensor in template.items()}
    return names if any(name != other for name, other in names.items()) else None
