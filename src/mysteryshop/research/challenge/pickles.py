"""Plain data and arrays from untrusted pickles. No unpickler is involved: a call is only written down, never made."""

import io
import math
import pickletools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mysteryshop.errors import DataError
from mysteryshop.models.checkpoints.formats import excerpt

_MOST_STEPS = 3_000_000
_MOST_AXES = 8

_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE"}
_LITERALS |= {"BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_ARITY = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2}  # otherwise: all since the last mark
_STORAGES = {"Bool": "b1", "Byte": "u1", "Half": "f2", "Float": "f4", "Double": "f8", "Int": "i4", "Long": "i8"}
_KNOWN_NAMES = re.compile(
    r"numpy\.(ndarray|dtype|_?core\.(multiarray\.(scalar|_reconstruct)|numeric\._frombuffer))"
    rf"|torch\.(_utils\._rebuild_tensor_v2|storage\._load_from_bytes|({'|'.join(_STORAGES)})Storage)"
    r"|collections\.OrderedDict|_codecs\.encode|(builtins|__builtin__)\.bytes"
)


@dataclass(eq=False)
class _Call:
    function: str  # its last name only
    arguments: Any = ()
    state: Any = None


class PickleReader:
    """For one file. `storage` gives the bytes that `torch.save` keeps beside its pickle, by their key."""

    def __init__(self, storage: Callable[[str], bytes] | None = None) -> None:
        self._storage = storage
        self._steps = 0

    def load(self, stream: io.BytesIO) -> Any:
        """Numbers, text, lists, tuples and dictionaries. Give anything else in them to `array`."""
        frames: list[list[Any]] = [[]]
        memo: dict[int, Any] = {}
        for opcode, argument, _ in pickletools.genops(stream):
            self._steps += 1
            if self._steps > _MOST_STEPS:
                raise DataError(f"Its pickle has more than {_MOST_STEPS:,} instructions.")
            _step(opcode.name, argument, frames, memo)
        return frames[-1].pop()

    def array(self, value: Any, most: int) -> NDArray[Any]:
        """A number, a flat list of them, a NumPy value or a tensor, with at most `most` entries."""
        if isinstance(value, int | float):
            return np.array(float(value))
        if isinstance(value, list | tuple) and len(value) <= most:
            return np.array([self.array(item, 0).item() for item in value])
        match value:
            case _Call("scalar", (dtype, data)):
                return _view(data, _dtype(dtype), (), most)
            case _Call("_reconstruct", _, (_, shape, dtype, order, data)) | _Call(
                "_frombuffer", (data, dtype, shape, order)
            ):
                if order in (True, "F"):
                    return _view(data, _dtype(dtype), shape[::-1], most).T
                return _view(data, _dtype(dtype), shape, most)
            case _Call("_rebuild_tensor_v2", (storage, offset, shape, strides, *_)):
                return _view(*self._contents(storage), shape, most, offset, strides)
        raise DataError("It holds something else where an array of numbers belongs.")

    def _contents(self, storage: Any) -> tuple[Any, np.dtype[Any]]:
        data: Any = None
        if storage.function == "_load_from_bytes":  # a whole file in PyTorch's old format, with one storage in it
            stream = io.BytesIO(content := _bytes(storage.arguments[0]))
            _, _, _, storage, _ = (self.load(stream) for _ in range(5))
            data = memoryview(content)[stream.tell() + 8 :]
        _, kind, key, *_ = storage.arguments
        if data is None and self._storage and isinstance(key, str):
            data = self._storage(key)
        return data, np.dtype("<" + _STORAGES[kind.function.removesuffix("Storage")])


def _step(opcode: str, argument: Any, frames: list[list[Any]], memo: dict[int, Any]) -> None:
    stack = frames[-1]

    def take(count: int | None) -> list[Any]:
        return frames.pop() if count is None else [stack.pop() for _ in range(count)][::-1]

    if opcode in _LITERALS:
        stack.append(bytes(argument) if opcode == "BYTEARRAY8" else argument)
    elif opcode in _CONSTANTS:
        stack.append(_CONSTANTS[opcode])
    elif opcode in ("EMPTY_LIST", "EMPTY_DICT"):
        stack.append([] if opcode == "EMPTY_LIST" else {})
    elif opcode in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
        memo[len(memo) if argument is None else argument] = stack[-1]
    elif opcode in ("BINGET", "LONG_BINGET"):
        stack.append(memo[argument])
    elif opcode == "MARK":
        frames.append([])
    elif opcode.startswith("TUPLE"):
        items = take(_ARITY.get(opcode))
        frames[-1].append(tuple(items))
    elif opcode in ("APPEND", "APPENDS"):
        items = take(_ARITY.get(opcode))
        frames[-1][-1].extend(items)
    elif opcode in ("SETITEM", "SETITEMS"):
        items = take(_ARITY.get(opcode))
        # Hashing any other key could take exponential time.
        frames[-1][-1].update(pair for pair in zip(items[::2], items[1::2], strict=True) if isinstance(pair[0], str))
    elif opcode in ("GLOBAL", "STACK_GLOBAL"):
        name = ".".join(argument.split(" ") if opcode == "GLOBAL" else take(2))
        if not _KNOWN_NAMES.fullmatch(name):
            raise DataError(f"Its pickle would call '{excerpt(name)}', which no array needs. Nothing was run.")
        stack.append(_Call(name.rpartition(".")[2]))
    elif opcode == "REDUCE":
        named, arguments = take(2)
        stack.append(_Call(named.function, arguments))
    elif opcode == "BUILD":
        state = stack.pop()
        stack[-1].state = state
    elif opcode == "BINPERSID":
        stack.append(_Call("storage", stack.pop()))
    elif opcode not in ("PROTO", "FRAME", "STOP", "READONLY_BUFFER"):
        raise DataError(f"Its pickle uses the instruction {opcode}, which plain data in protocols 2 to 5 does not.")


def _bytes(value: Any) -> Any:
    """Protocol 2 writes bytes as text to be encoded."""
    return value.arguments[0].encode("latin1") if isinstance(value, _Call) else value


def _dtype(call: _Call) -> np.dtype[Any]:
    code = call.arguments[0]
    if not isinstance(code, str) or not re.fullmatch("[biuf][1248]", code):
        raise DataError("It holds an array of something other than numbers.")
    return np.dtype((">" if call.state[1] == ">" else "<") + code)


def _view(data: Any, dtype: np.dtype[Any], shape: Any, most: int, offset: Any = 0, strides: Any = None) -> NDArray[Any]:
    if len(shape) > _MOST_AXES or not all(
        type(n) is int and 0 <= n < 2**32 for n in (offset, *shape, *(strides or ()))
    ):
        raise DataError("It holds an array with an impossible shape.")
    if not 0 < math.prod(shape) <= max(most, 1):
        raise DataError(f"It holds an array of shape {list(shape)}, where 1 to {max(most, 1)} numbers belong.")
    if strides is None:
        return np.frombuffer(_bytes(data), dtype).reshape(shape).copy()
    places = offset + np.tensordot(np.array(strides, dtype=np.int64), np.indices(shape), 1)
    return np.asarray(np.frombuffer(data, dtype)[places])
