"""Files written by `torch.save`, read by PyTorch's restricted loader with a stand-in for every class they name."""

import io
import pickle
import struct
import threading
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from mysteryshop.errors import ModelError
from mysteryshop.models.checkpoints.formats import excerpt
from mysteryshop.models.checkpoints.limits import MAX_NAME_LENGTH, Limits, check_nesting
from mysteryshop.models.checkpoints.pickle_names import CLASS_IN_RECORD
from mysteryshop.models.checkpoints.pickle_screen import PickleScreen

Groups = list[tuple[str, dict[str, Tensor]]]  # named tensors that sit together, and where


class _Inert:
    """Takes the place of a class or a function. It keeps an object's attributes as data, and does nothing."""

    state: object = None

    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None:
        self.state = state


class _InertDict(_Inert):
    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()  # the loader fills nothing but the exact built-in containers


class _InertList(_Inert):
    def __new__(cls, *arguments: object) -> Any:
        return []


_STAND_INS = {"object": _Inert, "dict": _InertDict, "list": _InertList}
_ALLOW_LIST_LOCK = threading.Lock()


def read_zip_format(content: bytes, archive: zipfile.ZipFile, limits: Limits) -> Groups:
    _check_one_reading(content, archive)
    sizes = {entry.orig_filename.partition("/")[2]: entry.file_size for entry in archive.infolist()}
    if (size := sum(entry.file_size for entry in archive.infolist())) > len(content):
        limits.unpacked.spend(size)
    screen = PickleScreen(limits)
    # The pickle that is screened comes from the zip reader that will load it.
    screen.run(io.BytesIO(torch.PyTorchFileReader(io.BytesIO(content)).get_record("data.pkl")))
    if any(sizes.get(f"data/{key}") != count * width for key, (count, width) in screen.storages.items()):
        raise ModelError("The file is damaged: a tensor's data is missing, or not of the declared size.")
    return _load(content, screen)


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


def read_legacy_format(content: bytes, limits: Limits) -> Groups:
    for _ in range(2):  # what is loaded is what was screened last
        screen, stream = PickleScreen(limits), io.BytesIO(content)
        _, version, _, _, written = (screen.run(stream) for _ in range(5))
        if not screen.class_records:
            break
        content = _without_class_sources(content, screen.class_records)
    else:
        raise ModelError("The file is damaged: its records of classes are malformed.")
    # A storage that is declared but never filled would hold whatever was in this process's memory.
    keys = [key.detail for key in written.items]
    if version.kind != "literal" or written.kind != "list" or sorted(keys) != sorted(screen.storages):
        raise ModelError("The file is damaged: its tensors and its data do not correspond.")
    if sum(8 + count * width for count, width in screen.storages.values()) > len(content) - stream.tell():
        raise ModelError("The file is truncated: it ends before its tensors do.")
    return _load(content, screen)


def _without_class_sources(content: bytes, records: list[tuple[int, int]]) -> bytes:
    """The old format stores each module's class in a record with its source, which the restricted loader rejects.

    Each record becomes a call that gives back the class's stand-in.
    """
    function = pickle.GLOBAL + CLASS_IN_RECORD.replace(".", "\n").encode() + b"\n"
    parts, done = [], 0
    for first, last in records:
        if first < done:
            raise ModelError("The file is damaged: its records of classes overlap.")
        parts += [content[done:first], function, content[first:last], pickle.REDUCE]
        done = last + 1
    return b"".join([*parts, content[done:]])


def _load(content: bytes, screen: PickleScreen) -> Groups:
    stand_ins: dict[str, object] = {name: _STAND_INS[kind or "object"] for name, kind in screen.mentioned.items()}
    stand_ins[CLASS_IN_RECORD] = lambda label, stand_in, *source: stand_in
    with (
        _allowing_only([(stand_in, name) for name, stand_in in stand_ins.items()]),
        warnings.catch_warnings(action="ignore"),
    ):
        loaded = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True, mmap=False)
    return list(_groups_in(loaded, (), set(), screen.limits))


@contextmanager
def _allowing_only(stand_ins: list[Any]) -> Iterator[None]:
    """PyTorch's list is global, and a real class that this process has put on it would be built for the suspect."""
    with _ALLOW_LIST_LOCK:
        before = torch.serialization.get_safe_globals()
        torch.serialization.clear_safe_globals()
        try:
            with torch.serialization.safe_globals(stand_ins):
                yield
        finally:
            torch.serialization.add_safe_globals(before)


def _groups_in(
    value: object, path: tuple[str, ...], seen: set[int], limits: Limits
) -> Iterator[tuple[str, dict[str, Tensor]]]:
    if id(value) in seen:
        return
    seen.add(id(value))
    check_nesting(len(path))
    children = _children(value)
    limits.steps.spend(len(children) + sum(map(len, children)) // 32)
    if isinstance(value, _Inert) and "_modules" in children:
        tensors = dict(_module_tensors(value, "", limits))
    else:
        tensors = {name: _plain(child) for name, child in children.items() if isinstance(child, Tensor)}
        for name, child in children.items():
            if isinstance(child, dict | list | tuple | _Inert):
                yield from _groups_in(child, (*path, excerpt(name)), seen, limits)
    if tensors:
        limits.steps.spend(16 + sum(map(len, path)) // 8)
        yield "/".join(path), tensors


def _module_tensors(module: object, prefix: str, limits: Limits) -> Iterator[tuple[str, Tensor]]:
    """What `state_dict()` would have given for a whole pickled module."""
    check_nesting(prefix.count("."))
    state = _children(module)
    parameters, buffers, modules = (_children(state.get(key)) for key in ("_parameters", "_buffers", "_modules"))
    limits.steps.spend((1 + len(prefix) // 64) * (16 + len(state) + len(parameters) + len(buffers) + len(modules)))
    unsaved = state.get("_non_persistent_buffers_set")
    for name, tensor in (parameters | buffers).items():
        if isinstance(tensor, Tensor) and not (isinstance(unsaved, set) and name in unsaved):
            limits.steps.spend(16)
            yield prefix + name, _plain(tensor)
    for name, child in modules.items():
        yield from _module_tensors(child, f"{prefix}{name}.", limits)


def _children(value: object) -> dict[str, object]:
    if isinstance(value, _Inert):
        value = value.state
    if isinstance(value, list | tuple):
        return {str(index): child for index, child in enumerate(value)}
    if not isinstance(value, dict):
        return {}
    # A pickle can shadow an instance's methods with attributes, so the type's own are called.
    return {_name_of(key, index): child for index, (key, child) in enumerate(dict.items(value))}


def _name_of(key: object, index: int) -> str:
    if isinstance(key, str) and len(key) <= MAX_NAME_LENGTH:
        return key
    return str(key) if isinstance(key, int) else f"<key {index}>"


def _plain(tensor: Tensor) -> Tensor:
    """Without the hooks and attributes that the file gave it."""
    return Tensor.detach(tensor)
