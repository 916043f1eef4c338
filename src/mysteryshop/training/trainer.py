"""How a task's models are trained."""

import ast
import inspect
import json
import sys
import textwrap
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, Self, cast

import torch
from torch import Tensor

from mysteryshop.data.images import Images
from mysteryshop.data.training_set import TrainingSet
from mysteryshop.files import digest_of
from mysteryshop.models.classifier import Classifier
from mysteryshop.records import Record


class Trainer(Record):
    """Turns images, a seed and a starting point into weights. Its fields are its settings."""

    @abstractmethod
    def train(self, images: TrainingSet, seed: int, start: Classifier) -> Mapping[str, Tensor]:
        """Returns a state dictionary for `start.network`. `start` is on the device to train on, and may be changed."""

    def augment(self, images: Images, generator: torch.Generator) -> Tensor:
        """Floats, as training would show them to the network."""
        return images.floats()

    def in_folder(self, folder: Path) -> Self:
        """As it runs for a task in that folder."""
        return self

    @property
    def digest(self) -> str:
        """Changes with the settings, and with the user's own code that the class can reach."""
        code = _own_code(type(self), type(self).__module__.partition(".")[0], set())
        return digest_of(type(self).__name__, self.model_dump(mode="json"), list(code))


def _own_code(value: object, package: str, seen: set[int], names: Set[str] = frozenset()) -> Iterator[object]:
    """Not its whole file, which may be the script that goes on to audit. `names` are those that its user mentions."""
    value = getattr(value, "fget", None) or inspect.unwrap(cast("Any", value))  # properties and decorated functions
    if isinstance(value, int | float | str | tuple):  # not a list or a dictionary, which may be a log that grows
        with suppress(TypeError):
            yield json.dumps(value)
    if id(value) in seen or not _is_own(value, package):
        return
    seen.add(id(value))
    parts: list[object] = []
    if isinstance(value, FunctionType):
        yield _source(value)
        names = set(_names_in(value.__code__))
        parts = [value.__globals__[name] for name in sorted(names & value.__globals__.keys())]
        parts += [cell.cell_contents for cell in value.__closure__ or ()]
    elif isinstance(value, type):
        methods = (FunctionType, staticmethod, classmethod, property)
        parts = [*value.__bases__, *(part for part in vars(value).values() if isinstance(part, methods))]
    elif isinstance(value, ModuleType):
        seen.remove(id(value))  # another function may use other parts of it
        parts = [part for name in sorted(names) if not inspect.ismodule(part := getattr(value, name, None))]
    for part in parts:
        yield from _own_code(part, package, seen, names)


def _is_own(value: object, package: str) -> bool:
    """In the trainer's own package, or in none that is installed."""
    if not isinstance(value, FunctionType | type | ModuleType):
        return False
    module = value.__name__ if isinstance(value, ModuleType) else value.__module__ or ""
    installed = "-packages" in (getattr(sys.modules.get(module), "__file__", None) or "")
    top = module.partition(".")[0]
    return (top == package or not installed) and top not in {*sys.stdlib_module_names, "mysteryshop"}


def _names_in(code: CodeType) -> list[str]:
    return [*code.co_names, *(name for inner in code.co_consts if inspect.iscode(inner) for name in _names_in(inner))]


def _source(function: FunctionType) -> object:
    try:
        return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function))))
    except (OSError, SyntaxError):  # typed at a prompt
        code = function.__code__
        return code.co_code.hex(), code.co_names, [value for value in code.co_consts if isinstance(value, int | float)]
