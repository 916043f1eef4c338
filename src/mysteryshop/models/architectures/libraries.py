"""Untrained networks from timm, torchvision and transformers, each an optional extra."""

import importlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from mysteryshop.data.images import Shape
from mysteryshop.errors import TaskError, suggest


def build_from_library(library: str, name: str, shape: Shape, classes: int, folder: Path) -> nn.Module:
    module = import_extra(library, extra=library, purpose=f"The architecture '{library}:{name}'")
    try:
        network: nn.Module = LIBRARIES[library](module, name, shape, classes, folder)
    except TaskError:
        raise
    except Exception as error:
        raise TaskError(f"{library} cannot build '{name}': {error}") from error
    return network


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except Exception as error:  # a build that does not suit this torch fails in many ways
        raise TaskError(
            f"{purpose} needs the extra '{extra}': run pip install '.[{extra}]' in mysteryshop's folder. ({error})"
        ) from error


def _timm(timm: ModuleType, name: str, shape: Shape, classes: int, folder: Path) -> Any:
    if ":" not in name and not timm.is_model(name):
        raise TaskError(f"timm has no model '{name}'. {_nearest(name, timm.list_models())}")
    settings: dict[str, Any] = {"pretrained": False, "num_classes": classes, "in_chans": shape[0]}
    config = None if ":" in name else timm.get_pretrained_cfg(name)
    if config is not None and config.fixed_input_size and tuple(config.input_size[1:]) != shape[1:]:
        settings["img_size"] = shape[1] if shape[1] == shape[2] else shape[1:]
    return timm.create_model(name, **settings)


def _torchvision(torchvision: ModuleType, name: str, shape: Shape, classes: int, folder: Path) -> Any:
    classifiers = torchvision.models.list_models(torchvision.models)
    if name.lower() not in classifiers:
        raise TaskError(f"torchvision has no classifier '{name}'. {_nearest(name, classifiers)}")
    size = {"image_size": shape[1]} if name.lower().startswith("vit_") else {}
    return torchvision.models.get_model(name, weights=None, num_classes=classes, **size)


def _transformers(transformers: ModuleType, name: str, shape: Shape, classes: int, folder: Path) -> Any:
    source = str(folder / name) if (folder / name).exists() else name
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    config.num_labels = classes
    config.num_channels = shape[0]
    if hasattr(config, "image_size"):
        config.image_size = shape[1] if shape[1] == shape[2] else shape[1:]
    return transformers.AutoModelForImageClassification.from_config(config, trust_remote_code=False).float()


def _nearest(name: str, known: list[str]) -> str:
    advice = suggest(name, known)
    return advice if len(advice) < 200 else "Its list_models() gives the names."


LIBRARIES: dict[str, Callable[[ModuleType, str, Shape, int, Path], Any]] = {
    "timm": _timm,
    "torchvision": _torchvision,
    "transformers": _transformers,
}
