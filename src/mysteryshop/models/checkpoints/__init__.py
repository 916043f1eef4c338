"""The one reader for suspects' files. It takes tensors from them; nothing in them is ever imported or called."""

import copy
import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from posixpath import dirname, join
from typing import Any, cast

import safetensors.torch
import torch
from torch import Tensor, nn

from mysteryshop.data.images import Shape
from mysteryshop.errors import ModelError
from mysteryshop.files import PathLike, write_atomically
from mysteryshop.models.checkpoints.adapters import is_adapter, merge_adapters, merge_state
from mysteryshop.models.checkpoints.behaviour import check_behaviour
from mysteryshop.models.checkpoints.configs import CONFIG, Usage, check_configs, is_order
from mysteryshop.models.checkpoints.contents import Contents, explaining
from mysteryshop.models.checkpoints.formats import Format, NotWeights
from mysteryshop.models.checkpoints.forms import Conversions, in_plain_form, needs_conversions
from mysteryshop.models.checkpoints.layers import check_hooks, check_layers
from mysteryshop.models.checkpoints.limits import Limits
from mysteryshop.models.checkpoints.matching import WeightSet, cast_to_template, choose_weights, precision_of
from mysteryshop.models.checkpoints.pytorch_files import Group

Adapt = Callable[[dict[str, Tensor]], dict[str, Tensor]]
Rebuild = Callable[[Mapping[str, Tensor]], nn.Module]


@dataclass(frozen=True, eq=False)
class Checkpoint:
    tensors: dict[str, Tensor] = field(repr=False)  # exactly the network's names, shapes and types, on the CPU
    sha256: str  # of the file; for a folder or shards, a digest of the files that were read
    precision: str  # as delivered: "float32", "float16", "bfloat16", "mixed" and so on
    location: str  # where in the delivery the tensors were; "" for the top level


def read_checkpoint(
    path: PathLike,
    network: nn.Module,
    *,
    choose: str | None = None,
    adapt: Adapt | None = None,
    usage: Usage | None = None,
) -> Checkpoint:
    """The weights in a file, archive or folder, for `network`, which is only a template and is not changed.

    A delivery whose own loader would compute anything else is refused; given the task's `usage`, so is one that
    prescribes other inputs, classes, code or base. `choose` names one of several sets of weights.
    `adapt` may replace tensors before their shapes are checked. They are then only a start for another model, and what
    else the files hold does not matter. Every failure is a `ModelError`.
    """
    limits, whole = Limits(network.state_dict()), adapt is None
    try:
        contents = Contents(Path(path), limits, choose, whole)
        with explaining("malformed"):  # PyTorch can store types that it cannot convert, and JSON can hold anything
            configs, groups = contents.configs, contents.groups
            if whole:
                check_configs(configs, contents.code, groups, network, usage)
            if usage and (start := usage.order.get("initial_weights")):  # which a returned order still holds
                sent = {join(dirname(name), start) for name, config in configs.items() if is_order(config)}
                groups = [group for group in groups if group.file not in sent]
            sets = choose_weights(_as_loaded(groups, configs, network, limits, usage), network, choose, whole)
            if adapt:
                return _checkpoint(replace(sets[0], tensors=adapt(sets[0].tensors)), network, contents.sha256)
            for found in (found for found in sets if found.group.module):
                check_layers(found, network)
            return _checkpoint(_rounded(sets[0], configs, network), network, contents.sha256)
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from error


def read_module(
    module: nn.Module, network: nn.Module, *, choose: str | None = None, run: tuple[Rebuild, Shape] | None = None
) -> Checkpoint:
    """The weights of a module in memory, which must be built as `network` is.

    Given a way to make the network with those weights, and the shape of an image, both are run and must agree.
    """
    if isinstance(module, torch.jit.ScriptModule):
        raise NotWeights(Format.TORCHSCRIPT)
    if hasattr(module, "merge_and_unload") and not hasattr(network, "merge_and_unload"):  # peft's
        for name, layer in module.named_modules():
            check_hooks(layer, name)
        module = cast(Any, copy.deepcopy(module)).merge_and_unload()
    content = safetensors.torch.save(plain_tensors(module.state_dict()))
    group, limits = Group(safetensors.torch.load(content), module=module), Limits(network.state_dict())
    found = choose_weights(_as_loaded([group], {}, network, limits, None), network, choose, whole=True)[0]
    checkpoint = _checkpoint(found, network, hashlib.sha256(content).hexdigest())
    inner = cast(nn.Module, check_layers(found, network))
    if run:
        rebuild, shape = run
        runs = choose is None and type(module).forward is not nn.Module.forward
        check_behaviour(module if runs else inner, rebuild(checkpoint.tensors), shape)
    return checkpoint


def _as_loaded(
    groups: list[Group], configs: Mapping[str, Any], network: nn.Module, limits: Limits, usage: Usage | None
) -> list[Group]:
    """Each group with the tensors that its own loader would compute with, under the names that it would give them."""
    if not any(".base_layer." in name for name in network.state_dict()):
        groups = [merge_state(group, configs, limits) for group in groups]
    convert: Adapt = Conversions(network) if needs_conversions(network) else dict
    groups = [
        group if is_adapter(group) else replace(group, tensors=convert(in_plain_form(group.tensors, network, limits)))
        for group in groups
    ]
    return merge_adapters(groups, configs, limits, usage)


def _rounded(found: WeightSet, configs: Mapping[str, Any], network: nn.Module) -> WeightSet:
    """`from_pretrained` rounds the weights to the type that their configuration names."""
    config = configs.get(join(dirname(found.group.file), CONFIG), {})
    name = config.get("dtype") or config.get("torch_dtype")
    if name not in ("float16", "bfloat16") or not needs_conversions(network) or is_adapter(found.group):
        return found
    parameters = dict(network.named_parameters()).keys() & found.tensors.keys()
    rounded = {key: found.tensors[key].to(getattr(torch, name)) for key in parameters}
    return replace(found, tensors=found.tensors | rounded)


def _checkpoint(found: WeightSet, network: nn.Module, sha256: str) -> Checkpoint:
    tensors = cast_to_template(found.tensors, network.state_dict())
    return Checkpoint(tensors, sha256, precision_of(found.tensors), found.location)


def write_checkpoint(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Write safetensors, whole or not at all. The library's own writer makes files that only their owner reads."""
    write_atomically(path, safetensors.torch.save(plain_tensors(tensors)))


def plain_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies on the CPU for safetensors, which takes neither channels-last nor shared memory."""
    return {name: value.detach().cpu().clone(memory_format=torch.contiguous_format) for name, value in tensors.items()}


def weights_digest(tensors: Mapping[str, Tensor]) -> str:
    """Identifies all that bears on a network's outputs, whatever the container, order, layout and step counters."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        if not name.endswith("num_batches_tracked"):
            digest.update(name.encode())
            digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
