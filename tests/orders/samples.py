"""Small tasks, and ways to run an order."""

import runpy
import sys
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
from PIL import Image
from safetensors.torch import load_file

RECIPE = """
epochs = 2
batch_size = 8
learning_rate = 0.05
momentum = 0.9
weight_decay = 5e-4
warmup = 0.2
crop_padding = 1
flip = true
"""

NETWORK = """\
from torch import nn


def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 10, 3))
"""


def random_pixels(count, seed=0, shape=(8, 10, 3)):
    return np.random.default_rng(seed).integers(256, size=(count, *shape), dtype=np.uint8)


def save_images(folder, pixels):
    folder.mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(pixels):
        Image.fromarray(image).save(folder / f"photo {index}.png")


def write_task(folder, architecture="small-cnn", model="", recipe="", classes=("cat", "dog", "eel"), channels=3):
    """Classes are interleaved, so that a folder per class does not keep the images' order by itself."""
    folder.mkdir(parents=True, exist_ok=True)
    train, test = (random_pixels(count, count, (8, 10, channels)) for count in (26, 9))
    labels = np.arange(26) % len(classes)
    np.savez(folder / "data.npz", x_train=train, y_train=labels, x_test=test, y_test=labels[:9], classes=classes)
    np.savez(folder / "other.npz", x=random_pixels(6, 5), y=np.arange(6) % 2)
    data = '[data]\ntrain = "data.npz"\ntest = "data.npz"\noutside = "other.npz"'
    text = f'{data}\n[model]\narchitecture = "{architecture}"\n{model}\n[recipe]{RECIPE}{recipe}'
    (folder / "task.toml").write_text(text)
    return folder / "task.toml"


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@contextmanager
def importable(order):
    """The order's modules, until the block ends."""
    own = {path.stem for path in order.iterdir()}
    sys.path.insert(0, str(order))
    try:
        yield
    finally:
        sys.path.remove(str(order))
        for module in [module for module in sys.modules if module.partition(".")[0] in own]:
            del sys.modules[module]


def run_script(order, *arguments, name="train.py"):
    with importable(order), patch.object(sys, "argv", [name, *map(str, arguments)]):
        runpy.run_path(str(order / name), run_name="__main__")
    return load_file(order / "model.safetensors")
