"""The text of a new task file, with a recipe that suits its data and network."""

import json
import math
import re

import torch
from torch import nn

from mysteryshop.data.images import Images
from mysteryshop.data.spec import DataSpec
from mysteryshop.errors import TaskError
from mysteryshop.orders.backbone import Backbone
from mysteryshop.train_script import steps_per_epoch

_FROM_SCRATCH, _FINE_TUNING = (10, 30, 300), (3, 10, 100)  # the fewest and most epochs, and the steps wanted
_IMAGES_MEASURED = 200

Value = str | bool | int | float | list[int] | list[float] | None
Row = tuple[str, Value, str]  # key, value, comment; a key without a value is left out

_HEADING = """\
# The job that you order, and that your own reference models repeat. Paths are relative to this file.
# Settle it before `mysteryshop order` and `mysteryshop pool build`: both must see the same task.
"""
_OUTSIDE_HINT = '# outside = "other-images"  # a folder per group of images from outside the task; sharpens the audit\n'
_START_HINT = '# start_from = "weights.safetensors"  # to order a fine-tuning\n'
_ADVERSARIAL_HINT = """\
# [recipe.adversarial]  # L-infinity PGD training, in units of [0, 1] pixels
# epsilon = 0.0157
# steps = 3
# step_size = 0.0078
"""


def draft_task(
    spec: DataSpec, architecture: str, backbone: Backbone, network: nn.Module, train: Images, count: int
) -> str:
    """`count` images like those of `train` will be trained on."""
    sample = train.floats(slice(None, None, math.ceil(len(train) / _IMAGES_MEASURED)))
    std, mean = torch.std_mean(sample, dim=(0, 2, 3), correction=0)
    data: list[Row] = [
        ("train", spec.train, "goes to the provider"),
        ("test", spec.test, "stays with you"),
        ("label", spec.label, ""),
        ("size", list(train.shape[1:]), "height and width; smaller images train faster"),
        ("channels", spec.channels, "as the pretrained model takes them"),
        ("outside", spec.outside, "groups of images from outside the task; they stay with you"),
        ("outside_label", spec.outside_label, ""),
        ("subset.distinct", spec.subset.distinct or None, "no training on copies of the images that stay with you"),
    ]
    origin = "as in pretraining" if backbone.mean else "measured on your images"
    model: list[Row] = [
        ("architecture", architecture, "built in, file.py:function, timm:NAME, torchvision:NAME or transformers:NAME"),
        ("start_from", backbone.weights, "the weights to fine-tune"),
        ("mean", backbone.mean or [round(value, 3) for value in mean.tolist()], f"of [0, 1] pixels, {origin}"),
        ("std", backbone.std or [round(max(value, 0.01), 3) for value in std.tolist()], ""),
    ]
    return "\n".join(
        [
            _HEADING,
            _table("data", data) + ("" if spec.outside else _OUTSIDE_HINT),
            _table("model", model) + ("" if backbone.weights else _START_HINT),
            _table("recipe", _recipe(network, count, min(train.shape[1:]), fine_tuning=bool(backbone.weights))),
            _ADVERSARIAL_HINT,
        ]
    )


def _recipe(network: nn.Module, count: int, side: int, *, fine_tuning: bool) -> list[Row]:
    usual = 32 if fine_tuning or count < 2000 else 128 if count >= 8000 and side <= 64 else 64
    batch_size, (fewest, most, steps) = _batch_size(count, usual), _FINE_TUNING if fine_tuning else _FROM_SCRATCH
    epochs = min(most, max(fewest, math.ceil(steps / steps_per_epoch(count, batch_size))))
    has_batch_norm = any(isinstance(layer, nn.BatchNorm2d) for layer in network.modules())
    optimizer: list[Row]
    if fine_tuning:
        is_small = sum(parameter.numel() for parameter in network.parameters()) < 10**7
        optimizer = [
            ("optimizer", "adamw", "sgd, adam or adamw"),
            (
                "learning_rate",
                5e-4 if has_batch_norm else 2e-4 if is_small else 3e-5,
                "a high rate undoes the pretraining",
            ),
            ("weight_decay", 0.01, ""),
        ]
    elif has_batch_norm:
        optimizer = [
            ("optimizer", "sgd", "sgd, adam or adamw; momentum and nesterov are for sgd only"),
            ("learning_rate", 0.1 if batch_size > 100 else 0.05, ""),
            ("momentum", 0.9, ""),
            ("nesterov", True, ""),
            ("weight_decay", 5e-4, ""),
        ]
    else:
        optimizer = [
            ("optimizer", "adamw", "sgd, adam or adamw; without BatchNorm, sgd needs careful tuning"),
            ("learning_rate", 1e-3, ""),
            ("weight_decay", 0.05, ""),
        ]
    return [
        ("epochs", epochs, "the time for a pool grows in proportion"),
        ("batch_size", batch_size, "chosen so that an epoch does not end on a handful of images"),
        *optimizer,
        ("schedule", "cosine", "or constant"),
        ("warmup", 0.15, "the share of steps over which the rate first rises"),
        ("crop_padding", side // 16, "a random crop after padding with black"),
        ("flip", False, "set true if a mirror image keeps its class: photos, but not digits or signs"),
    ]


def _batch_size(count: int, usual: int) -> int:
    """A tiny last batch jolts the weights once an epoch, and references that differ widely can hide a backdoor."""
    return next(size for size in range(usual, 0, -1) if count <= size or not 0 < count % size < size / 2)


def _table(name: str, rows: list[Row]) -> str:
    lines = (f"{key} = {_toml(value)}{note and '  # ' + note}\n" for key, value, note in rows if value is not None)
    return f"[{name}]\n{''.join(lines)}"


def _toml(value: Value) -> str:
    if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
        raise TaskError(f"{value!a} is not valid Unicode, so a task file cannot name it. Rename it.")
    return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")  # the one escape that only TOML requires
