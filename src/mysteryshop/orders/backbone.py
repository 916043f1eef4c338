"""What a pretrained model's configuration files say of its network and inputs. They are read as plain JSON."""

import json
from pathlib import Path
from typing import Any, Literal

import numpy as np

from mysteryshop.errors import TaskError
from mysteryshop.extras import import_extra
from mysteryshop.models.checkpoints.configs import CONFIG, PROCESSOR_CONFIGS
from mysteryshop.models.pretrained import HUB_PREFIX, download_files, pretrained_path
from mysteryshop.records import Record

_SET_BY_THE_TASK = {"img_size", "in_chans", "num_classes"}


class Backbone(Record):
    """Whatever is left out is taken from the data."""

    weights: str | None = None
    architecture: str | None = None
    size: int | tuple[int, int] | None = None
    channels: Literal[1, 3] | None = None
    mean: list[float] | None = None
    std: list[float] | None = None


def read_backbone(weights: str, folder: Path) -> Backbone:
    """`weights` is as a task file in `folder` writes it."""
    name, files = weights.removeprefix(HUB_PREFIX), [CONFIG, *PROCESSOR_CONFIGS]
    place = pretrained_path(weights, folder) if name == weights else download_files(name, files)
    try:
        found = {file: json.loads((place / file).read_bytes()) for file in files if (place / file).exists()}
        config, *processors = (found.get(file, {}) for file in files)
        if "model_type" in config:
            processor = processors[1].get("image_processor", processors[0])
            return Backbone(weights=weights, architecture=f"transformers:{name}", **_transformers(config, processor))
        if "architecture" in config:
            timm, inputs = import_extra("timm", extra="timm", purpose=weights), config.get("pretrained_cfg", config)
            model = f"{config['architecture']}.{inputs.get('tag')}"
            if (config.get("model_args") or {}).keys() - _SET_BY_THE_TASK:
                model = f"{'local-dir' if name == weights else 'hf-hub'}:{name}"
            elif model not in timm.list_pretrained():
                model = config["architecture"]
            return Backbone(weights=weights, architecture=f"timm:{model}", **_timm(inputs))
    except (AttributeError, KeyError, OSError, TypeError, ValueError) as error:
        raise TaskError(f"Cannot read the configuration of {weights}: {error}") from error
    return Backbone(weights=weights)


def _timm(inputs: dict[str, Any]) -> dict[str, Any]:
    channels, *size = inputs["input_size"]
    return {"channels": channels, "size": size, "mean": inputs["mean"], "std": inputs["std"]}


def _transformers(config: dict[str, Any], processor: dict[str, Any]) -> dict[str, Any]:
    config = config.get("vision_config", config)
    crop = processor.get("do_center_crop", True) and processor.get("crop_size")
    size = crop or processor.get("size") or config.get("image_size")
    if isinstance(size, dict):
        size = size.get("shortest_edge") or (size["height"], size["width"])
    scale = 255 * (processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1)
    given: Any = processor.get("image_mean"), processor.get("image_std")
    given = given if processor.get("do_normalize", True) else (0, 1)
    mean, std = (None, None) if None in given else ((np.ravel(part) / scale).round(8).tolist() for part in given)
    return {"channels": config.get("num_channels", 3), "size": size, "mean": mean, "std": std}
