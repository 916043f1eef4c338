"""peft's LoRA adapters, merged into their base as its loader would apply them."""

import re
from collections.abc import Mapping, Set
from dataclasses import replace
from os.path import normpath
from posixpath import basename, dirname, join
from typing import Any

from torch import Tensor

from mysteryshop.errors import ModelError
from mysteryshop.models.checkpoints.configs import ADAPTER_CONFIG, Usage
from mysteryshop.models.checkpoints.formats import excerpt
from mysteryshop.models.checkpoints.limits import Limits
from mysteryshop.models.checkpoints.pytorch_files import Group

_ASK_TO_MERGE = "Ask the provider for the merged weights, from merge_and_unload()."
_OTHER_BASE = "its loader may take another base. To use the delivered one, remove base_model_name_or_path from {}"
_ROOT = "base_model.model."
_LORA = re.compile(r"(.+)\.lora_(A|B|magnitude_vector)(\.(?!weight$)[^.]+)?(\.weight)?")
_UNDERSTOOD = re.compile(
    r"r|rank_pattern|lora_alpha|alpha_pattern|use_rslora|use_dora|(target|exclude)_modules|modules_to_save|bias"
    r"|layers_to_transform|init_lora_weights|lora_dropout|peft_\w+|task_type|auto_mapping|base_model_name_or_path"
    r"|revision|inference_mode|megatron_core|qalora_group_size|runtime_config"
)


def is_adapter(group: Group) -> bool:
    return basename(group.file).startswith("adapter_model.")


def merge_state(group: Group, configs: Mapping[str, Any], limits: Limits) -> Group:
    """A `PeftModel`'s state dictionary holds the base and the adapter together, but not the adapter's scale."""
    if is_adapter(group) or not any(".base_layer." in name for name in group.tensors):
        return group
    names = {name: name.partition(_ROOT)[2] or name for name in group.tensors if ".original_module." not in name}
    names = {name: re.sub(r"\.(base_layer|modules_to_save\.[^.]+)\.", ".", short) for name, short in names.items()}
    tensors = {short: group.tensors[name] for name, short in names.items()}
    if len(tensors) < len(names):
        raise _unusable(group, "it holds several adapters or several models")
    adapter = {name: tensors.pop(name) for name in list(tensors) if _LORA.fullmatch(name)}
    return replace(group, tensors=_merged(tensors, adapter, _config(group, configs), group, limits))


def merge_adapters(groups: list[Group], configs: Mapping[str, Any], limits: Limits, usage: Usage | None) -> list[Group]:
    """An adapter replaces a base in its own folder. With a base elsewhere, either model might be used.

    An adapter that comes alone is applied to the weights that the task starts from.
    """
    bases = [group for group in groups if not is_adapter(group)]
    merged, replaced = [], []
    for adapter in filter(is_adapter, groups):
        config = _config(adapter, configs)
        if not all(name.startswith(_ROOT) for name in adapter.tensors):
            raise _unusable(adapter, f"its tensors' names do not start with '{_ROOT}'")
        used = (name for name in adapter.tensors if not re.search(r"\.(original_module|modules_to_save)\.", name))
        tensors = {name.removeprefix(_ROOT): adapter.tensors[name] for name in used}
        adapted = {f"{found[1]}.weight" for found in map(_LORA.fullmatch, tensors) if found}
        limits.steps.spend(len(bases) * len(tensors))
        fitting = [base for base in bases if adapted and adapted <= base.tensors.keys()]
        beside = [base for base in fitting if dirname(base.file) == dirname(adapter.file)]
        if not bases and usage and adapted and adapted <= (start := usage.start()).keys():
            if _base_name(config) not in ("", *usage.base_names):
                raise _unusable(adapter, f"it names '{excerpt(_base_name(config))}' as its base, not the task's start")
            merged.append(Group(_merged(start, tensors, config, adapter, limits), adapter.file))
        elif not fitting:
            raise _unusable(adapter, "it comes with no base model that has the layers that it adapts")
        replaced += beside
        for base in beside or fitting:
            if usage and not _is_named_base(base, tensors.keys(), config, usage):
                raise _unusable(adapter, _OTHER_BASE.format(ADAPTER_CONFIG))
            weights = _merged(base.tensors, tensors, config, adapter, limits)
            merged.append(Group(weights, adapter.file, module=base.module))
    return [base for base in bases if base not in replaced] + merged


def _base_name(config: dict[str, Any]) -> str:
    named = config.get("base_model_name_or_path")
    return "@".join(filter(None, (named, config.get("revision")))) if named else ""


