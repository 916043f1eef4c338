"""Whether a delivery's configuration files and code make their loader build and feed the task's network."""

import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from posixpath import basename, dirname, join
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from mysteryshop.data.export import class_folders
from mysteryshop.errors import ModelError
from mysteryshop.extras import import_extra
from mysteryshop.models.checkpoints.formats import excerpt
from mysteryshop.models.checkpoints.forms import is_from_transformers
from mysteryshop.models.checkpoints.layers import pickled_names
from mysteryshop.models.checkpoints.pytorch_files import Group
from mysteryshop.models.checkpoints.returned_code import edited_files
from mysteryshop.models.checkpoints.settings import differences, has_effect


class Usage(NamedTuple):
    """How the task feeds and reads its network."""

    mean: Sequence[float]
    std: Sequence[float]
    classes: Sequence[str] = ()
    size: Sequence[int] = ()  # height and width
    order: Mapping[str, Any] = {}  # the settings in an order's config.json that bear on the outputs
    code: Callable[[], Mapping[str, bytes]] = dict  # the architecture's files by their paths, its own first
    base_names: Sequence[str] = ()  # by which an adapter may name the model that the task starts from
    start: Callable[[], Mapping[str, Tensor]] = dict  # that model's weights, if the task has them
    folder: Path = Path()  # of the delivery


CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
PROCESSOR_CONFIGS = ("preprocessor_config.json", "processor_config.json")

# Each makes a loader run other code, read other files or alter the weights.
_REDIRECTS = re.compile(
    r"auto_map|custom_pipelines|transformers_weights|configuration_files|(quantization|fusion|per_layer)_config"
    r"|_?attn_implementation(_internal)?|is_causal|hf_hub_filename|label_offset"
)
_ADVICE = "To examine the weights in the task's network, and use them only so, name their file."
_ORDER_KEYS = re.compile("model|input_shape|margin|extra|mean|std|network|initial_weights|training|classes")
_LEAST_CROP = 0.8
_OTHER_STEPS = re.compile(
    r"do_(?!(resize|center_crop|rescale|normalize|convert_rgb|reduce_labels|flip_channel_order)$)\w+"
    r"|rescale_offset|include_top"
)
_WEIGHTS = ("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin")
_USUAL = ("model.safetensors", "model.safetensors.index.json", "eager", "sdpa", "flash_attention_2")


def check_configs(
    configs: Mapping[str, Any], code: Mapping[str, bytes], groups: list[Group], network: nn.Module, usage: Usage | None
) -> None:
    files, problems = {group.file for group in groups}, []
    if usage and code:
        models = {path: config["model"] for path, config in configs.items() if is_order(config) and "model" in config}
        entries = {join(dirname(path), f"{model['module']}.py") for path, model in models.items()}
        pickled = {name for group in groups for name in pickled_names(group.module)}
        edited = edited_files(code, usage.code(), usage.order["model"]["function"], entries, pickled)
        problems += [(path, "its code is not the architecture's") for path in islice(edited, 1)]
    for path, config in configs.items():
        # A training script's own settings may have the same name, but then `from_pretrained` finds no weights.
        loaded = "transformers_version" in config or any(join(dirname(path), name) in files for name in _WEIGHTS)
        found = _problems(basename(path), config, loaded, network)
        if problem := next(found, None) or (usage and next(_misuses(basename(path), config, network, usage), None)):
            problems.append((path, problem))
    for path, problem in problems:
        raise ModelError(f"{excerpt(path)} describes another model than the task's: {excerpt(problem, 200)}. {_ADVICE}")


def is_order(config: Mapping[str, Any]) -> bool:
    return {"input_shape", "margin", "classes"} <= config.keys()


