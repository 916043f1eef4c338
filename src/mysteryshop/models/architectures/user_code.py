"""The user's own `file.py:function`, and the modules beside it that it imports.

The file's folder becomes a private package, named for its content. Two tasks may then each have an `architecture.py`
and a `layers.py`, an edit takes effect at once, and `sys.path` is left alone.
"""

import ast
import builtins
import importlib
import importlib.util
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import torch
from torch import nn

from mysteryshop.errors import TaskError, suggest
from mysteryshop.files import digest_of
from mysteryshop.opened_files import opened_by, watching


def build_from_file(file: Path, function: str) -> nn.Module:
    with watching(file):
        return _build(file, function)


def _build(file: Path, function: str) -> nn.Module:
    module = _import_privately(file)
    if not callable(getattr(module, function, None)):
        own = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise TaskError(f"{file} has no function '{function}'. {suggest(function, own) if own else ''}".strip())
    try:
        network = getattr(module, function)()
    except (Exception, SystemExit) as error:
        raise TaskError(f"Calling {function}() in {file} failed: {type(error).__name__}: {error}") from error
    if not isinstance(network, nn.Module):
        raise TaskError(f"{function}() in {file} returns {type(network).__name__}, not a torch.nn.Module.")
    return network


def code_digest(file: Path, root: Path | None = None) -> str:
    """Covers what the code says, not its comments, its layout or where it is kept.

    Its imports are looked for in `root`, which by default is its own folder.
    """
    root = root or file.parent
    (_, entry), *siblings = _code_with_siblings(file, root).items()
    return digest_of(entry, {path.relative_to(root).as_posix(): code for path, code in siblings})


def source_files(file: Path, root: Path | None = None) -> list[Path]:
    """`file`, the modules in its folder that its imports reach, and what else it has opened there while building."""
    return list(dict.fromkeys([*_code_with_siblings(file, root or file.parent), *opened_by(file)]))


def _code_with_siblings(file: Path, root: Path) -> dict[Path, str]:
    code: dict[Path, str] = {}
    waiting = [file]
    while waiting:
        path = waiting.pop()
        if path in code:
            continue
        try:
            code[path], imported = _parsed(path.read_bytes(), path.relative_to(root))
        except OSError as error:
            raise TaskError(f"Cannot read the architecture's file {path}: {error.strerror}.") from error
        except (SyntaxError, ValueError) as error:
            raise TaskError(f"{path} is not valid Python: {error}") from error
        for parts in imported:
            if parts and _is_local(root, parts[0]):
                steps = (_source_of(root, parts[: end + 1]) for end in range(len(parts)))
                waiting += [step for step in steps if step]
    return code


@lru_cache(maxsize=1024)  # by content, so an edit is still seen at once
def _parsed(source: bytes, place: Path) -> tuple[str, Sequence[Sequence[str]]]:
    """A module's code without comments or layout, and the names that it imports. `place` is within the folder."""
    tree = ast.parse(source, str(place))
    return ast.unparse(tree), list(imported_names(tree, place.parent.parts))


def imported_names(tree: ast.Module, package: Sequence[str]) -> Iterator[list[str]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            module = node.module.split(".") if node.module else []
            yield from ([*base, *module, alias.name] for alias in node.names)


def _source_of(root: Path, parts: Sequence[str]) -> Path | None:
    candidates = (root.joinpath(*parts, "__init__.py"), root.joinpath(*parts[:-1], f"{parts[-1]}.py"))
    return next((path for path in candidates if path.is_file()), None)


def _is_local(root: Path, name: str) -> bool:
    if _source_of(root, [name]):
        return True
    if not (root / name).is_dir():
        return False
    installed = importlib.util.find_spec(name)  # as in Python, a bare folder does not hide an installed package
    return installed is None or installed.origin is None


def _import_privately(file: Path) -> ModuleType:
    package = f"_architecture_{digest_of(code_digest(file), str(file.resolve()))[:16]}"
    entry = f"{package}.{file.stem.replace('.', '_')}"
    if package not in sys.modules:
        sys.meta_path.insert(0, _PrivatePackage(package, entry, file.absolute()))
    try:
        # The file runs once, so what it draws or seeds must not make the first network differ from later ones.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # nor one process's networks from another's
            return importlib.import_module(entry)
    except (Exception, SystemExit) as error:
        raise TaskError(f"Importing {file} failed: {type(error).__name__}: {error}") from error


class _PrivatePackage:
    """Finds the modules of one folder, and answers their import statements."""

    def __init__(self, package: str, entry: str, file: Path) -> None:
        self.package, self.entry, self.file = package, entry, file

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, *parts = name.split(".")
        if package != self.package:
            return None
        source = self.file if name == self.entry else parts and _source_of(self.file.parent, parts)
        if source:
            return importlib.util.spec_from_file_location(name, source, loader=_FreshLoader(name, source, self))
        return ModuleSpec(name, None, is_package=True) if self.file.parent.joinpath(*parts).is_dir() else None

    def import_statement(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        top = name.partition(".")[0]
        if level or not _is_local(self.file.parent, top):
            return builtins.__import__(name, globals, locals, fromlist or (), level)
        module = builtins.__import__(f"{self.package}.{name}", fromlist=fromlist or ())
        return module if fromlist else sys.modules[f"{self.package}.{top}"]


class _FreshLoader(SourceFileLoader):
    """Neither reads nor writes cached bytecode."""

    def __init__(self, name: str, source: Path, package: _PrivatePackage) -> None:
        super().__init__(name, str(source))
        self.package = package

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": self.package.import_statement}
        super().exec_module(module)
