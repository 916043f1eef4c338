"""Holding test images back from data that has no split."""

import zipfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from numpy.lib import format as npy
from torch import Tensor

from mysteryshop.data.images import Images, batch_size_for
from mysteryshop.data.leaks import image_digests
from mysteryshop.errors import DataError
from mysteryshop.files import atomic_path

_TEST_SHARE = 0.2
_MOST_TEST_IMAGES = 10_000


def choose_test_images(images: Images) -> Tensor:
    """A mask with the same share of each class. Equal images stay together, whatever their labels."""
    digests = image_digests(images)
    distinct: dict[int, list[bytes]] = defaultdict(list)
    for digest, label in dict(zip(digests, images.labels.tolist(), strict=True)).items():
        distinct[label].append(digest)
    share = min(_TEST_SHARE, _MOST_TEST_IMAGES / len(images))
    held_back: set[bytes] = set()
    for members in distinct.values():
        if len(members) > 1:
            held_back.update(sorted(members)[: max(1, round(share * len(members)))])  # a shuffle that needs no seed
    if not held_back:
        raise DataError("No class has two different images, so none can be held back for testing.")
    return torch.tensor([digest in held_back for digest in digests])


def write_split(path: Path, images: Images, is_test: Tensor) -> None:
    """An .npz archive, written a batch at a time because the images need not fit in memory."""
    with atomic_path(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        arrays = {"classes": np.array(images.classes)}
        for split, mask in (("train", ~is_test), ("test", is_test)):
            index = mask.nonzero()[:, 0]
            arrays[f"y_{split}"] = images.labels[index].numpy()
            header = {"descr": "|u1", "fortran_order": False, "shape": (len(index), *images.pixels.shape[1:])}
            with archive.open(f"x_{split}.npy", "w", force_zip64=True) as member:
                npy.write_array_header_1_0(member, header)
                for part in index.split(batch_size_for(images.shape)):
                    member.write(images.pixels[part].numpy().tobytes())
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w") as member:
                npy.write_array(member, array, allow_pickle=False)
