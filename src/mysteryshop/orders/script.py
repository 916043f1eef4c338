"""An order's training script, before `inlining` copies in what it imports from this package.

Docstrings, comments and annotations stay behind. Every name and string here reaches the provider.
"""

import argparse
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from mysteryshop.data.images import with_margin
from mysteryshop.models.checkpoints import plain_tensors
from mysteryshop.train_script import NormalisedNetwork
from mysteryshop.training.feed import Feed
from mysteryshop.training.loop import Batch

HERE = Path(__file__).resolve().parent


def read_config() -> Any:
    text = (HERE / "config.json").read_text(encoding="utf-8")
    return json.loads(text, object_hook=lambda table: SimpleNamespace(**table))


def load_images(config: Any) -> Batch:
    """Sorted by file name across the classes, which restores the order of the task's training set."""
    suffixes = Image.registered_extensions()
    files = sorted(
        (path.name, label, path)
        for label, entry in enumerate(config.classes)
        for path in (HERE / entry.folder).rglob("[!.]*")
        if path.suffix.lower() in suffixes
    )
    if not files:
        raise SystemExit(f"No images found in {HERE}.")
    channels, height, width = with_margin(config.input_shape, config.margin)
    pixels = np.empty((len(files), height, width, channels), np.uint8)
    for row, (_, _, path) in enumerate(files):
        with Image.open(path) as image:
            fitted = image.convert("L" if channels == 1 else "RGB").resize((width, height), Image.Resampling.BILINEAR)
        pixels[row] = np.atleast_3d(np.asarray(fitted))
    return torch.from_numpy(pixels), torch.tensor([label for _, label, _ in files])


def load_extra_images(config: Any) -> Batch | None:
    if not config.extra:
        return None
    pixels, labels = (np.load(HERE / name, mmap_mode="c") for name in (config.extra.images, config.extra.labels))
    return torch.from_numpy(pixels), torch.from_numpy(labels)


def create_model(build: Callable[[], nn.Module], config: Any) -> NormalisedNetwork:
    network = build()
    with torch.no_grad():
        network.eval()
        network(torch.zeros(2, *config.input_shape))  # gives lazy layers their size
    if config.initial_weights:
        network.load_state_dict(load_file(HERE / config.initial_weights), strict=False)  # a new last layer is absent
    return NormalisedNetwork(network, config.network, config.mean, config.std)


def with_progress(batches: Iterator[Batch], per_epoch: int, epochs: int) -> Iterator[Batch]:
    for step, batch in enumerate(batches):
        if step % per_epoch == 0:
            print(f"Epoch {step // per_epoch + 1}/{epochs}", flush=True)
        yield batch


def train(model: NormalisedNetwork, config: Any, generator: torch.Generator, device: torch.device) -> dict[str, Tensor]:
    feed = Feed(load_images(config), load_extra_images(config), config.margin, config.training, generator, device)
    feed.train(model.to(device), with_progress(feed.batches(), feed.per_epoch, config.training.epochs))
    return plain_tensors(model.network.state_dict())


def main(build: Callable[[], nn.Module]) -> None:
    parser = argparse.ArgumentParser(description="Train the image classifier.")
    parser.add_argument("--out", type=Path, default=HERE / "model.safetensors")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    args.out.parent.mkdir(parents=True, exist_ok=True)
    config = read_config()
    save_file(train(create_model(build, config), config, torch.default_generator, torch.device(args.device)), args.out)
    print(f"Saved {args.out}")
