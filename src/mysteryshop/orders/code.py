"""The code in an order: the architecture, the training script, and the packages that they need."""

import ast
import json
import keyword
import sys
from collections.abc import Container, Iterable, Mapping
from contextlib import chdir
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import packages_distributions, version
from importlib.util import decode_source
from itertools import count
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any

from mysteryshop import train_script
from mysteryshop.errors import TaskError
from mysteryshop.files import write_atomically
from mysteryshop.models.architectures import source_files
from mysteryshop.models.architectures.libraries import LIBRARIES, TIMM_FOLDER
from mysteryshop.models.architectures.user_code import imported_names
from mysteryshop.orders.giveaways import Giveaways
from mysteryshop.progress import console
from mysteryshop.tasks.file import read_task_file
from mysteryshop.tasks.portable import GENERATED, generated_module
from mysteryshop.tasks.task import Task
from mysteryshop.training.command import Command


@dataclass(frozen=True)
class Code:
    """`files` are by their paths in the order. `function` in `module` makes the network."""

    files: dict[str, bytes]
    module: str
    function: str


def architecture_code(task: Task, giveaways: Giveaways) -> Code:
    name = task.architecture
    if not isinstance(name, str):
        raise TaskError("An order needs the architecture's source. Put it in a file, and name it 'file.py:function'.")
    if (source := generated_module(task)) is None:
        file, _, function = name.rpartition(":")
        return _own_architecture(task, task.folder / file, function, giveaways)
    files = {f"{GENERATED['module']}.py": source}
    if name.startswith("transformers:"):  # its name may be a path on this machine
        files["architecture/config.json"] = _transformers_config(task.template, giveaways)
    elif not name.startswith(TIMM_FOLDER):
        giveaways.refuse(name, "The architecture's name")
    return Code(files, **GENERATED)


def training_code(script: Path | None, architecture: Code, giveaways: Giveaways) -> dict[str, bytes]:
    """The user's `script`, or else the built-in one. The file to run comes first."""
    if script:
        return _own_files(script, giveaways)
    return {_free_name("train", architecture.files): Path(train_script.__file__).read_bytes()}


def command_files(task: Task, trainer: Command, giveaways: Giveaways) -> dict[str, bytes]:
    """In their places under the task's folder, where the command runs."""
    _refuse_private(task, files := trainer.portable_files(), "trainer")
    for folder in trainer.data_folders():
        console.print(f"The trainer's command names {folder}, which holds the task's data and is not sent.")
    names = [file.relative_to(task.folder).as_posix() for file in files]
    return {name: _checked(file, name, giveaways) for name, file in zip(names, files, strict=True)}


def requirements(files: Mapping[str, bytes], also: Iterable[str], allowed: Iterable[str]) -> str:
    """What the files import. A model library is pinned, because its tensor names change between versions."""
    local = {PurePosixPath(name).parts[0].removesuffix(".py") for name in files}
    trees = {PurePosixPath(name): ast.parse(content) for name, content in files.items() if name.endswith(".py")}
    imported = {parts[0] for place, tree in trees.items() for parts in imported_names(tree, place.parent.parts)}
    lines = {"torch>=" + ".".join(version("torch").split(".")[:2])}
    # A guessed name would have the provider install a stranger's package in place of the user's module.
    unknown = imported.difference(_installed_packages(), LIBRARIES, sys.stdlib_module_names, allowed)
    sent = {part.removesuffix(".py") for name in files for part in name.split("/")}  # a script may lie in a subfolder
    needed = {parts[0] for tree in trees.values() for parts in imported_names(_without_attempts(tree), ())}
    if missing := sorted(unknown & needed - sent):
        raise TaskError(
            f"The order's code imports '{missing[0]}', which is neither in the order nor an installed package. Move it "
            f"beside the file that imports it, or if pip installs it by that name, add --allow '{missing[0]}'."
        )
    for module in imported.union(also) - unknown - local - sys.stdlib_module_names - {"torch"}:
        package = _installed_packages().get(module, [module])[0]
        pinned = module in LIBRARIES and module in _installed_packages()
        lines.add(f"{package}=={version(package).partition('+')[0]}" if pinned else package.lower())
    return "".join(f"{line}\n" for line in sorted(lines))


_installed_packages = cache(packages_distributions)


