"""A task's network as files: what an order carries, and what it must still say when it comes back."""

import inspect
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Any

from mysteryshop.models.architectures import BUILT_IN, timm_head
from mysteryshop.models.architectures.libraries import LIBRARIES, PRETRAINED
from mysteryshop.tasks.task import Task

INITIAL_WEIGHTS = "pretrained.safetensors"
GENERATED = {"module": "model", "function": "build_model"}

_TRANSFORMERS = """\
from pathlib import Path

from transformers import AutoConfig, AutoModelForImageClassification

config = AutoConfig.from_pretrained(Path(__file__).parent / "architecture", num_labels={classes})
"""


def network_settings(task: Task) -> dict[str, Any]:
    return {
        "input_shape": task.data.shape,
        "margin": task.data.test.margin,
        "mean": [float(value) for value in task.mean],
        "std": [float(value) for value in task.std],
        "network": asdict(task.wiring),
        "initial_weights": INITIAL_WEIGHTS if task.start_from else None,
    }


def generated_module(task: Task) -> bytes | None:
    """The source that builds a built-in or a library's architecture. The user's own has its files."""
    name, shape, classes = str(task.architecture), task.data.shape, len(task.classes)
    library, _, model = name.partition(":")
    if name in BUILT_IN:
        source = Path(inspect.getfile(BUILT_IN[name])).read_text(encoding="utf-8")
        call = f"{BUILT_IN[name].__name__}({shape}, {classes})"
    elif library == "transformers":
        source = _TRANSFORMERS.format(classes=classes)
        call = "AutoModelForImageClassification.from_config(config).float()"
    elif library in LIBRARIES:
        make = LIBRARIES[library](import_module(library), model, shape, classes, task.folder)
        arguments = [*map(repr, make.args), *(f"{key}={value!r}" for key, value in make.keywords.items())]
        source = f"from {library}.models import {make.func.__name__}\n"
        call = f"{make.func.__name__}({', '.join(arguments)})"
        if library == "timm" and name.endswith(PRETRAINED):
            source = inspect.getsource(timm_head).replace("from torch ", f"{source}from torch ", 1)
            call = f"{timm_head.with_small_head.__name__}({call})"
    else:
        return None
    return f"{source}\n\ndef {GENERATED['function']}():\n    return {call}\n".encode()
