"""The one reader for suspects' files. It takes tensors from them; nothing in them is ever imported or called."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from mysteryshop.errors import ModelError
from mysteryshop.files import write_atomically
from mysteryshop.models.checkpoints.deliveries import read_delivery
from mysteryshop.models.checkpoints.limits import Limits
from mysteryshop.models.checkpoints.matching import choose_weights
from mysteryshop.models.checkpoints.saved_names import saved_names
from mysteryshop.models.checkpoints.values import fit_to_template, precision_of

__all__ = ["Checkpoint", "read_checkpoint", "weights_digest", "write_checkpoint"]


@dataclass(frozen=True, eq=False)
class Checkpoint:
    tensors: dict[str, Tensor] = field(repr=False)  # exactly the network's names, shapes and types, on the CPU
    sha256: str  # of the file; for a folder or shards, a digest of the files that were read
    precision: str  # as delivered: "float32", "float16", "bfloat16", "mixed" and so on
    location: str  # where in the delivery the tensors were; "" for the top level


def read_checkpoint(
    path: Path,
    network: nn.Module,
    *,
    choose: str | None = None,
    adapt: Callable[[dict[str, Tensor]], dict[str, Tensor]] | None = None,
) -> Checkpoint:
    """The weights in a file, archive or folder, for `network`, which is only a template and is not changed.

    `choose` names one of several sets of weights. `adapt` may replace tensors before their shapes are checked.
    Every failure is a `ModelError`.
    """
    template = network.state_dict()
    try:
        groups, sha256 = read_delivery(path, Limits(template))
        found = choose_weights(groups, template, saved_names(network, template), choose)
        tensors = fit_to_template(adapt(found.tensors) if adapt else found.tensors, template)
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from error
    except RuntimeError as error:  # PyTorch can store types that it cannot compare or convert
        raise ModelError(f"{path}: Its tensors cannot be used: {error}") from error
    return Checkpoint(tensors, sha256, precision_of(found.tensors), found.location)


def write_checkpoint(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Write safetensors, whole or not at all."""
    # The format takes neither channels-last nor shared memory, and its own writer makes files only their owner reads.
    copies = {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True).contiguous()
        for name, tensor in tensors.items()
    }
    write_atomically(path, safetensors.torch.save(copies))


def weights_digest(tensors: Mapping[str, Tensor]) -> str:
    """Identifies the floating-point values, whatever their container, order and layout, and whatever the counters."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        if tensor.is_floating_point():
            digest.update(f"{name}{list(tensor.shape)}".encode())
            digest.update(tensor.detach().to("cpu", torch.float32).contiguous().numpy().data)
    return digest.hexdigest()