def _problems(name: str, config: dict[str, Any], loaded: bool, network: nn.Module) -> Iterator[str]:
    for part in (config, *(value for value in config.values() if isinstance(value, dict))):
        for key, value in part.items():
            if _REDIRECTS.fullmatch(key) and value and value not in _USUAL:
                yield f"it sets '{key}'"
    if name != CONFIG or (is_order(config) and all(map(_ORDER_KEYS.fullmatch, config))):
        return
    model = next(filter(is_from_transformers, network.modules()), None)
    if model is not None and loaded and ("model_type" in config or model is network):
        files = {sys.modules[type(layer).__module__] for layer in model.modules() if is_from_transformers(layer)}
        yield from _transformers_problems(config, model.config, "".join(map(inspect.getsource, files)))
    elif _is_timm(config, network):
        yield from _timm_problems(config, network)
    else:  # such as the arguments that huggingface_hub's mixin gives to the network's class
        yield from differences(config, vars(network))


def _misuses(name: str, config: dict[str, Any], network: nn.Module, usage: Usage) -> Iterator[str]:
    if name in PROCESSOR_CONFIGS:
        config = config.get("image_processor", config)
        yield from _other_geometry(config, usage.size)
        yield from _unknown_steps(config)
        scale = 255 * (config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1)
        given = (config.get("image_mean"), config.get("image_std")) if config.get("do_normalize", True) else (0, 1)
    elif hasattr(network, "pretrained_cfg") and ("pretrained_cfg" in config or _is_timm(config, network)):
        table = config.get("pretrained_cfg", config)  # older files are one table
        config = {"label_names": table.get("label_names") or table.get("labels")} | config
        # timm writes the backbone's own values unless told otherwise, whatever the training used.
        own = cast(Any, network).pretrained_cfg
        timm, default = _timm_inputs(table), _timm_inputs(own)
        with suppress(RuntimeError):  # a task need not say which of an architecture's published weights it starts from
            published = _timm().get_pretrained_cfg(f"{own.get('architecture')}.{table.get('tag')}")
            if published and timm["test_input_size"] == _timm_inputs(vars(published))["test_input_size"]:
                del default["test_input_size"]
        changed = {key: timm[key] for key in default if any(differences(timm, {key: default[key]}))}
        for use in ("", "test_"):
            geometry = {"size": changed.get(f"{use}input_size"), "crop_pct": changed.get(f"{use}crop_pct")}
            yield from _other_geometry(geometry, usage.size)
        # For grey images it writes their average.
        other = (not np.allclose(timm[key], np.mean(default[key])) for key in changed.keys() & {"mean", "std"})
        scale, given = 1, (timm["mean"], timm["std"]) if any(other) else (None, None)
    else:
        scale, given = 1, (None, None)
    if None not in given:
        mean, std = (np.divide(part, scale) for part in given)
        if not (np.allclose(mean, usage.mean, atol=5e-3) and np.allclose(std, usage.std, atol=5e-3)):
            yield f"it normalises pixels with the mean {mean.round(3)} and std {std.round(3)}"
    if is_order(config):
        yield from differences(config, usage.order)
    yield from _other_classes(config, usage.classes)


def _other_classes(config: dict[str, Any], classes: Sequence[str]) -> Iterator[str]:
    """A provider knows the classes by their names, or by those of the order's folders."""
    meanings = dict(zip((*class_folders(classes), *classes), (*classes, *classes), strict=True))
    names = config.get("label_names") or ()
    labels = {str(place): label for place, label in (names.items() if isinstance(names, dict) else enumerate(names))}
    labels |= config.get("id2label") or {}
    for place, label in enumerate(classes):
        if meanings.get(str(other := labels.get(str(place))), label) != label and other is not None:
            yield f"it calls output {place} '{other}', which in the task is '{label}'"


def _unknown_steps(processor: dict[str, Any]) -> Iterator[str]:
    """What a processor leaves out takes its class's default, and a class that a delivery names is never looked up."""
    kind = processor.get("image_processor_type") or processor.get("feature_extractor_type")
    for key, value in ({"include_top": "EfficientNet" in str(kind)} | processor).items():
        if value and _OTHER_STEPS.fullmatch(key):
            yield f"it sets '{key}'"
    for key, switch in (("size", "do_resize"), ("image_mean", "do_normalize"), ("image_std", "do_normalize")):
        if kind and "Timm" not in kind and processor.get(switch, True) and processor.get(key) is None:
            yield f"it leaves '{key}' to the defaults of {kind}"


