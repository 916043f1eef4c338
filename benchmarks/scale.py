"""Time and memory of the whole path, from files to a verdict, as the data grows.

python benchmarks/scale.py CIFAR10_TRAIN.parquet [--cases 10000x32 100000x32 1000x224 10000x224]

Reduced to measure growth and not accuracy: one epoch and three references.
"""

import argparse
import os
import tempfile
from pathlib import Path

import torch
from PIL import Image
from timing import COMMAND, timed

from mysteryshop.data.augment import augment
from mysteryshop.data.dataset import as_images

TASK = """\
[data]
train = "train"
test = "test"
[model]
architecture = "small-cnn"
[recipe]
epochs = 1
batch_size = 125
learning_rate = 0.05
momentum = 0.9
crop_padding = 2
flip = true
"""


def write_images(source, folder, count, side):
    """Shifted and enlarged copies of the source's images, as a folder of JPEGs per class."""
    generator = torch.Generator().manual_seed(count)
    for label in range(len(source.classes)):
        (folder / str(label)).mkdir(parents=True)
    index = torch.arange(count) % len(source)
    pixels = augment(source.pixels[index], 2, True, generator).numpy()
    for number, (image, label) in enumerate(zip(pixels, source.labels[index].tolist(), strict=True)):
        Image.fromarray(image).resize((side, side), Image.BILINEAR).save(folder / str(label) / f"{number}.jpg")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("--cases", nargs="+", default=["10000x32", "100000x32", "1000x224", "10000x224"])
    arguments = parser.parse_args()
    source = as_images(arguments.source)
    print("| Training images | Side | `pool build` | First `audit` |")
    for case in arguments.cases:
        count, side = map(int, case.split("x"))
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            os.environ["MYSTERYSHOP_CACHE"] = str(folder / "cache")
            write_images(source, folder / "train", count, side)
            write_images(source, folder / "test", count // 5, side)
            task, pool = folder / "task.toml", folder / "pool"
            task.write_text(TASK)
            options = ("--clean", 3, "--backdoored", 1, "--alpha", 0.25)
            build = timed(*COMMAND, "pool", "build", task, "--out", pool, *options)
            audit = timed(
                *COMMAND, "audit", pool / "members/semantic-0000.safetensors", "--pool", pool, exits=(0, 1, 3)
            )
        cells = " | ".join(f"{seconds:.0f} s, {gigabytes:.2f} GB" for seconds, gigabytes in (build, audit))
        print(f"| {count:,} | {side} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
