"""Whether a delivery's configuration files make transformers or timm build the task's network."""

import inspect
import re
import sys
from collections.abc import Iterator, Mapping, Sequence, Set
from posixpath import basename, dirname, join
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from mysteryshop.errors import ModelError
from mysteryshop.models.checkpoints.conversions import is_from_transformers
from mysteryshop.models.checkpoints.formats import excerpt
from mysteryshop.models.checkpoints.settings import differences, has_effect


class Usage(NamedTuple):
    """How the task feeds and reads its network."""

    mean: Sequence[float]
    std: Sequence[float]
    classes: Sequence[str] = ()


CONFIG = "config.json"
PROCESSOR_CONFIGS = ("preprocessor_config.json", "processor_config.json")

# Each makes a loader run other code, read other files or alter the weights.
_REDIRECTS = re.compile(
    r"auto_map|custom_pipelines|transformers_weights|configuration_files|(quantization|fusion|per_layer)_config"
    r"|_?attn_implementation(_internal)?|is_causal|hf_hub_filename|label_offset"
)
_WEIGHTS = ("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin")
_USUAL = ("model.safetensors", "model.safetensors.index.json", "eager", "sdpa", "flash_attention_2")


def check_configs(configs: Mapping[str, Any], files: Set[str], network: nn.Module, usage: Usage | None) -> None:
    """`files` are those that hold tensors."""
    for path, config in configs.items():
        # A training script's own settings may have the same name, but then `from_pretrained` finds no weights.
        loaded = "transformers_version" in config or any(join(dirname(path), name) in files for name in _WEIGHTS)
        for problem in _problems(basename(path), config, loaded, network, usage):
            raise ModelError(
                f"{excerpt(path)} describes another model than the task's: {excerpt(problem, 200)}. "
                "To examine the weights in the task's network, and use them only so, name their file."
            )


def _problems(
    name: str, config: dict[str, Any], loaded: bool, network: nn.Module, wanted: Usage | None
) -> Iterator[str]:
    for part in (config, *(value for value in config.values() if isinstance(value, dict))):
        for key, value in part.items():
            if _REDIRECTS.fullmatch(key) and value and value not in _USUAL:
                yield f"it sets '{key}'"
    given = _normalisation(name, config, network) if wanted else None
    if wanted and given and not all(np.allclose(a, b, atol=5e-3) for a, b in zip(given, wanted[:2], strict=True)):
        yield "it normalises pixels with the mean {} and std {}".format(*(np.round(part, 3) for part in given))
    if name != CONFIG:
        return
    labels = {str(place): label for place, label in enumerate(config.get("label_names") or ())} | (
        config.get("id2label") or {}
    )
    for place, label in enumerate(wanted.classes if wanted else ()):
        if wanted and (given_label := labels.get(str(place), label)) != label and given_label in wanted.classes:
            yield f"it calls output {place} '{given_label}', which in the task is '{label}'"
    model = next(filter(is_from_transformers, network.modules()), None)
    if model is not None and loaded and ("model_type" in config or model is network):
        files = {sys.modules[type(layer).__module__] for layer in model.modules() if is_from_transformers(layer)}
        yield from _transformers_problems(config, model.config, "".join(map(inspect.getsource, files)))
    elif "architecture" in config and {"pretrained_cfg", "num_features", "model_args"} & config.keys():
        yield from _timm_problems(config, network)
    else:  # such as the arguments that huggingface_hub's mixin gives to the network's class
        yield from differences(config, vars(network))


def _normalisation(name: str, config: dict[str, Any], network: nn.Module) -> tuple[Any, Any] | None:
    """The mean and standard deviation that it prescribes for pixels in [0, 1]."""
    if name in PROCESSOR_CONFIGS:
        config = config.get("image_processor", config)
        scale = 255 * (config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1)
        given = (config.get("image_mean"), config.get("image_std")) if config.get("do_normalize", True) else (0, 1)
        return None if None in given else (np.divide(given[0], scale), np.divide(given[1], scale))
    # timm writes the backbone's own values unless told otherwise, whatever the training used.
    timm, default = config.get("pretrained_cfg", {}), getattr(network, "pretrained_cfg", {})
    changed = any(differences(timm, {key: default[key] for key in ("mean", "std") if key in default}))
    return (timm["mean"], timm["std"]) if changed else None


def _transformers_problems(delivered: dict[str, Any], config: Any, source: str) -> Iterator[str]:
    own = config.to_dict()
    if "config.image_size" not in source:  # a convolutional network only takes note of it
        own.pop("image_size", None)
    nested = {key for key in config.sub_configs if isinstance(own.get(key), dict) and key in delivered}
    for key in nested:
        yield from _transformers_problems(dict(delivered[key]), getattr(config, key), source)
    # What the file leaves out takes its default. No value of the file's reaches the library, which trusts them.
    defaults = type(config)(**{key: own[key] for key in own if key in delivered and key != "model_type"}).to_dict()
    yield from differences(defaults | delivered, {key: own[key] for key in own if key not in nested})
    for key, value in delivered.items():
        consulted = hasattr(config, key) or f'config, "{key}"' in source
        if key not in defaults and has_effect(key) and consulted and getattr(config, key, None) != value:
            yield f"it sets '{key}'"


def _timm_problems(config: dict[str, Any], network: nn.Module) -> Iterator[str]:
    name = getattr(network, "pretrained_cfg", {}).get("architecture")
    if name and str(config["architecture"]).partition(".")[0] != name:
        yield f"it is a {config['architecture']}, not a {name}"
    given, made_with = config.get("model_args") or {}, getattr(network, "_model_args", {})
    own = dict(made_with)
    for layer in reversed(list(network.modules())):
        found = {"img_size": getattr(layer, "img_size", None), "global_pool": getattr(layer, "pool_type", None)}
        own |= {key: value for key, value in found.items() if value}
    if isinstance(pool := getattr(network, "global_pool", None), str):
        own["global_pool"] = pool
    own.setdefault("global_pool", "avg")
    yield from differences(given, own)
    unmatched = (given.keys() - own.keys()) | (made_with.keys() - given.keys())
    yield from (f"only one of them sets '{key}'" for key in unmatched - {"img_size", "global_pool"} if has_effect(key))
