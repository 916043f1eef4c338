"""The user's own training script as a trainer."""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Self

import torch
from pydantic import BeforeValidator, Field, PrivateAttr, model_validator
from torch import Tensor

from mysteryshop.data.export import write_images
from mysteryshop.data.paths import files_under
from mysteryshop.data.training_set import TrainingSet
from mysteryshop.errors import ModelError, NotFinite, TaskError
from mysteryshop.files import digest_of, file_digest
from mysteryshop.models.architectures.user_code import code_digest, source_files
from mysteryshop.models.checkpoints import read_checkpoint
from mysteryshop.models.classifier import Classifier
from mysteryshop.training.trainer import Trainer

_PLACEHOLDERS = ("{data}", "{seed}", "{out}")
_LAUNCHED = re.compile(r"([\w.][\w./-]*\.(?:py|sh|ya?ml|toml))\b")  # code and settings, not outputs
_LINES_SHOWN = 15


def _split(command: object) -> object:
    return shlex.split(command) if isinstance(command, str) else command


def _exists(path: Path) -> bool:
    """Unlike `Path`'s methods, these take a word that is too long for a name."""
    return any(test(path) for test in (os.path.isfile, os.path.isdir))


class Command(Trainer):
    """Runs `command` without a shell, in the task's folder."""

    command: Annotated[tuple[str, ...], BeforeValidator(_split)]
    timeout: float = Field(4 * 3600, gt=0, description="seconds for one run")
    weights: str | None = Field(None, description="which to take, if the script saves several sets")

    _folder: Path = PrivateAttr(default_factory=Path.cwd)
    _data: tuple[Path, ...] = PrivateAttr(())

    @model_validator(mode="after")
    def _check_placeholders(self) -> Self:
        if missing := [name for name in _PLACEHOLDERS if not any(name in word for word in self.command)]:
            example = f"python train.py {' '.join(_PLACEHOLDERS)}"
            raise ValueError(f"'command' must hold {' and '.join(missing)}, as in: {example}")
        return self

    def in_folder(self, folder: Path) -> Self:
        placed = self.model_copy()
        placed._folder = folder
        return placed

    def beside_data(self, paths: Iterable[Path]) -> Self:
        """The task's own images are no part of the trainer, even if a word such as `train` names their folder."""
        placed = self.model_copy()
        placed._data = tuple(paths)
        return placed

    @property
    def digest(self) -> str:
        return digest_of(self.command, self.weights, list(self._digests().values()))

    @property
    def writes_within_out(self) -> bool:
        """Then the folder must exist."""
        return any("{out}/" in word for word in self.command)

    def words(self, data: object, seed: int, out: object) -> list[str]:
        values = dict(zip(_PLACEHOLDERS, (data, seed, out), strict=True))
        return [re.sub(r"{\w+}", lambda found: str(values.get(found[0], found[0])), word) for word in self.command]

    def data_folders(self) -> list[Path]:
        """Those that the command names."""
        return [path for path in self._named() if path.is_dir() and self._is_data(path)]

    def portable_files(self) -> list[Path]:
        """The named files with the modules that they import, for a machine that has only what it is sent."""
        for path in self._named():
            outside = not path.is_relative_to(self._folder) or ".." in path.relative_to(self._folder).parts
            if outside and path not in self.data_folders():
                raise TaskError(f"The trainer's {path} cannot be sent along. Move it into the task's folder.")
        parts = (source_files(file, root) if file.suffix == ".py" else [file] for file, root in self._files().items())
        return list(dict.fromkeys(file for part in parts for file in part))

    def _named(self) -> dict[Path, Path]:
        """What a word names, or its part after `=`, and what `-m` runs; each with the folder that it imports from."""
        # A program that is named by its full path, such as an interpreter, differs from machine to machine.
        words = list(self.command[Path(self.command[0]).is_absolute() :])
        for word in words:  # which grows, so that one shell script may start another
            if word.endswith(".sh") and _exists(script := self._folder / word):
                words += sorted(set(_LAUNCHED.findall(script.read_text(errors="replace"))) - set(words))
        named: dict[Path, Path] = {}
        for module in [name for flag, name in pairwise(words) if flag == "-m"]:
            stem = module.replace(".", "/")
            if _exists(self._folder / f"{stem}/__main__.py"):
                names = [f"{stem}/__main__.py", stem]
            elif _exists(self._folder / f"{stem}.py"):
                names = [f"{stem}.py"]
            else:
                continue
            words.remove(module)
            names += [f"{package}/__init__.py" for package in Path(stem).parents[:-1]]
            named |= {self._folder / name: self._folder for name in names}
        for path in (self._folder / name for word in words if (name := word.rpartition("=")[2])):
            named.setdefault(path, path.parent)
        return {path: root for path, root in named.items() if _exists(path)}

    def _files(self) -> dict[Path, Path]:
        """As `_named`, with each folder's visible files in its place."""
        files: dict[Path, Path] = {}
        for path, root in self._named().items():
            if path.is_file():
                files[path] = root
            elif self._folder.resolve().is_relative_to(path.resolve()):
                raise TaskError(
                    f"The trainer's command names the folder {path.resolve()}, which holds the whole task, so what the "
                    "script reads cannot be told. It already runs in the task's folder: name only what it needs."
                )
            elif not self._is_data(path):
                within = (file for file in map(Path, files_under(path, ("",))) if file.is_file())
                files |= {file: files.get(file, root) for file in within if not self._is_data(file)}
        return files

    def _is_data(self, path: Path) -> bool:
        return any(map(path.resolve().is_relative_to, self._data))

    def _digests(self) -> dict[Path, str]:
        digests, named = {}, self._named()
        for file, root in self._files().items():
            digest = code_digest(file, root) if file.suffix == ".py" else file_digest(file)
            digests[file] = digest if file in named else digest_of(file.relative_to(root).as_posix(), digest)
        return digests

    def train(self, images: TrainingSet, seed: int, start: Classifier) -> Mapping[str, Tensor]:
        # The images are written anew for each run, since a script may move or change them.
        with tempfile.TemporaryDirectory() as scratch:
            data, results = Path(scratch, "images"), Path(scratch, "results")
            write_images(images, data)
            out = results / "model"
            (out if self.writes_within_out else results).mkdir(parents=True)
            before = self._digests()
            self._run(self.words(data, seed, out), Path(scratch, "log"), start.device)
            if changed := before.items() ^ self._digests().items():
                raise TaskError(
                    f"{min(changed)[0]} changed while the trainer's command ran, but what the command names must stay "
                    "as it is. For logs or a cache, name a place such as {out}-logs, or let the script choose one."
                )
            try:
                return read_checkpoint(out if out.exists() else results, start.network, choose=self.weights).tensors
            except ModelError as error:
                if isinstance(error.__cause__, NotFinite):
                    raise  # a run that diverged is replaced
                raise TaskError(
                    f"The trainer's command left no weights for the task's network at {{out}}. {error.__cause__} "
                    "(Where that names --weights, set 'trainer.weights'.)"
                ) from None

    def _run(self, words: list[str], log: Path, device: torch.device) -> None:
        program = [sys.executable, *words[1:]] if words[0] == "python" else words
        try:
            with log.open("wb") as output:  # a pipe would stay open for as long as any of its children lives
                code = subprocess.run(
                    program,
                    cwd=self._folder,
                    env=_environment(device),
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    timeout=self.timeout,
                ).returncode
            fault = f"ended with exit code {code}" if code else None
        except subprocess.TimeoutExpired:
            fault = f"was stopped after {self.timeout:g} seconds. If it needs longer, raise 'trainer.timeout'"
        except OSError as error:
            fault = f"cannot be started: {error.strerror}"
        if fault:
            last = log.read_text(errors="replace").splitlines()[-_LINES_SHOWN:]
            raise TaskError("\n".join([f"The trainer's command `{shlex.join(words)}` {fault}.", *last]))


def _environment(device: torch.device) -> dict[str, str]:
    """The script gets this worker's share of the machine, and imports from its own folder as it would in a shell."""
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    environment.pop("PYTHONSAFEPATH", None)
    if device.type == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    elif device.type == "cuda":
        visible = environment.get("CUDA_VISIBLE_DEVICES")
        environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[device.index] if visible else str(device.index)
    return environment
