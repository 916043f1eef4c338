"""A dry run of a pickle, before PyTorch's restricted loader sees it.

That loader runs no foreign code, but it will allocate any declared size, iterate over an endless tensor and hash an
exponential tuple. The screen follows the same instructions on descriptions of the values, and refuses those first.
"""

import math
import pickletools
from dataclasses import dataclass, field
from typing import IO, Any

import torch

from mysteryshop.errors import ModelError
from mysteryshop.models.checkpoints import pickle_names as names
from mysteryshop.models.checkpoints.formats import ASK_FOR_WEIGHTS
from mysteryshop.models.checkpoints.limits import MAX_NAME_LENGTH, Limits, check_nesting

MAX_NAMES = 256

_LITERALS = {"NONE", "BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINSTRING"}
_EMPTY = {"EMPTY_LIST": "list", "EMPTY_DICT": "dict", "EMPTY_TUPLE": "tuple"}
_SHORT_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_STORAGE_WIDTHS = {
    f"torch.{kind}Storage": width
    for width, kinds in {
        1: ("Bool", "Byte", "Char", "storage.Untyped"),
        2: ("BFloat16", "Half", "Short"),
        4: ("Float", "Int"),
        8: ("ComplexFloat", "Double", "Long"),
        16: ("ComplexDouble",),
    }.items()
    for kind in kinds
}
_DTYPE_WIDTHS = {str(dtype): dtype.itemsize for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


@dataclass(slots=True, eq=False)
class Value:
    """`kind` is literal, name, tuple, list, dict, set, storage, tensor or object."""

    kind: str
    detail: Any = None  # the literal, the name, an object's class, or a storage's count and width
    items: list["Value"] = field(default_factory=list)
    start: int = 0  # where a long tuple begins in the file


class PickleScreen:
    """After `run`, knows which names the file mentions and which storages it declares."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.mentioned: dict[str, str | None] = {}  # by name, how its instances are filled: object, dict or list
        self.storages: dict[str, tuple[int, int]] = {}
        self.class_records: list[tuple[int, int]] = []  # the first and last byte of each, in the old format
        self._stack: list[Value] = []
        self._marked: list[tuple[list[Value], int]] = []
        self._memo: dict[int, Value] = {}

    def run(self, stream: IO[bytes]) -> Value:
        self._stack, self._marked, self._memo = [], [], {}
        for opcode, argument, position in pickletools.genops(stream):
            self.limits.steps.spend(1)
            self._step(opcode.name, argument, position or 0)
        return self._stack.pop()

    def _step(self, opcode: str, argument: Any, position: int) -> None:
        stack = self._stack
        if opcode in ("BINPUT", "LONG_BINPUT"):
            self._memo[argument] = stack[-1]
        elif opcode in ("BINGET", "LONG_BINGET"):
            stack.append(self._memo[argument])
        elif opcode in _LITERALS:
            stack.append(Value("literal", argument))
        elif opcode in ("NEWTRUE", "NEWFALSE"):
            stack.append(Value("literal", opcode == "NEWTRUE"))
        elif opcode in _EMPTY:
            stack.append(Value(_EMPTY[opcode]))
        elif opcode == "MARK":
            self._marked.append((stack, position))
            self._stack = []
            check_nesting(len(self._marked) // 4)  # a level of modules opens up to four marks
        elif opcode == "TUPLE":
            self._stack, start = self._marked.pop()
            self._stack.append(Value("tuple", items=stack, start=start))
        elif opcode in _SHORT_TUPLES:
            stack.append(Value("tuple", items=self._take(_SHORT_TUPLES[opcode])))
        elif opcode in ("APPEND", "APPENDS"):
            self._fill("list", self._take(1 if opcode == "APPEND" else None))
        elif opcode in ("SETITEM", "SETITEMS"):
            items = self._take(2 if opcode == "SETITEM" else None)
            self._charge(items[::2])
            self._fill("dict", items)
        elif opcode == "GLOBAL":
            stack.append(self._mention(argument))
        elif opcode in ("REDUCE", "NEWOBJ"):
            function, arguments = self._take(2)
            self._charge([arguments], extra=16)
            stack.append(self._call(function, arguments, new=opcode == "NEWOBJ"))
        elif opcode == "BUILD":
            state = stack.pop()
            self._charge([state], extra=16)
            _require(stack[-1].kind == "object" or (stack[-1].kind, state.kind) == ("dict", "dict"), "object state")
            if stack[-1].kind == "object" and state.kind != "dict":
                self._treat_as("object", stack[-1].detail)
        elif opcode == "BINPERSID":
            stack.append(self._persistent(stack.pop(), position))
        elif opcode not in ("PROTO", "STOP"):
            raise ModelError(
                f"Its pickle uses the instruction {opcode}, which PyTorch's restricted loader does not take; "
                f"torch.save avoids it with its default pickle_protocol. {ASK_FOR_WEIGHTS}"
            )

    def _take(self, count: int | None) -> list[Value]:
        """The top `count` values, or all those since the last mark."""
        if count is None:
            items, self._stack = self._stack, self._marked.pop()[0]
            return items
        return [self._stack.pop() for _ in range(count)][::-1]

    def _fill(self, kind: str, items: list[Value]) -> None:
        target = self._stack[-1]
        if target.kind == "object":
            self._treat_as(kind, target.detail)
        else:
            _require(target.kind == kind, "container")
            target.items += items

    def _treat_as(self, kind: str, name: str) -> None:
        """One stand-in serves every instance of a class, so they must all be filled in the same way."""
        _require(self.mentioned[name] in (None, kind), "container")
        self.mentioned[name] = kind

    def _charge(self, values: list[Value], extra: int = 0) -> None:
        """Pay for copying or hashing the values in full, however much of them is shared."""
        self.limits.steps.spend(extra)
        waiting = [(value, 0) for value in values]
        while waiting:
            value, depth = waiting.pop()
            check_nesting(depth)
            if isinstance(value.detail, str):
                self.limits.steps.spend(len(value.detail) // 64)
            elif isinstance(value.detail, int) and value.detail.bit_length() > 32:
                self.limits.steps.spend(200)  # long integers can be chosen so that their hashes collide
            self.limits.steps.spend(len(value.items))
            waiting += [(item, depth + 1) for item in value.items]

    def _mention(self, argument: str) -> Value:
        _require(len(argument) <= MAX_NAME_LENGTH and argument.count(" ") == 1, "name")
        name = names.full_name(*argument.split(" "))
        self.limits.steps.spend(16)
        self.mentioned.setdefault(name, None)
        if len(self.mentioned) > MAX_NAMES:
            raise ModelError(f"Its pickle names more than {MAX_NAMES} classes and functions.")
        return Value("name", name)

    def _call(self, function: Value, arguments: Value, new: bool = False) -> Value:
        if function.kind != "name":
            raise names.forbidden_call("an object of its own making")
        _require(arguments.kind == "tuple", "call")
        name, given = function.detail, arguments.items
        kinds, details = [value.kind for value in given], [value.detail for value in given]
        if names.is_record(name) or (new and not given and names.has_stand_in(name)):
            return Value("object", name)
        if new:
            raise names.forbidden_call(name)
        if name == names.CLASS_IN_RECORD and kinds[1:2] == ["name"]:
            return given[1]
        if name in names.TENSOR_BUILDERS:
            return self._tensor(given, typed=name.endswith("v3"))
        if name in names.PARAMETER_BUILDERS and kinds[:1] == ["tensor"]:
            return Value("tensor")
        if name == "torch._tensor._rebuild_from_type_v2" and details[1:2] == ["torch.Tensor"]:
            _require(details[0] in names.TENSOR_BUILDERS, "tensor")
            return self._call(given[0], given[2])
        if name in names.CONTAINERS and kinds in ([], ["list"], ["tuple"], ["dict"]):
            items = given[0].items[:] if given else []
            if name == "collections.OrderedDict" and kinds != ["dict"]:
                _require(all(pair.kind in ("list", "tuple") for pair in items), "dictionary")
            kind = {"torch.Size": "tuple", "builtins.set": "set"}.get(name, "dict")
            return Value(kind, items=items)
        if name in names.SMALL_VALUES and set(kinds) == {"literal"}:
            return Value("literal")
        if name == "_codecs.encode" and kinds == ["literal"] * 2 and details[1] == "latin1":
            return Value("literal", details[0])
        if name == "builtins.bytearray" and kinds in ([], ["literal"]) and all(type(text) is str for text in details):
            return given[0] if given else Value("literal")
        if name == "builtins.getattr" and kinds[:1] == ["name"] and details[0] == "torch._C._VariableFunctionsClass":
            return Value("object", name)  # how a module keeps torch.relu as an attribute
        raise names.forbidden_call(name)

    def _tensor(self, given: list[Value], typed: bool) -> Value:
        storage, offset, size, stride = given[:4]
        _require((storage.kind, size.kind, stride.kind) == ("storage", "tuple", "tuple"), "tensor")
        _require(len(size.items) == len(stride.items) <= 64, "tensor")
        sizes, strides = [*map(_count, size.items)], [*map(_count, stride.items)]
        stored, stored_width = storage.detail
        width = _DTYPE_WIDTHS[given[6].detail] if typed else stored_width
        if math.prod(sizes) > stored:  # with a stride of zero, a few bytes stand for any number
            self.limits.tensors.spend(math.prod(sizes) * width)
        last = _count(offset) + sum((length - 1) * step for length, step in zip(sizes, strides, strict=True))
        if all(sizes) and (last + 1) * width > stored * stored_width:
            raise ModelError("It declares a tensor that is larger than its data.")
        return Value("tensor")

    def _persistent(self, reference: Value, position: int) -> Value:
        _require(reference.kind == "tuple", "storage")
        self._charge([reference])
        label, named, *rest = reference.items
        _require(named.kind == "name" and all(value.kind == "literal" for value in (label, *rest)), "storage")
        if label.detail == "module":
            self.class_records.append((reference.start, position))
            return named
        if named.detail not in _STORAGE_WIDTHS:
            raise ModelError(f"It holds quantised or other special tensors. {ASK_FOR_WEIGHTS}")
        key, _, count, *view = rest
        _require(isinstance(key.detail, str) and all(value.detail is None for value in view), "storage")
        extent = (_count(count), _STORAGE_WIDTHS[named.detail])
        if key.detail not in self.storages:
            self.limits.tensors.spend(math.prod(extent))
        _require(math.prod(self.storages.setdefault(key.detail, extent)) == math.prod(extent), "storage")
        return Value("storage", extent)


def _count(value: Value) -> int:
    _require(value.kind == "literal" and type(value.detail) is int and value.detail >= 0, "size")
    return int(value.detail)


def _require(condition: bool, part: str) -> None:
    if not condition:
        raise ModelError(f"Its pickle is damaged, or torch.save did not write it: it has a malformed {part}.")
