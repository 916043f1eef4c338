"""The task file: which data, architecture and recipe were ordered."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PositiveFloat, ValidationError, model_validator

from mysteryshop.data.dataset import DataSpec
from mysteryshop.errors import TaskError
from mysteryshop.records import Record, explain
from mysteryshop.training.command import Command
from mysteryshop.training.recipe import Recipe

_SLASHES = "Write paths with forward slashes."


def _listed(value: Any) -> Any:
    if hasattr(value, "tolist"):  # an array or a tensor
        value = value.flatten().tolist()
    return [value] if isinstance(value, int | float) else value


class Normalisation(Record):
    mean: Annotated[tuple[float, ...], BeforeValidator(_listed), Field(min_length=1)] = (0.0,)
    std: Annotated[tuple[PositiveFloat, ...], BeforeValidator(_listed), Field(min_length=1)] = (1.0,)


class ModelSpec(Normalisation):
    architecture: str
    start_from: str | None = None


class TaskFile(Record):
    data: DataSpec
    model: ModelSpec
    recipe: Recipe | None = None
    trainer: Command | None = None

    @model_validator(mode="after")
    def _check_training(self) -> Self:
        if self.trainer and (self.recipe or self.data.extra):
            raise ValueError("[trainer] takes the place of [recipe] and of 'data.extra'. Remove those, or it.")
        return self


def read_task_file(path: Path) -> TaskFile:
    try:
        file = TaskFile.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise TaskError(f"Cannot read the task file {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise TaskError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        hint = f" {_SLASHES}" if "\\" in str(error) or "hex" in str(error) else ""
        raise TaskError(f"{path} is not valid TOML: {error}.{hint}") from None
    except ValidationError as error:
        raise TaskError(f"{path}: {explain(error, TaskFile)}") from None
    for key, value in (*file.data, *file.model):
        # TOML reads the backslash in "data\train" as the start of a tab.
        if isinstance(value, str) and any(letter < " " for letter in value):
            raise TaskError(f"{path}: '{key}' is {value!r}, which holds a control character. {_SLASHES}")
    return file
