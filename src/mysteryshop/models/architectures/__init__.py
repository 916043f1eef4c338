"""From the task's `architecture` to an untrained network.

A built-in's module imports torch alone and never names this tool, because an order ships its source to a provider.
"""

import json
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from mysteryshop.data.images import Shape
from mysteryshop.errors import TaskError, suggest
from mysteryshop.files import digest_of
from mysteryshop.models.architectures.convnext import convnext_v2
from mysteryshop.models.architectures.libraries import LIBRARIES, SCRATCH, build_from_library, local_config
from mysteryshop.models.architectures.outline import outline_digest
from mysteryshop.models.architectures.resnet import resnet_18
from mysteryshop.models.architectures.shallow_cnn import shallow_cnn
from mysteryshop.models.architectures.simple_vit import SimpleViT
from mysteryshop.models.architectures.small_cnn import small_cnn
from mysteryshop.models.architectures.small_vit import SmallViT
from mysteryshop.models.architectures.user_code import build_from_file, code_digest, source_files
from mysteryshop.models.architectures.wide_resnet import wide_resnet_28_10, wide_resnet_40_2

__all__ = ["BUILT_IN", "architecture_digest", "build_network", "network_digest", "size_lazy_layers", "source_files"]

BUILT_IN: dict[str, Callable[[Shape, int], nn.Module]] = {
    "small-cnn": small_cnn,
    "resnet-18": resnet_18,
    "wide-resnet-28-10": wide_resnet_28_10,
    "convnext-v2": convnext_v2,
    "small-vit": SmallViT,
    # The Trojan Detection Challenge's networks, with the tensor names of its files.
    "challenge-mnist": shallow_cnn,
    "wide-resnet-40-2": wide_resnet_40_2,
    "simple-vit": SimpleViT,
}
_ABOUT_THE_FILE = ("_name_or_path", "transformers_version")


def build_network(name: str, shape: Shape, classes: int, folder: Path) -> nn.Module:
    """A network freshly initialised from torch's global generator. Paths in `name` are relative to `folder`."""
    if name in BUILT_IN:
        return BUILT_IN[name](shape, classes)
    library, _, model = name.partition(":")
    if library in LIBRARIES and model:
        return build_from_library(library, model, shape, classes, folder)
    if code := _file_and_function(name, folder):
        return size_lazy_layers(build_from_file(*code), shape)
    if name.endswith(".py"):
        raise TaskError(f"The architecture '{name}' must also name a function, as in '{name}:build'.")
    forms = ["file.py:function", *(f"{known}:{model or 'NAME'}" for known in LIBRARIES)]
    raise TaskError(f"Unknown architecture '{name}'. {suggest(name, [*BUILT_IN, *forms])}")


def architecture_digest(name: str, folder: Path) -> str:
    """Changes with the user's own code; for any other architecture, with its name."""
    if code := _file_and_function(name, folder):
        file, function = code
        return digest_of(code_digest(file), function)
    return digest_of(name.removesuffix(SCRATCH))


def network_digest(name: str | None, folder: Path, build: Callable[[int], nn.Module]) -> str | None:
    """Changes with what the architecture reads from elsewhere. `name` is None for a function; `build` takes a seed."""
    if name is None or _file_and_function(name, folder):
        return outline_digest(build)
    if config := local_config(name, folder):
        try:
            settings = json.loads(config.read_bytes())
        except (OSError, ValueError) as error:
            raise TaskError(f"Cannot read the architecture's {config}: {error}") from error
        return digest_of({key: value for key, value in settings.items() if key not in _ABOUT_THE_FILE})
    return None


def _file_and_function(name: str, folder: Path) -> tuple[Path, str] | None:
    file, _, function = name.rpartition(":")
    return (folder / file, function) if file.endswith(".py") else None


def size_lazy_layers(network: nn.Module, shape: Shape) -> nn.Module:
    """Layers such as `LazyLinear` have no tensors to match or train until an image has passed through."""
    if any(nn.parameter.is_lazy(tensor) for tensor in (*network.parameters(), *network.buffers())):
        try:
            with torch.no_grad():
                network.eval()(torch.zeros(2, *shape))
        except Exception as error:
            raise TaskError(f"The architecture cannot take this task's images: {error}") from error
        network.train()
    return network
