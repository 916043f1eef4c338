"""Untrusted files, zips and pickles, read within a bound."""

import io
import math
import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from mysteryshop.errors import DataError, MysteryshopError
from mysteryshop.files import atomic_path
from mysteryshop.models.checkpoints.archives import Entry, open_zip, zip_entries
from mysteryshop.models.checkpoints.formats import excerpt
from mysteryshop.models.checkpoints.limits import Allowance, Limits
from mysteryshop.models.checkpoints.pickles import Call, PickleReader
from mysteryshop.models.checkpoints.pytorch_files import load_zip_format


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Names the file in any error. Parsers that are given hostile bytes raise errors of every type."""
    try:
        yield
    except MysteryshopError as error:
        raise DataError(f"{name}: {error}") from None
    except OSError as error:
        raise DataError(f"{name}: {error.strerror or error}.") from None
    except Exception as error:
        raise DataError(f"{name}: It is damaged ({type(error).__name__}: {excerpt(error)}).") from error


def read_bounded(file: Path | Entry, most: int) -> bytes:
    member = Entry.on_disk(file) if isinstance(file, Path) else file
    if member.size > most:
        raise DataError(f"It holds {member.size:,} bytes, where at most {most:,} belong.")
    with member.open() as stream:
        return stream.read(member.size)  # without a size, a zip that understates it would be inflated whole


def members_of(path: Path, most: int, files: int = 10_000) -> dict[str, Entry]:
    """`files` counts those of any uncompressed zip within it too, such as a `model.pt`."""
    content = read_bounded(path, most)
    if not zipfile.is_zipfile(io.BytesIO(content)):
        raise DataError("It is not a zip.")
    limits = Limits({})
    limits.entries = Allowance(files, f"It holds more than {files:,} files")
    return zip_entries(open_zip(content, limits))


def unpickled(content: bytes) -> Any:
    """From a plain pickle or a `torch.save` file. Give whatever should hold numbers to `array_of`."""
    limits = Limits({})
    limits.steps = Allowance(3_000_000, "Its pickle takes more than 3,000,000 steps to read")
    limits.tensors = Allowance(limits.tensors.limit + 3 * len(content), "It declares more tensors than it holds")
    if content.startswith(b"PK"):
        return load_zip_format(content, open_zip(content, limits), limits)
    return PickleReader(limits).load(io.BytesIO(content))


def array_of(value: Any, most: int) -> NDArray[Any]:
    """A number, a flat list of them, a NumPy value or a tensor, with at most `most` entries."""
    if isinstance(value, int | float):
        return np.array(float(value))
    if isinstance(value, list | tuple) and len(value) <= most:
        return np.array([array_of(item, 0).item() for item in value])
    if isinstance(value, Tensor):
        return value.reshape(_checked(value.shape, most)).numpy().copy()
    match (value.name.rpartition(".")[2], value.arguments, value.state) if isinstance(value, Call) else None:
        case "scalar", (dtype, data), _:
            shape, order = (), "C"
        case ("_reconstruct", _, (_, shape, dtype, order, data)) | ("_frombuffer", (data, dtype, shape, order), _):
            pass
        case _:
            raise DataError("It holds something else where an array of numbers belongs.")
    if not isinstance(code := dtype.arguments[0], str) or not re.fullmatch("[biuf][1248]", code):
        raise DataError("It holds an array of something other than numbers.")
    flat = np.frombuffer(data, (">" if dtype.state[1] == ">" else "<") + code)
    return flat.reshape(_checked(shape, most), order="F" if order in (True, "F") else "C").copy()


def _checked(shape: Any, most: int) -> tuple[int, ...]:
    if len(shape) > 8 or not all(type(side) is int and 0 <= side < 2**32 for side in shape):
        raise DataError("It holds an array with an impossible shape.")
    if not 0 < math.prod(shape) <= max(most, 1):
        raise DataError(f"It holds an array of shape {list(shape)}, where 1 to {max(most, 1)} numbers belong.")
    return tuple(shape)


def write_zip(path: Path, files: Iterable[tuple[str, bytes]]) -> None:
    with atomic_path(path) as scratch, zipfile.ZipFile(scratch, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files:
            archive.writestr(name, content)
