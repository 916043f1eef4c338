"""The code in an order: the architecture, the training script, and the packages that they need."""

import ast
import inspect
import json
import keyword
import sys
from collections.abc import Container, Iterator, Mapping
from contextlib import chdir
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from importlib.metadata import packages_distributions, version
from itertools import count
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any

from mysteryshop import train_script
from mysteryshop.errors import TaskError
from mysteryshop.files import write_atomically
from mysteryshop.models.architectures import BUILT_IN, source_files
from mysteryshop.models.architectures.libraries import LIBRARIES
from mysteryshop.orders.giveaways import Giveaways
from mysteryshop.orders.own_files import carry
from mysteryshop.tasks.file import read_task_file
from mysteryshop.tasks.task import Task

_TRANSFORMERS = """\
from pathlib import Path

from transformers import AutoConfig, AutoModelForImageClassification

config = AutoConfig.from_pretrained(Path(__file__).parent / "architecture", num_labels={classes})
"""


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
    shape, classes = task.data.shape, len(task.classes)
    library, _, model = name.partition(":")
    files = {}
    if name in BUILT_IN:
        source = Path(inspect.getfile(BUILT_IN[name])).read_text(encoding="utf-8")
        call = f"{BUILT_IN[name].__name__}({shape}, {classes})"
    elif library == "transformers":  # its name may be a path on this machine
        files["architecture/config.json"] = _transformers_config(task.template, giveaways)
        source = _TRANSFORMERS.format(classes=classes)
        call = "AutoModelForImageClassification.from_config(config).float()"
    elif library in LIBRARIES:
        if model.startswith("local-dir:"):
            raise TaskError(f"An order cannot carry '{name}'. Give timm's own name for the model.")
        giveaways.refuse(model, "The architecture's name")
        make = LIBRARIES[library](import_module(library), model, shape, classes, task.folder)
        arguments = [*map(repr, make.args), *(f"{key}={value!r}" for key, value in make.keywords.items())]
        source = f"from {library}.models import {make.func.__name__}\n"
        call = f"{make.func.__name__}({', '.join(arguments)})"
    else:
        file, _, function = name.rpartition(":")
        return _own_architecture(task, task.folder / file, function, giveaways)
    files["model.py"] = f"{source}\n\ndef build_model():\n    return {call}\n".encode()
    return Code(files, "model", "build_model")


def training_script(architecture: Code) -> dict[str, bytes]:
    return {_free_name("train", architecture.files): Path(train_script.__file__).read_bytes()}


def requirements(files: Mapping[str, bytes]) -> str:
    """What the files import. A model library is pinned, because its tensor names change between versions."""
    local = {PurePosixPath(name).parts[0].removesuffix(".py") for name in files}
    imported = {module for name, content in files.items() if name.endswith(".py") for module in _imports(content)}
    lines = {"torch>=" + ".".join(version("torch").split(".")[:2])}
    for module in imported - local - sys.stdlib_module_names - {"torch"}:
        package = _installed_packages().get(module, [module])[0]
        pinned = module in LIBRARIES and module in _installed_packages()
        lines.add(f"{package}=={version(package).partition('+')[0]}" if pinned else package.lower())
    return "".join(f"{line}\n" for line in sorted(lines))


_installed_packages = cache(packages_distributions)


def _imports(source: bytes) -> Iterator[str]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _own_architecture(task: Task, file: Path, function: str, giveaways: Giveaways) -> Code:
    name, outline = file.name, task.identity["network"]  # building it also shows which files it opens
    if task.path:
        data = read_task_file(task.path).data
        private = [(task.folder / path).resolve() for path in (task.path, data.test, data.outside) if path]
        for path in source_files(file):
            if path.suffix != ".py" and any(map(path.resolve().is_relative_to, private)):
                raise TaskError(f"The architecture reads {path}, which must stay with you. Make it do without.")
    if not file.stem.isidentifier() or keyword.iskeyword(file.stem) or giveaways.find(name):
        name = _free_name("model", {path.relative_to(file.parent).as_posix() for path in source_files(file)})
    files = carry(file, giveaways, rename=name)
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
