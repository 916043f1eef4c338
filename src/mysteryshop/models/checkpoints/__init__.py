"""The one reader for suspects' files. It takes tensors from them; nothing in them is ever imported or called."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from mysteryshop.errors import ModelError
from mysteryshop.files import PathLike, write_atomically
from mysteryshop.models.checkpoints.conversions import Conversions, needs_conversions
from mysteryshop.models.checkpoints.deliveries import read_delivery
from mysteryshop.models.checkpoints.limits import Limits
from mysteryshop.models.checkpoints.matching import choose_weights
from mysteryshop.models.checkpoints.pytorch_files import Groups
from mysteryshop.models.checkpoints.values import cast_to_template, precision_of

Adapt = Callable[[dict[str, Tensor]], dict[str, Tensor]]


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
) -> Checkpoint:
    """The weights in a file, archive or folder, for `network`, which is only a template and is not changed.

    `choose` names one of several sets of weights. `adapt` may replace tensors before their shapes are checked.
    Every failure is a `ModelError`.
    """
    try:
        groups, sha256 = read_delivery(Path(path), Limits(network.state_dict()))
        return _match(groups, sha256, network, choose, adapt)
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from error
    except RuntimeError as error:  # PyTorch can store types that it cannot compare or convert
        raise ModelError(f"{path}: Its tensors cannot be used: {error}") from error


def _match(
    groups: Groups, sha256: str, network: nn.Module, choose: str | None, adapt: Adapt | None = None
) -> Checkpoint:
    template = network.state_dict()
    if needs_conversions(network):
        convert = Conversions(network)
        groups = [(location, convert(tensors)) for location, tensors in groups]
    found = choose_weights(groups, template, choose)
    tensors = cast_to_template(adapt(found.tensors) if adapt else found.tensors, template)
    return Checkpoint(tensors, sha256, precision_of(found.tensors), found.location)


def read_module(module: nn.Module, network: nn.Module, *, choose: str | None = None) -> Checkpoint:
    """The weights of a module in memory, matched to `network` as a file's are."""
    content = safetensors.torch.save(plain_tensors(module.state_dict()))
    groups = [("", safetensors.torch.load(content))]
    return _match(groups, hashlib.sha256(content).hexdigest(), network, choose)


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
