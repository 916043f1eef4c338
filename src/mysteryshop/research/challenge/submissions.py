"""A submission: a zip of `predictions.npy`, of `predictions.pkl` for masks, or of trojans. It is not trusted."""

import io
import pickle
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from mysteryshop.data.images import Box
from mysteryshop.errors import DataError, ModelError
from mysteryshop.models.checkpoints.limits import MEBIBYTE
from mysteryshop.research.challenge.archives import array_of, members_of, read_bounded, reading, unpickled, write_zip
from mysteryshop.research.challenge.layout import INFO, MODEL
from mysteryshop.tasks.task import Task

Mask = NDArray[np.bool_]
Size = tuple[int, int]

_NUMBERS, _MASKS = "predictions.npy", "predictions.pkl"
_OTHER_FILES = 100  # for each network, besides one for each tensor
_BYTES_PER_VALUE = 16  # twice the widest number, for a pickle's overheads


def mask_of(box: Box, size: Size) -> Mask:
    mask = np.zeros((1, 1, *size), dtype=bool)
    mask[..., box[0] : box[2], box[1] : box[3]] = True
    return mask


def write_numbers(path: Path, numbers: Sequence[float]) -> None:
    np.save(content := io.BytesIO(), np.array(numbers))
    write_zip(path, [(_NUMBERS, content.getvalue())])


def write_masks(path: Path, masks: Sequence[Mask]) -> None:
    write_zip(path, [(_MASKS, pickle.dumps(list(masks), protocol=4))])


def read_numbers(path: Path, count: int) -> list[float]:
    with reading(path):
        stream = io.BytesIO(_predictions(path, _NUMBERS, count))
        header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = header(stream)
        if dtype.kind not in "biuf":
            raise DataError(f"{_NUMBERS} must hold numbers.")
        if shape not in ((count,), (count, 1)):
            raise DataError(f"{_NUMBERS} has the shape {list(shape)}, but there are {count} networks.")
        numbers = np.frombuffer(stream.read(), dtype, count).astype(np.float64)
        if not np.isfinite(numbers).all():
            raise DataError(f"{_NUMBERS} holds NaN or infinite values.")
        return list(map(float, numbers))


def read_masks(path: Path, sizes: Sequence[Size]) -> list[Mask]:
    with reading(path):
        listed = unpickled(_predictions(path, _MASKS, sum(height * width + 64 for height, width in sizes)))
        if not isinstance(listed, list | tuple) or len(listed) != len(sizes):
            raise DataError(f"{_MASKS} must be a list of {len(sizes)} masks, one for each network.")
        return [_mask(*pair) for pair in zip(listed, sizes, strict=True)]


@contextmanager
def unpacked_trojans(submission: Path, names: list[str], task: Task) -> Iterator[Path]:
    """Only the files that are expected leave a zip, and only up to twice the size of the weights."""
    if submission.is_dir():
        yield submission
        return
    tensors = task.template.state_dict().values()
    most = MEBIBYTE + 2 * sum(tensor.nbytes for tensor in tensors)
    with tempfile.TemporaryDirectory(prefix="submission-") as scratch:
        with reading(submission):
            members = members_of(submission, len(names) * most, len(names) * (len(tensors) + _OTHER_FILES))
            for name in names:
                if f"{name}/{MODEL}" not in members:
                    raise DataError(f"It has no {name}/{MODEL}, and there are {len(names)} specifications.")
                Path(scratch, name).mkdir()
                for file in {f"{name}/{MODEL}", f"{name}/{INFO}"} & members.keys():
                    Path(scratch, file).write_bytes(read_bounded(members[file], most))
        try:
            yield Path(scratch)
        except (DataError, ModelError) as error:
            raise type(error)(str(error).replace(scratch, str(submission))) from None


def _mask(stored: Any, size: Size) -> Mask:
    values = array_of(stored, size[0] * size[1])
    if values.shape[-2:] != size or not np.isin(values, (0, 1)).all():
        raise DataError(f"A mask of shape {list(values.shape)} is not {size[0]}×{size[1]} zeros and ones.")
    return values.reshape(1, 1, *size).astype(bool)


def _predictions(path: Path, name: str, values: int) -> bytes:
    most = MEBIBYTE + _BYTES_PER_VALUE * values
    members = members_of(path, most)
    if name not in members:
        raise DataError(f"It has no {name} at its top level, which this track needs.")
    return read_bounded(members[name], most)
