"""A new last layer for fine-tuning a timm model. timm's own can be so large that it wrecks the features."""

from typing import Any

from torch import Tensor


def head_tensors(network: Any) -> dict[str, Tensor]:
    layers = network.pretrained_cfg.get("classifier") or ()
    layers = [layers] if isinstance(layers, str) else layers
    return {name: tensor for name, tensor in network.state_dict().items() if name.rpartition(".")[0] in layers}


def with_small_head(network: Any) -> Any:
    for tensor in head_tensors(network).values():
        tensor.normal_(0, 0.01 * (tensor.dim() > 1))
    return network
