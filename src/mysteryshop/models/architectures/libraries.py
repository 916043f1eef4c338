"""Untrained networks from timm, torchvision and transformers, each an optional extra.

A library may build one network to train from scratch and another around its published weights. A name that ends in
`+scratch` or `+pretrained` says which is meant. For timm, `+pretrained` also gives a head that suits fine-tuning.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from mysteryshop.data.images import Shape
from mysteryshop.errors import TaskError, suggest
from mysteryshop.extras import import_extra
from mysteryshop.models.architectures.timm_head import with_small_head

SCRATCH, PRETRAINED = "+scratch", "+pretrained"
TIMM_FOLDER = "timm:local-dir:"

# What constructors set only when they load published weights, although no tensor shows it.
_PRETRAINED_SETTINGS: dict[str, dict[str, Any]] = {
    "inception_v3": {"transform_input": True, "init_weights": False},
    "googlenet": {"transform_input": True, "init_weights": False, "aux_logits": False},
    "fbnetc_100": {"bn_eps": 1e-3},
}
_TWOFOLD = re.compile(r"(?i:torchvision:(inception_v3|googlenet))|timm:(hf.hub:timm/)?fbnetc_100(\.\w+)?")


def settled_name(name: str, *, fine_tuned: bool, trained_here: bool) -> str:
    """`name`, with the ending that its task implies if the library has two networks of that name."""
    if not _TWOFOLD.fullmatch(name):
        return name
    if not fine_tuned and not trained_here:
        raise TaskError(
            f"'{name}' computes another function if it was made with its library's pretrained weights, and a file does "
            f"not show which. Name the architecture '{name}{PRETRAINED}' if it was, and '{name}{SCRATCH}' if not."
        )
    return name + (PRETRAINED if fine_tuned else SCRATCH)


def plain_name(name: str) -> str:
    return name.removesuffix(SCRATCH).removesuffix(PRETRAINED)


def published_weights(name: str, folder: Path) -> str | None:
    """The `start_from` that an architecture's name implies, if it is the name of a pretrained model."""
    library, _, model = plain_name(name).partition(":")
    if name.endswith(SCRATCH):
        return None
    if config := local_config(name, folder):
        has_weights = any(config.parent.glob("model*.safetensors")) or any(config.parent.glob("pytorch_model*.bin"))
        return str(config.parent.absolute()) if has_weights else None
    if library == "transformers" or (library == "timm" and ":" in model):
        return f"hf:{model.rpartition(':')[2]}"
    if library == "timm" and ("." in model or name.endswith(PRETRAINED)):
        with suppress(RuntimeError):  # an unknown tag
            published = import_extra("timm", extra="timm", purpose=f"'{name}'").get_pretrained_cfg(model)
            if published and published.hf_hub_id:
                return f"hf:{published.hf_hub_id}"
    elif not name.endswith(PRETRAINED):
        return None
    raise TaskError(
        f"No weights for '{name}' are known on the hub. Check the name, or set 'model.start_from' "
        "(for init, give --start-from)."
    )


def local_config(name: str, folder: Path) -> Path | None:
    """The configuration file behind a library's architecture, if the name is a path."""
    if name.startswith(TIMM_FOLDER):
        return folder / plain_name(name).removeprefix(TIMM_FOLDER) / "config.json"
    library, _, model = plain_name(name).partition(":")
    path = folder / model
    return (path / "config.json" if path.is_dir() else path) if library == "transformers" and path.exists() else None


def _pretrained_settings(name: str) -> dict[str, Any]:
    model = plain_name(name).rpartition("/")[2].partition(".")[0].lower()
    return _PRETRAINED_SETTINGS.get(model, {}) if name.endswith(PRETRAINED) else {}


def build_from_library(library: str, name: str, shape: Shape, classes: int, folder: Path) -> nn.Module:
    module = import_extra(library, extra=library, purpose=f"The architecture '{library}:{name}'")
    try:
        network: nn.Module = LIBRARIES[library](module, name, shape, classes, folder)()
    except TaskError:
        raise
    except Exception as error:
        raise TaskError(f"{library} cannot build '{name}': {error}") from error
    if library == "timm" and name.endswith(PRETRAINED):
        with_small_head(network)
    return network


def _timm(timm: ModuleType, name: str, shape: Shape, classes: int, folder: Path) -> Any:
    settings = {"pretrained": False, "num_classes": classes, "in_chans": shape[0], **_pretrained_settings(name)}
    pretrained, name = name.endswith(PRETRAINED), plain_name(name)
    if file := local_config(f"timm:{name}", folder):  # spelt out, so that an order needs no such folder
        saved = json.loads(file.read_bytes())
        name, settings = saved["architecture"], (saved.get("model_args") or {}) | settings
    if ":" not in name and not timm.is_model(name):
        raise TaskError(f"timm has no model '{name}'. {_nearest(name, timm.list_models())}")
    config = None if ":" in name else timm.get_pretrained_cfg(name)
    if config is None and pretrained:
        with torch.random.fork_rng(devices=[]):
            config = timm.models.PretrainedCfg(**timm.create_model(name).pretrained_cfg)
    if "img_size" in settings or (config and config.fixed_input_size and tuple(config.input_size[1:]) != shape[1:]):
        settings["img_size"] = shape[1] if shape[1] == shape[2] else shape[1:]
    return partial(timm.create_model, name, **settings)


def _torchvision(torchvision: ModuleType, name: str, shape: Shape, classes: int, folder: Path) -> Any:
    settings, name = _pretrained_settings(name), plain_name(name)
    classifiers = torchvision.models.list_models(torchvision.models)
    if name.lower() not in classifiers:
        raise TaskError(f"torchvision has no classifier '{name}'. {_nearest(name, classifiers)}")
    size = {"image_size": shape[1]} if name.lower().startswith("vit_") else {}
    return partial(torchvision.models.get_model, name, weights=None, num_classes=classes, **size, **settings)


def _transformers(transformers: ModuleType, name: str, shape: Shape, classes: int, folder: Path) -> Any:
    scratch, name = name.endswith(SCRATCH), plain_name(name)
    source, _, revision = (str(folder / name), "", "") if (folder / name).exists() else name.partition("@")
    config = transformers.AutoConfig.from_pretrained(source, revision=revision or None, trust_remote_code=False)
    config.num_labels = classes
    config.num_channels = shape[0]
    build = partial(transformers.AutoModelForImageClassification.from_config, config, trust_remote_code=False)
    size = shape[1] if shape[1] == shape[2] else shape[1:]
    # `from_pretrained` keeps the configuration's size, and many networks take any other, as DINOv2 does.
    if getattr(config, "image_size", size) != size and (scratch or not _takes(build, shape)):
        config.image_size = size
    return lambda: build().float()


def _takes(build: Callable[[], nn.Module], shape: Shape) -> bool:
    with suppress(RuntimeError, ValueError), torch.random.fork_rng(devices=[]), torch.device("meta"):
        build().float().eval()(torch.zeros(1, *shape))
        return True
    return False


def _nearest(name: str, known: list[str]) -> str:
    advice = suggest(name, known)
    return advice if len(advice) < 200 else "Its list_models() gives the names."


# Each returns the call that makes the network, which an order writes out.
LIBRARIES: dict[str, Callable[[ModuleType, str, Shape, int, Path], Any]] = {
    "timm": _timm,
    "torchvision": _torchvision,
    "transformers": _transformers,
}
