"""A task's images, from the `[data]` table of its file."""

import io
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict

from mysteryshop.data.images import Images, Shape


class DataSpec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    train: str | None = None
    test: str
    outside: str | None = None
    outside_label: str | None = None
    size: int | tuple[int, int] | None = None


@dataclass(frozen=True)
class TaskData:
    train: Images | None
    test: Images
    outside: Images | None = None

    @property
    def classes(self) -> tuple[str, ...]:
        return self.test.classes

    @property
    def shape(self) -> Shape:
        return self.test.shape


def read_dataset(spec: DataSpec, folder: Path) -> TaskData:
    train = _read(folder / spec.train, "train", "label") if spec.train else None
    outside = _read(folder / spec.outside, "train", spec.outside_label or "label") if spec.outside else None
    return TaskData(train, _read(folder / spec.test, "test", "label"), outside)


def _read(path: Path, split: str, label: str) -> Images:
    if path.suffix == ".npz":
        with np.load(path) as arrays:
            pixels, labels = arrays[f"x_{split}"], arrays[f"y_{split}"]
        names = [str(index) for index in range(int(labels.max()) + 1)]
    else:
        import pyarrow.parquet as pq
        from PIL import Image

        table = pq.read_table(path)
        names = json.loads(table.schema.metadata[b"huggingface"])["info"]["features"][label]["names"]
        pixels = np.stack([np.asarray(Image.open(io.BytesIO(cell["bytes"]))) for cell in table["img"].to_pylist()])
        labels = table[label].to_numpy()
    return Images(torch.from_numpy(pixels.reshape(*pixels.shape[:3], -1)), torch.tensor(labels).long(), tuple(names))