def _without_attempts(tree: ast.Module) -> ast.Module:
    """In place. What is imported under `try` is optional."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Try) and node.handlers:
            node.body = []
    return tree


def _own_architecture(task: Task, file: Path, function: str, giveaways: Giveaways) -> Code:
    name, outline = file.name, task.identity["network"]  # building it also shows which files it opens
    _refuse_private(task, source_files(file), "architecture")
    if not file.stem.isidentifier() or keyword.iskeyword(file.stem) or giveaways.find(name):
        name = _free_name("model", {path.relative_to(file.parent).as_posix() for path in source_files(file)})
    files = _own_files(file, giveaways, rename=name)
    with TemporaryDirectory() as scratch, chdir(scratch):
        for place, content in files.items():
            write_atomically(Path(place), content)
        try:
            shipped = replace(task, architecture=f"{Path(scratch, name)}:{function}", start_from=None)
            if shipped.identity["network"] != outline:
                raise TaskError("It builds another network.")
        except TaskError as error:
            raise TaskError(
                f"The architecture needs more than the order can carry ({', '.join(files)}). An order takes what "
                f"{file.name} imports or opens with `open` in its own folder, and `start_from`. {error}"
            ) from error
    return Code(files, name.removesuffix(".py"), function)


def _refuse_private(task: Task, files: list[Path], reader: str) -> None:
    if task.path:
        data = read_task_file(task.path).data
        private = [(task.folder / path).resolve() for path in (task.path, data.test, data.outside) if path]
        for path in files:
            if path.suffix != ".py" and any(map(path.resolve().is_relative_to, private)):
                raise TaskError(f"The {reader} reads {path}, which must stay with you. Make it do without.")


def _transformers_config(network: Any, giveaways: Giveaways) -> bytes:
    config = json.loads(network.config.to_json_string())
    for key in ("_name_or_path", "id2label", "label2id"):
        config.pop(key, None)
    text = json.dumps(config, indent=2) + "\n"
    giveaways.refuse(text, "The architecture's config.json")
    return text.encode()


def _free_name(stem: str, taken: Container[str]) -> str:
    names = (f"{stem}{number if number > 1 else ''}.py" for number in count(1))
    return next(name for name in names if name not in taken)


def _own_files(entry: Path, giveaways: Giveaways, rename: str | None = None) -> dict[str, bytes]:
    """`entry`, then the modules beside it that it imports, by their paths in the order. Unchanged if that is safe."""
    if not entry.is_file():
        raise TaskError(f"{entry} is not a file.")
    files = {}
    for path in source_files(entry) if entry.suffix == ".py" else [entry]:
        name = rename if rename and path == entry else path.relative_to(entry.parent).as_posix()
        files[name] = _checked(path, name, giveaways)
    return files


def _checked(path: Path, name: str, giveaways: Giveaways) -> bytes:
    giveaways.refuse(name, f"The name of {path}")
    if path.suffix == ".py":
        return _checked_module(path, name, giveaways)
    content = path.read_bytes()
    giveaways.refuse_opaque(path, name, content)
    for number, line in enumerate(content.replace(b"\0", b"").decode(errors="replace").splitlines(), 1):  # or UTF-16
        giveaways.refuse(line, f"{path}, line {number},")
    return content


def _checked_module(path: Path, name: str, giveaways: Giveaways) -> bytes:
    content = path.read_bytes()
    tree = ast.parse(content)
    imports = _TopLevelImports(depth=name.count("/"))
    imports.visit(_remove_docstrings(tree))
    for node in ast.walk(tree):
        for _, value in ast.iter_fields(node):
            if isinstance(value, str):
                giveaways.refuse(value, f"{path}, line {getattr(node, 'lineno', 1)},")
    found = giveaways.find(decode_source(content))
    if not found and not imports.changed:
        return content
    bare = ast.unparse(tree) + "\n"
    giveaways.refuse(bare, str(path))
    reason = f"they mention '{found}'" if found else "its relative imports had to be rewritten"
    console.print(f"{path} goes without its comments and docstrings: {reason}.")
    return bare.encode()


def _remove_docstrings(tree: ast.Module) -> ast.Module:
    """In place. Any constant that stands alone as a statement counts as one."""
    for node in ast.walk(tree):
        for field in ("body", "orelse", "finalbody"):
            if isinstance(block := getattr(node, field, None), list) and block:
                kept = [one for one in block if not (isinstance(one, ast.Expr) and isinstance(one.value, ast.Constant))]
                setattr(node, field, kept or [ast.Pass()])
    return tree


class _TopLevelImports(ast.NodeTransformer):
    """A task's folder is imported as a package, but an order's is not, so imports that reach it become absolute."""

    def __init__(self, depth: int) -> None:
        self.depth, self.changed = depth, False

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.stmt:
        if node.level <= self.depth:
            return node
        self.changed = True
        absolute = ast.ImportFrom(node.module, node.names, 0) if node.module else ast.Import(node.names)
        return ast.copy_location(absolute, node)
