"""Small data sets in each format, made on the spot."""

import io
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from mysteryshop.data.dataset import DataSpec, read_dataset


def noise(count=4, height=6, width=5, channels=3, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, height, width, channels), np.uint8)


def encode(pixels, **options):
    file = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(file, **{"format": "PNG"} | options)
    return file.getvalue()


def write(path: Path, content: bytes):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def write_folder(folder, pixels, names):
    for index, (picture, name) in enumerate(zip(pixels, names, strict=True)):
        write(folder / name / f"{index:03}.png", encode(picture))


def write_parquet(path, pixels, image="img", names=None, **columns):
    """`names` gives the class names of each label column that has some."""
    cells = [{"bytes": picture if isinstance(picture, bytes) else encode(picture), "path": None} for picture in pixels]
    features = {column: {"_type": "ClassLabel", "names": listed} for column, listed in (names or {}).items()}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if names else None
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({image: cells, **columns}, metadata=metadata), path, row_group_size=3)


def read(folder, test="test", **keys):
    return read_dataset(DataSpec(test=test, **keys), folder)


def names_of(images):
    return [images.classes[label] for label in images.labels]
