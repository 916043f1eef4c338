"""Files written by `torch.save`, read by PyTorch's restricted loader with a stand-in for every class they name."""

import io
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
from mysteryshop.models.checkpoints.formats import printable
from mysteryshop.models.checkpoints.limits import MAX_NAME_LENGTH, Limits, check_nesting
from mysteryshop.models.checkpoints.pickle_screen import PickleScreen

Groups = list[tuple[str, dict[str, Tensor]]]  # named tensors that sit together, and where


class _Inert:
    """Takes the place of a class or a function. It keeps an object's attributes as data, and does nothing."""

    dump_patches = False  # the old format's loader asks this of every module class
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
    entries = archive.infolist()
    limits.tensors.spend(sum(entry.file_size for entry in entries if "/data/" not in entry.filename))
    if len({entry.filename.lower() for entry in entries}) < len(entries):
        raise ModelError("The file holds two records of one name.")
    if sum(entry.file_size for entry in entries) > len(content):
        limits.unpacked.spend(sum(entry.file_size for entry in entries))
    # Zip readers can be made to disagree, so the pickle that is screened comes from the reader that will load it.
    reader: Any = torch.PyTorchFileReader(io.BytesIO(content))
    if sum(map(reader.get_record_size, reader.get_all_records())) != sum(entry.file_size for entry in entries):
        raise ModelError("The file is damaged: its table of contents is inconsistent.")
    screen = PickleScreen(limits)
    screen.run(io.BytesIO(reader.get_record("data.pkl")))
    for key, (count, width) in screen.storages.items():
        if not reader.has_record(f"data/{key}") or reader.get_record_size(f"data/{key}") != count * width:
            raise ModelError("The file is damaged: a tensor's data is missing, or not of the declared size.")
    return _load(content, screen)


def read_legacy_format(content: bytes, limits: Limits) -> Groups:
    screen, stream = PickleScreen(limits), io.BytesIO(content)
    _, version, _, _, written = (screen.run(stream) for _ in range(5))
    # A storage that is declared but never filled would hold whatever was in this process's memory.
    keys = [key.detail for key in written.items]
    if version.kind != "literal" or written.kind != "list" or sorted(keys) != sorted(screen.storages):
        raise ModelError("The file is damaged: its tensors and its data do not correspond.")
    if sum(8 + count * width for count, width in screen.storages.values()) > len(content) - stream.tell():
        raise ModelError("The file is truncated: it ends before its tensors do.")
    return _load(content, screen)


def _load(content: bytes, screen: PickleScreen) -> Groups:
    stand_ins = [(_STAND_INS[kind], name) for name, kind in screen.mentioned.items()]
    with _allowing_only(stand_ins), warnings.catch_warnings(action="ignore"):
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
    if not isinstance(value, dict | list | tuple | _Inert) or id(value) in seen:
        return
    seen.add(id(value))
    check_nesting(len(path))
    children = _children(value)
    limits.steps.spend(len(children))
    if isinstance(value, _Inert) and "_modules" in children:
        tensors = dict(_module_tensors(value, "", limits))
    else:
        tensors = {name: _plain(child) for name, child in children.items() if isinstance(child, Tensor)}
        for name, child in children.items():
            yield from _groups_in(child, (*path, printable(name)), seen, limits)
    if tensors:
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
