"""Files written by `torch.save`, and the groups of tensors in them."""

import io
import re
import struct
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mysteryshop.errors import ModelError
from mysteryshop.models.checkpoints.formats import excerpt
from mysteryshop.models.checkpoints.limits import Limits, check_nesting
from mysteryshop.models.checkpoints.pickles import Call, PickleReader, state_of


@dataclass(frozen=True, eq=False)
class Group:
    """Named tensors that sit together."""

    tensors: dict[str, Tensor]
    file: str = ""  # within the delivery
    key: str = ""  # within the file
    module: object = None  # the whole module that they came from, pickled or in memory

    @property
    def location(self) -> str:
        return "/".join(filter(None, (excerpt(self.file), self.key)))

    @property
    def has_layers(self) -> bool:
        """Unlike an optimiser's moments, or a generator's state."""
        return any(re.search("weight|kernel|lora_", name) and tensor.dim() > 1 for name, tensor in self.tensors.items())


def load_zip_format(content: bytes, archive: zipfile.ZipFile, limits: Limits) -> Any:
    _check_one_reading(content, archive)
    if (size := sum(entry.file_size for entry in archive.infolist())) > len(content):
        limits.unpacked.spend(size)
    records, reader = torch.PyTorchFileReader(io.BytesIO(content)), PickleReader(limits)  # as `torch.load` unzips
    if "byteorder" in records.get_all_records() and records.get_record("byteorder") != b"little":
        raise ModelError("It was written on a big-endian machine. Ask the provider for safetensors.")
    loaded = reader.load(io.BytesIO(records.get_record("data.pkl")))
    for key in reader.storages:
        reader.fill(key, records.get_record(f"data/{key}"))
    return loaded


def _check_one_reading(content: bytes, archive: zipfile.ZipFile) -> None:
    """Python's zip reader measures the records and PyTorch's inflates them, so the two must not be able to disagree."""
    entries = archive.infolist()
    if len({entry.orig_filename.partition("/")[2].lower() for entry in entries}) < len(entries):
        raise ModelError("The file holds two records of one name.")
    end = len(content) - 22
    signature, length, start = struct.unpack_from("<4s8xII", content, end)
    plain = signature == b"PK\x05\x06"
    locator, wide_end = struct.unpack_from("<4s4xQ", content, end - 20)
    if locator == b"PK\x06\x07":  # zip64
        end -= 76
        signature, length, start = struct.unpack_from("<4s36xQQ", content, end)
        plain = plain and signature == b"PK\x06\x06" and wide_end == end
    size_given_twice = any(struct.pack("<Q", 2**32 - 1) in entry.extra for entry in entries)
    if not plain or start + length != end or size_given_twice:
        raise ModelError("The file is damaged: its table of contents can be read in more than one way.")


def groups_in(loaded: object, file: str, limits: Limits) -> list[Group]:
    seen: set[int] = set()

    def walk(value: object, path: tuple[str, ...]) -> Iterator[Group]:
        if id(value) in seen or not isinstance(value, dict | list | tuple | Call):
            return
        seen.add(id(value))
        check_nesting(len(path))
        module = value if "_modules" in state_of(value) else None
        children = list(_module_tensors(module, "", limits) if module else _children(value))
        limits.steps.spend(sum(1 + len(name) // 32 for name, _ in children))
        for name, child in children:
            yield from walk(child, (*path, excerpt(name)))
        tensors = {name: child for name, child in children if isinstance(child, Tensor)}
        arrays = {name: array for name, child in children if (array := _numpy_array(child, limits)) is not None}
        for found in filter(None, (tensors, arrays)):  # apart, as an array among tensors is only a note
            limits.steps.spend(16 + sum(map(len, path)) // 8)
            yield Group(found, file, "/".join(path), module)

    return list(walk(loaded, ()))


def _numpy_array(value: object, limits: Limits) -> Tensor | None:
    """Of the types that weights have. Protocol 5 gives the data as arguments, and the others as state."""
    match value:
        case (
            Call(state=(1, tuple(shape), Call("numpy.dtype") as kind, order, bytes(data)))
            | Call(arguments=(bytes(data) | bytearray(data), Call("numpy.dtype") as kind, tuple(shape), order))
        ) if kind.arguments[0] in ("f2", "f4", "f8") and kind.state[1] == "<":
            limits.tensors.spend(len(data))
            array = np.frombuffer(data, kind.arguments[0]).reshape(shape, order="F" if order in (True, "F") else "C")
            return torch.from_numpy(array.copy())
    return None


def _module_tensors(module: object, prefix: str, limits: Limits) -> Iterator[tuple[str, object]]:
    """What `state_dict()` would have given for a whole pickled module."""
    check_nesting(prefix.count("."))
    state = state_of(module)
    parameters, buffers, modules = (dict.copy(state.get(key, {})) for key in ("_parameters", "_buffers", "_modules"))
    unsaved = state.get("_non_persistent_buffers_set", ())
    size = sum(map(len, (state, parameters, buffers, modules, unsaved)))
    limits.steps.spend((1 + len(prefix) // 64) * (16 + size) + len(buffers) * len(unsaved))
    for name, tensor in (parameters | buffers).items():
        if isinstance(tensor, Tensor) and not (name in buffers and name in unsaved):
            limits.steps.spend(16)
            yield f"{prefix}{name}", tensor
    for name, child in modules.items():
        yield from _module_tensors(child, f"{prefix}{name}.", limits)


def _children(value: object) -> Iterator[tuple[str, object]]:
    for part in (value.state, value.entries, value.items) if isinstance(value, Call) else (value,):
        if isinstance(part, dict):
            yield from ((key if isinstance(key, str) else key[0], child) for key, child in part.items())
        elif isinstance(part, list | tuple):
            yield from ((str(index), child) for index, child in enumerate(part))
