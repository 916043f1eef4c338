"""The user's own training script as a trainer."""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Self

import torch
from pydantic import BeforeValidator, Field, PrivateAttr, model_validator
from torch import Tensor

from mysteryshop.data.export import write_images
from mysteryshop.data.training_set import TrainingSet
from mysteryshop.errors import ModelError, NotFinite, TaskError
from mysteryshop.files import digest_of, file_digest
from mysteryshop.models.architectures.user_code import code_digest, source_files
from mysteryshop.models.checkpoints import read_checkpoint
from mysteryshop.models.classifier import Classifier
from mysteryshop.training.trainer import Trainer

_PLACEHOLDERS = ("{data}", "{seed}", "{out}")
_LINES_SHOWN = 15


def _split(command: object) -> object:
    return shlex.split(command) if isinstance(command, str) else command


class Command(Trainer):
    """Runs `command` without a shell, in the task's folder."""

    command: Annotated[tuple[str, ...], BeforeValidator(_split)]
    timeout: float = Field(4 * 3600, gt=0, description="seconds for one run")
    weights: str | None = Field(None, description="which to take, if the script saves several sets")

    _folder: Path = PrivateAttr(default_factory=Path.cwd)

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

    @property
    def digest(self) -> str:
        files = [code_digest(file) if file.suffix == ".py" else file_digest(file) for file in self.named_files()]
        return digest_of(self.command, self.weights, files)

    @property
    def writes_within_out(self) -> bool:
        """Then the folder must exist."""
        return any("{out}/" in word for word in self.command)

    def words(self, data: object, seed: int, out: object) -> list[str]:
        values = dict(zip(_PLACEHOLDERS, (data, seed, out), strict=True))
        return [re.sub(r"{\w+}", lambda found: str(values.get(found[0], found[0])), word) for word in self.command]

    def named_files(self) -> list[Path]:
        """Those that a word names, or its part after `=`, and a module that is run with `-m`."""
        # A program that is named by its full path, such as an interpreter, differs from machine to machine.
        words = self.command[Path(self.command[0]).is_absolute() :]
        modules = [f"{name.replace('.', '/')}.py" for flag, name in pairwise(words) if flag == "-m"]
        paths = (self._folder / name for name in (*modules, *(word.rpartition("=")[2] for word in words)))
        return list(filter(os.path.isfile, dict.fromkeys(paths)))  # which takes a word too long for a name

    def portable_files(self) -> list[Path]:
        """The named files with the modules that they import, for a machine that has only what it is sent."""
        for file in self.named_files():
            if not file.is_relative_to(self._folder) or ".." in file.relative_to(self._folder).parts:
                raise TaskError(f"The trainer's file {file} cannot be sent along. Move it into the task's folder.")
        parts = (source_files(file) if file.suffix == ".py" else [file] for file in self.named_files())
        return list(dict.fromkeys(file for part in parts for file in part))

    def train(self, images: TrainingSet, seed: int, start: Classifier) -> Mapping[str, Tensor]:
        # The images are written anew for each run, since a script may move or change them.
        with tempfile.TemporaryDirectory() as scratch:
            data, results = Path(scratch, "images"), Path(scratch, "results")
            write_images(images, data)
            out = results / "model"
            (out if self.writes_within_out else results).mkdir(parents=True)
            self._run(self.words(data, seed, out), Path(scratch, "log"), start.device)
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