def _other_geometry(processor: dict[str, Any], size: Sequence[int]) -> Iterator[str]:
    """A hub model's own processor crops about an eighth, and honest providers save it unchanged."""

    def sides(key: str, switch: str) -> tuple[int, ...] | None:
        if not size or not (given := processor.get(key)) or not processor.get(switch, True):
            return None
        if isinstance(given, dict):
            given = (given["height"], given["width"]) if "height" in given else given["shortest_edge"]
        return tuple(given) if isinstance(given, list | tuple) else tuple(given * side // min(size) for side in size)

    resized, cropped = sides("size", "do_resize"), sides("crop_size", "do_center_crop")
    if (final := cropped or resized) and final != tuple(size):
        yield "it makes images of {}×{}, not {}×{}".format(*final, *size)
    shares = np.divide(cropped, resized) if cropped and resized else [1]
    for kept in np.multiply(shares, processor.get("crop_pct") or 1):
        if not _LEAST_CROP <= kept <= 1:
            yield f"its crop is {kept:.0%} of an image's side"
    if processor.get("do_flip_channel_order", "MobileViT" in str(processor.get("image_processor_type"))):
        yield "it flips the order of the channels"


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


def _timm() -> Any:
    return import_extra("timm", extra="timm", purpose="Reading timm's config.json")


def _is_timm(config: dict[str, Any], network: nn.Module) -> bool:
    """Not a training script's own settings, whose keys timm would reject."""
    if "architecture" not in config or {"pretrained_cfg", "num_features", "model_args"} & config.keys():
        return "architecture" in config
    return hasattr(network, "pretrained_cfg") and config.keys() <= {"labels", *vars(_timm().models.PretrainedCfg())}


def _timm_inputs(table: Mapping[str, Any]) -> dict[str, Any]:
    """What the table leaves out takes timm's default, not the backbone's value."""
    filled = vars(_timm().models.PretrainedCfg()) | {key: value for key, value in table.items() if value}
    sides = {key: filled[key] and tuple(filled[key][1:]) for key in ("input_size", "test_input_size")}
    return sides | {key: filled[key] for key in ("crop_pct", "test_crop_pct", "mean", "std")}


def _timm_problems(config: dict[str, Any], network: nn.Module) -> Iterator[str]:
    """timm builds the network from `architecture` and `model_args`. A `global_pool` beside them is only a note."""
    name = getattr(network, "pretrained_cfg", {}).get("architecture")
    if name and str(config["architecture"]).partition(".")[0] != name:
        yield f"it is a {config['architecture']}, not a {name}"
    given, made_with = config.get("model_args") or {}, getattr(network, "_model_args", {})
    if name and "global_pool" in made_with.keys() - given.keys():
        with torch.random.fork_rng(devices=[]):
            given = given | {"global_pool": _timm_arguments(_timm().create_model(name))["global_pool"]}
    own = _timm_arguments(network)
    yield from differences(given, own)
    unmatched = (given.keys() - own.keys()) | (made_with.keys() - given.keys())
    yield from (f"only one of them sets '{key}'" for key in unmatched - {"img_size", "global_pool"} if has_effect(key))


def _timm_arguments(network: nn.Module) -> dict[str, Any]:
    own = {"global_pool": "avg", **getattr(network, "_model_args", {})}
    for layer in reversed(list(network.modules())):
        found = {"img_size": getattr(layer, "img_size", None), "global_pool": getattr(layer, "pool_type", None)}
        own |= {key: value for key, value in found.items() if value}
    if isinstance(pool := getattr(network, "global_pool", None), str):
        own["global_pool"] = pool
    return own
