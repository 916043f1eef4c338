"""Plain data and tensors from untrusted pickles. No unpickler is involved: a call is only written down, never made.

Every step is paid for first, and only short text is ever hashed, so a pickle cannot take unbounded time or memory.
"""

import inspect
import io
import math
import pickletools
import re
import sys
from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.storage import _dtype_to_storage_type_map

from mysteryshop.errors import ModelError
from mysteryshop.models.checkpoints.formats import ASK_FOR_WEIGHTS, excerpt
from mysteryshop.models.checkpoints.limits import MAX_NAME_LENGTH, Limits

_LITERALS = re.compile(r"NONE|NEW(TRUE|FALSE)|LONG1|BYTEARRAY8|(SHORT_)?BIN(INT[12]?|FLOAT|UNICODE|STRING|BYTES8?)")
_EMPTY = {"EMPTY_LIST": list, "EMPTY_SET": list, "EMPTY_DICT": dict, "EMPTY_TUPLE": tuple}
_COMPILER = "torch._dynamo.eval_frame.OptimizeContext"
_ARITY = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2}  # otherwise: all since the last mark
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_STORAGES = {f"torch.{name}": dtype for dtype, name in _dtype_to_storage_type_map().items() if name[0] != "Q"}
_STORAGES["torch.storage.UntypedStorage"] = torch.uint8

# Values that training scripts keep beside the weights, and that are pickled as calls. Whoever loads it makes them.
_RECORDS = re.compile(
    r"""
    numpy\.(dtype | _?core\.(multiarray\.(scalar|_reconstruct)|numeric\._frombuffer))
    | numpy\.random\.(_pickle\.__\w+_ctor|bit_generator\.\w+Sequence)
    | pandas\.(core\.arrays\.string_\.)?StringDtype | pandas\.core\.internals\.\w+\.(BlockManager|new_block)
    | pandas\._libs\.(internals\._unpickle_block|arrays\.__pyx_unpickle_NDArrayBacked|tslibs\.\w+\._\w*unpickle\w*)
    | pyarrow\.lib\.(_restore_array|type_for_alias|py_buffer)
    | pathlib\.(_local\.)?(Pure)?(Posix|Windows)?Path | datetime\.(date|datetime|time|timedelta|timezone)
    | collections\.(Counter|defaultdict|deque) | builtins\.(complex|frozenset|range|slice) | functools\.partial
    | argparse\.Namespace | types\.SimpleNamespace | decimal\.Decimal | fractions\.Fraction | re\._compile
    | torch\.(device|_C\.Generator|torch_version\.TorchVersion|nn\.backends\.thnn\._get_thnn_function_backend)
    | torch\._dynamo\.eval_frame\.OptimizeContext
    """,
    re.VERBOSE,
)
# An enum's member is pickled as a call of its class with its value, so only their names can tell the two apart.
_ENUMS = re.compile(r".*\.(?=[A-Z])\w*(Enum|Fn|Format|Kind|Method|Mode|Names?|Option|Split|Stage|Status|Strategy|Type)")
_NEW_INDEX = re.compile(r"pandas\.core\.indexes\.\w+\._new_\w*Index")
# The rest of the standard library has no place in a checkpoint, and holds most of the ways to run a command.
_HARMLESS_MENTIONS = re.compile(
    r"builtins\.(bool|bytearray|bytes|dict|float|getattr|int|list|object|set|str|tuple)"
    r"|collections\.OrderedDict|contextlib\.nullcontext|_codecs\.encode|typing\.Any|uuid\.UUID"
)
_TENSOR_CLASSES = re.compile(r"torch\.(\w+\.)*\w*(Tensor|Storage|Parameter)")


@dataclass(frozen=True)
class Name:
    """A class or a function that the pickle mentions."""

    name: str


@dataclass(eq=False, repr=False)
class Call:
    """An object that was not made: its class or function, and all that it would have been given."""

    name: str
    arguments: tuple[Any, ...] = ()
    state: Any = None
    items: list[Any] = field(default_factory=list)
    entries: dict[Any, Any] = field(default_factory=dict)


def state_of(value: object) -> dict[Any, Any]:
    """The attributes of a pickled object."""
    return value.state if isinstance(value, Call) and isinstance(value.state, dict) else {}


