"""Comparing a delivery's settings, of a layer or in a configuration file, with those of the task's network."""

import inspect
import re
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from mysteryshop.models.checkpoints.formats import excerpt
from mysteryshop.models.checkpoints.pickles import Call, Name, state_of

# These bear on training, speed or labelling, or else show in the tensors' shapes.
_NO_EFFECT = re.compile(
    r"_.*|training|inplace|momentum|.*drop.*|.*checkpointing|fused_attn|device|(torch_)?dtype|lr|learning_rate"
    r"|weight_decay|initializer_\w+|layerscale_value|layer_scale_init_value|loss_type|num_classes|num_labels|in_chans"
    r"|id2label|label2id|problem_type|architectures|name_or_path|\w+_cfg|feature_info|stage_names|transformers_version"
    r"|out_(features|indices)|return_dict|output_(attentions|hidden_states)|use_cache|chunk_size_feed_forward"
)


def has_effect(name: object) -> bool:
    return isinstance(name, str) and not _NO_EFFECT.fullmatch(name)


def differences(delivered: Mapping[Any, Any], own: Mapping[Any, Any]) -> Iterator[str]:
    """Of the settings that both have."""
    for name, value in own.items():
        if name in delivered and has_effect(name) and not _agrees(delivered[name], value):
            yield f"'{name}' is {_shown(delivered[name])}, not {_shown(value)}"


def _agrees(delivered: Any, own: Any) -> bool:
    if isinstance(own, Enum):
        own, delivered = own.value, delivered.arguments if isinstance(delivered, Call) else delivered
    if isinstance(delivered, Enum):
        delivered = delivered.value
    if isinstance(own, Tensor):
        if not isinstance(delivered, Tensor) or delivered.shape != own.shape:
            return False
        return torch.allclose(delivered.cpu().double(), own.cpu().to(delivered.dtype).double(), atol=1e-6)
    if isinstance(own, list | tuple):
        given = delivered if isinstance(delivered, list | tuple) else [delivered] * len(own)  # 3 stands for (3, 3)
        return len(given) == len(own) and all(map(_agrees, given, own))
    if own is None or isinstance(own, int | float | str):
        given = delivered if isinstance(delivered, list | tuple) and 0 < len(delivered) <= 3 else [delivered]
        return all(isinstance(value, int | float | str | None) and value == own for value in given)
    if inspect.isroutine(own) or inspect.isclass(own):
        name = delivered.name if isinstance(delivered, Name | Call) else getattr(delivered, "__name__", "")
        return bool(name.rpartition(".")[2] == own.__name__)
    if hasattr(own, "model_type"):  # a transformers configuration, which layers consult as they run
        own, delivered = vars(own), state_of(delivered) or getattr(delivered, "__dict__", {})
    return not isinstance(own, dict) or (isinstance(delivered, dict) and not any(differences(delivered, own)))


def _shown(value: object) -> str:
    parts = value if isinstance(value, list | tuple) and len(value) <= 8 else [value]
    plain = all(isinstance(part, float | str | None) or (isinstance(part, int) and abs(part) < 2**63) for part in parts)
    return excerpt(repr(value), 60) if plain else "another value"
