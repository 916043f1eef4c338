"""The truth about a data set, which is kept outside it."""

from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from mysteryshop.data.images import Box
from mysteryshop.errors import DataError
from mysteryshop.files import PathLike
from mysteryshop.records import Record


class Answer(Record):
    name: str
    source: str
    size: tuple[int, int]  # height and width of the source's images
    digest: str
    parent: str | None
    backdoored: bool
    attack: str | None
    target_class: int | None
    trigger_box: Box | None
    asr: float | None


class Answers(Record):
    format: Literal[1] = 1
    order: str  # a digest of the options that the data set was made with
    folders: dict[str, list[Answer]]  # in sorted order, by their place in the data set


def read_answers(path: PathLike) -> Answers:
    try:
        return Answers.model_validate_json(Path(path).expanduser().read_bytes())
    except OSError as error:
        raise DataError(f"Cannot read the answers {path}: {error.strerror}.") from None
    except ValidationError:
        raise DataError(f"{path} is not a file of answers that `challenge make` wrote.") from None