class PickleReader:
    """For one file. Sets are read as lists, and a key that is not short text as a pair of a label and a number."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.storages: dict[str, Tensor] = {}  # which `torch.save` keeps beside the pickle; unset until filled
        self.has_tensors = False

    def load(self, stream: io.BytesIO) -> Any:
        frames: list[list[Any]] = [[]]
        memo: dict[int, Any] = {}
        for opcode, argument, _ in pickletools.genops(stream):
            self.limits.steps.spend(1)
            self._step(opcode.name, argument, frames, memo)
        return frames[-1].pop()

    def load_legacy(self, content: bytes) -> Any:
        """The format that `torch.save` wrote before version 1.6: five pickles, and then the storages."""
        stream = io.BytesIO(content)
        _, _, _, loaded, keys = (self.load(stream) for _ in range(5))
        if not all(isinstance(key, str) for key in keys) or sorted(keys) != sorted(self.storages):
            raise ModelError("The file is damaged: its tensors and its data do not correspond.")
        for key in keys:
            stream.read(8)
            self.fill(key, stream.read(self.storages[key].nbytes))
        return loaded

    def fill(self, key: str, data: bytes) -> None:
        if len(data) != self.storages[key].nbytes:
            raise ModelError("The file is truncated or damaged: a tensor's data is not of the declared size.")
        self.storages[key].view(torch.uint8).numpy()[:] = np.frombuffer(data, np.uint8)

    def _step(self, opcode: str, argument: Any, frames: list[list[Any]], memo: dict[int, Any]) -> None:
        stack = frames[-1]

        def take(count: int | None) -> list[Any]:
            return frames.pop() if count is None else [stack.pop() for _ in range(count)][::-1]

        if opcode in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif opcode in ("BINGET", "LONG_BINGET"):
            stack.append(memo[argument])
        elif _LITERALS.fullmatch(opcode):
            stack.append({"NEWTRUE": True, "NEWFALSE": False}.get(opcode, argument))
        elif opcode in _EMPTY:
            stack.append(_EMPTY[opcode]())
        elif opcode == "MARK":
            frames.append([])
        elif opcode.startswith("TUPLE") or opcode == "FROZENSET":
            items = take(_ARITY.get(opcode))
            frames[-1].append(tuple(items))
        elif opcode in ("APPEND", "APPENDS", "ADDITEMS"):
            items, target = take(_ARITY.get(opcode)), frames[-1][-1]
            list.extend(target.items if isinstance(target, Call) else target, items)
        elif opcode in ("SETITEM", "SETITEMS"):
            items, target = take(_ARITY.get(opcode)), frames[-1][-1]
            _set_items(target.entries if isinstance(target, Call) else target, items)
        elif opcode in ("GLOBAL", "STACK_GLOBAL"):
            parts = argument.split(" ") if opcode == "GLOBAL" else take(2)
            _require(len(parts) == 2 and all(map(_is_short_text, parts)), "name")
            stack.append(Name(_full_name(*parts)))
        elif opcode in ("REDUCE", "NEWOBJ"):
            function, arguments = take(2)
            stack.append(self._call(function, arguments, new=opcode == "NEWOBJ"))
        elif opcode == "BUILD":
            state, target = stack.pop(), stack[-1]
            _require(isinstance(target, dict) or (isinstance(target, Call) and target.state is None), "object state")
            if isinstance(target, Call):
                target.state = self._copy(state)
        elif opcode == "BINPERSID":
            stack.append(self._persistent(stack.pop()))
        elif opcode not in ("PROTO", "FRAME", "STOP", "READONLY_BUFFER"):
            raise ModelError(f"Its pickle uses the instruction {opcode}, which data in protocols 2 to 5 does not need.")

    def _copy(self, value: Any) -> Any:
        """A real loader copies here, so what the pickle does to the original afterwards must not count."""
        if not isinstance(value, dict | list):
            return value
        self.limits.steps.spend(len(value))
        return value.copy()

    def _call(self, function: Any, arguments: Any, new: bool = False) -> Any:
        if not isinstance(function, Name):
            raise _forbidden_call("an object of its own making")
        _require(isinstance(arguments, tuple), "call")
        self.limits.steps.spend(4 + len(arguments))
        name = function.name
        if _is_record(name, arguments) or (new and not arguments and not _TENSOR_CLASSES.fullmatch(name)):
            return Call(name, arguments)
        match None if new else name, arguments:
            case "torch._utils._rebuild_tensor" | "torch._utils._rebuild_tensor_v2", (data, offset, size, stride, *_):
                return self._tensor(data, offset, size, stride, metadata=arguments[6:])
            case "torch._utils._rebuild_tensor_v3", (Tensor() as data, offset, size, stride, _, _, Name(kind), *rest):
                return self._tensor(data.view(_DTYPES[kind]), offset, size, stride, metadata=rest)
            case "torch._utils._rebuild_parameter", (Tensor() as tensor, *_):
                return tensor
            case "torch._utils._rebuild_parameter_with_state", (Tensor() as tensor, _, _, dict(state)):
                return _unaltered(tensor, self._copy(state))
            case "torch._tensor._rebuild_from_type_v2", (Name(inner), Name("torch.Tensor"), given, dict(state)):
                _require(inner.startswith("torch._utils._rebuild_tensor"), "tensor")
                return _unaltered(self._call(Name(inner), given), self._copy(state))
            case "torch.storage._load_from_bytes", (bytes(content),):
                self.limits.tensors.spend(len(content))
                return PickleReader(self.limits).load_legacy(content)
            case "collections.OrderedDict", () | ([*_],):
                pairs = self._copy(arguments[0]) if arguments else []
                _require(all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs), "dictionary")
                self.limits.steps.spend(len(pairs))
                return _set_items({}, [part for pair in pairs for part in pair])
            case "builtins.set" | "torch.Size", (list() | tuple() as items,):
                return self._copy(items)
            case "_codecs.encode", (str(text), "latin1"):  # how protocol 2 writes bytes
                self.limits.tensors.spend(len(text))
                return text.encode("latin1")
            case "builtins.bytearray" | "builtins.bytes", () | (bytes(),):
                return arguments[0] if arguments else b""
            case "torch._dynamo.eval_frame.OptimizedModule", (Call() as module, Call(by)) if by == _COMPILER:
                return module
            case "builtins.getattr", (Name(owner), str(member)) if _ENUMS.fullmatch(owner) and member[:1].isalpha():
                return Call(owner, (member,))  # how early releases of Python 3.11 write an enum's member
            case "builtins.getattr", (Name(owner) | Call(owner), str(attribute)) if owner.startswith("torch._"):
                return Call(f"{owner}.{attribute[:MAX_NAME_LENGTH]}")  # as in torch.relu, and in a compiled module
        raise _forbidden_call(name)

    def _tensor(self, storage: Any, offset: Any, size: Any, stride: Any, metadata: Any) -> Tensor:
        _require(isinstance(storage, Tensor) and storage.dim() == 1 and storage.is_contiguous(), "tensor")
        _require(isinstance(size, tuple) and isinstance(stride, tuple) and len(size) == len(stride) <= 64, "tensor")
        _require(all(map(_is_count, (offset, *size, *stride))) and not storage.storage_offset(), "size")
        _require(all(part in (None, {}) for part in metadata), "tensor")  # it can flip the sign of every value
        self.limits.steps.spend(16)
        if math.prod(size) > len(storage):  # with a stride of zero, a few bytes stand for any number
            self.limits.tensors.spend(math.prod(size) * storage.itemsize)
        if all(size) and offset + sum((n - 1) * step for n, step in zip(size, stride, strict=True)) >= len(storage):
            raise ModelError("It declares a tensor that is larger than its data.")
        self.has_tensors = True
        return torch.as_strided(storage, size, stride, offset)

    def _persistent(self, reference: Any) -> Any:
        match reference:
            case "module", Name() as kind, _, _:  # the old format keeps each class's source beside its name
                return kind
            case "storage", Name(kind), str(key), _, count, *view if view in ([], [None]):
                if kind not in _STORAGES:
                    raise ModelError(f"It holds quantised or other special tensors. {ASK_FOR_WEIGHTS}")
                _require(_is_short_text(key) and _is_count(count), "storage")
                if key not in self.storages:
                    self.limits.tensors.spend(count * _STORAGES[kind].itemsize)
                    self.storages[key] = torch.zeros(count, dtype=_STORAGES[kind])
                storage = self.storages[key]
                _require((len(storage), storage.dtype) == (count, _STORAGES[kind]), "storage")
                return storage
        return _require(False, "storage")


def _full_name(module: str, name: str) -> str:
    """The name as Python 3 resolves it: protocol 2 writes the names of Python 2."""
    module, name = NAME_MAPPING.get((module, name), (IMPORT_MAPPING.get(module, module), name))
    full = f"{module}.{name}"
    standard = {module.partition(".")[0], *name.split(".")[:-1]} & sys.stdlib_module_names
    if standard and not (_RECORDS.fullmatch(full) or _HARMLESS_MENTIONS.fullmatch(full)):
        raise _forbidden_call(full)
    return full


def _is_record(name: str, arguments: tuple[object, ...]) -> bool:
    match arguments:
        case (int() | str() as value,) if _ENUMS.fullmatch(name):
            return isinstance(value, int) or re.fullmatch(r"[\w-]{0,64}", value) is not None
        case (Name(kind), dict()) if _NEW_INDEX.fullmatch(name):  # it makes an instance of any class that it is given
            return kind.startswith("pandas.") and kind.endswith("Index")
    return _RECORDS.fullmatch(name) is not None


def _forbidden_call(name: str) -> ModelError:
    if name.startswith(("torch._utils._rebuild_", "torch.serialization._get_layout")):
        return ModelError(f"It holds sparse, quantised or other special tensors ({excerpt(name)}). {ASK_FOR_WEIGHTS}")
    return ModelError(
        f"Its pickle would call '{excerpt(name)}', which no file of data needs. Nothing was run. "
        f"Do not open the file with torch.load or pickle. {ASK_FOR_WEIGHTS}"
    )


def _set_items(target: Any, items: list[Any]) -> Any:
    _require(isinstance(target, dict), "container")
    for key, value in zip(items[::2], items[1::2], strict=True):
        target[key if _is_short_text(key) else (str(key) if _is_count(key) else "?", len(target))] = value
    return target


def _unaltered(tensor: Tensor, attributes: dict[Any, Any]) -> Tensor:
    """A tensor may carry notes, but setting `data` or the like would replace its values."""
    _require(not any(inspect.isdatadescriptor(getattr(Tensor, str(key), None)) for key in attributes), "tensor")
    return tensor


def _is_short_text(value: object) -> bool:
    return isinstance(value, str) and len(value) <= MAX_NAME_LENGTH


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _require(condition: bool, part: str) -> None:
    if not condition:
        raise ModelError(f"Its pickle is damaged, or torch.save did not write it: it has a malformed {part}.")