def _is_named_base(base: Group, replaced: Set[str], config: dict[str, Any], usage: Usage) -> bool:
    if not (named := config.get("base_model_name_or_path")):
        return True
    if _base_name(config) in usage.base_names:
        start = usage.start()
        pairs = ((start[name], base.tensors[name]) for name in start.keys() & base.tensors.keys() - replaced)
        return bool(start) and all(own.to(delivered.dtype).equal(delivered) for own, delivered in pairs)
    is_path = named.startswith((".", usage.folder.anchor or "/"))  # anything else could be on the hub
    return bool(is_path) and normpath(usage.folder / str(named)) == normpath(usage.folder / dirname(base.file))


def _config(group: Group, configs: Mapping[str, Any]) -> dict[str, Any]:
    config: dict[str, Any] | None = configs.get(join(dirname(group.file), ADAPTER_CONFIG))
    if config is None:
        raise _unusable(group, f"its scale is kept in {ADAPTER_CONFIG}, so name a folder that holds both")
    if config.get("peft_type") != "LORA":
        raise _unusable(group, "it is of another kind than LoRA")
    unusual = [key for key, value in config.items() if value and not _UNDERSTOOD.fullmatch(key)]
    if config.get("init_lora_weights", True) not in (True, "gaussian"):  # the others change the base as they load
        unusual.append("init_lora_weights")
    if unusual:
        raise _unusable(group, f"it sets {excerpt(unusual[0])}")
    return config


def _merged(
    base: Mapping[str, Tensor], adapter: Mapping[str, Tensor], config: dict[str, Any], group: Group, limits: Limits
) -> dict[str, Tensor]:
    """The loader passes over tensors that its configuration has no place for, so those are refused."""
    merged = dict(base)
    layers: dict[str, dict[str, Tensor]] = {}
    for name, tensor in adapter.items():
        found = _LORA.fullmatch(name)
        layer = found[1] if found else name.rpartition(".")[0].removesuffix(".base_layer")
        limits.steps.spend(16)
        if _is_target(layer, config) != bool(found or ".base_layer." in name):
            raise _unusable(group, f"'{excerpt(name)}' and its target_modules disagree")
        if not found:
            merged[name.replace(".base_layer.", ".")] = tensor
        elif found[2] in layers.setdefault(layer, {}) or (found[3] and is_adapter(group)):
            raise _unusable(group, "it holds several adapters")
        else:
            layers[layer][found[2]] = tensor.float()
    for layer, parts in layers.items():
        weight = merged[f"{layer}.weight"]
        needed = {"A", "B", "magnitude_vector"} if config.get("use_dora") else {"A", "B"}
        rank = len(parts["A"]) if parts.keys() == needed else 0
        if not rank or (len(parts["B"]), *parts["A"].shape[1:]) != weight.shape:
            raise _unusable(group, f"its tensors for '{excerpt(layer)}' do not fit that layer")
        limits.tensors.spend(4 * weight.numel())
        patterns = (config.get("alpha_pattern") or {}).items()
        alpha = next((value for key, value in patterns if _matches(key, layer, True)), config.get("lora_alpha", 8))
        scale = alpha / (rank**0.5 if config.get("use_rslora") else rank)
        rows = weight.float().flatten(1) + scale * parts["B"].flatten(1) @ parts["A"].flatten(1)
        if "magnitude_vector" in parts:
            rows *= parts["magnitude_vector"].reshape(len(rows), 1) / rows.norm(dim=1, keepdim=True)
        merged[f"{layer}.weight"] = rows.view(weight.shape)
    return merged


def _is_target(layer: str, config: dict[str, Any]) -> bool:
    def among(key: str) -> bool:
        names = config.get(key) or []
        return _matches(names, layer) if isinstance(names, str) else any(f".{layer}".endswith(f".{n}") for n in names)

    saved = any(f".{name}." in f".{layer}." for name in config.get("modules_to_save") or [])
    chosen = config.get("layers_to_transform")
    depths = {int(part) for part in layer.split(".") if part.isdigit()}
    at_depth = chosen in (None, []) or (depths and depths <= set(chosen if isinstance(chosen, list) else [chosen]))
    return bool(at_depth) and among("target_modules") and not among("exclude_modules") and not saved


def _matches(pattern: str, layer: str, at_end: bool = False) -> bool:
    # Many repeats or groups, or a repeated group, could take exponential time.
    if len(re.findall(r"[*+?{]", pattern)) > 4 or pattern.count("(") > 4 or re.search(r"\)[*+{]", pattern):
        raise ModelError(f"The adapter's pattern '{excerpt(pattern)}' is too intricate. {_ASK_TO_MERGE}")
    return re.fullmatch(rf"(.*\.)?({pattern})" if at_end else pattern, layer) is not None


def _unusable(group: Group, reason: str) -> ModelError:
    where = f" in '{group.location}'" if group.location else ""
    return ModelError(f"The peft adapter{where} cannot be merged exactly: {reason}. {_ASK_TO_MERGE}")
