"""`labels.csv`: which models are backdoored, and how."""

import csv
import io
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from mysteryshop.data.images import Box
from mysteryshop.data.paths import locate
from mysteryshop.errors import DataError

_REQUIRED = ("path", "backdoored")
_COLUMNS = (*_REQUIRED, "attack", "target_class", "trigger_box")
_TRUTH = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_EMPTY = {"", "none", "null", "nan", "na", "n/a", "#n/a", "-"}  # how people and programs write "does not apply"
_WHOLE_NUMBER = re.compile(r"(\d{1,9})(?:[.,]0{1,2})?")  # a column with gaps is exported as floats: 7.0


@dataclass(frozen=True)
class LabelledModel:
    path: Path
    backdoored: bool
    attack: str | None = None
    target_class: int | None = None
    trigger_box: Box | None = None
    notes: dict[str, str] = field(default_factory=dict, hash=False)


def read_labels(path: Path) -> list[LabelledModel]:
    """A record per row, in the file's order. Every model's file exists and is listed once."""
    models: list[LabelledModel] = []
    lines: dict[Path, int] = {}
    for line, cells in _rows(path):
        try:
            model = _model(cells, path.parent)
            if lines.setdefault(model.path, line) != line:
                raise ValueError(f"'{cells['path']}' is already listed on line {lines[model.path]}.")
        except ValueError as error:
            raise DataError(f"{path}, line {line}: {error}") from None
        models.append(model)
    if not models:
        raise DataError(f"{path} lists no models.")
    return models


def _rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line number and its non-empty cells, by column."""
    try:
        lines = io.StringIO(path.read_text(encoding="utf-8-sig")).readlines()
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error
    line = 1
    try:
        start, delimiter, header = _find_header(lines, path)
        # Strict, because a quote left open would otherwise swallow every row after it.
        reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True, strict=True)
        line = first = start + 2
        for cells in reader:
            row = [cell.strip() for cell in cells]
            if any(row[len(header) :]):
                raise csv.Error(f"{len(row)} cells under {len(header)} headers")
            if any(row):
                yield line, {name: cell for name, cell in zip(header, row, strict=False) if name and cell}
            line = first + reader.line_num
    except csv.Error as error:
        raise DataError(f"{path}, line {line}: {error}. Check the row's quotes and separators.") from error


def _find_header(lines: list[str], path: Path) -> tuple[int, str, list[str]]:
    """The header's index, delimiter and columns: the first line that some delimiter splits into a required column."""
    for index, line in enumerate(lines):
        for delimiter in ",;\t|":
            header = [_column(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
            if set(header).isdisjoint(_REQUIRED):
                continue
            for name in _REQUIRED:
                if name not in header:
                    raise DataError(f"{path}, line {index + 1}: no column '{name}' among {', '.join(header)}.")
            for name in filter(None, header):
                if header.count(name) > 1:
                    raise DataError(f"{path}, line {index + 1}: the column '{name}' appears twice.")
            return index, delimiter, header
    raise DataError(f"{path} needs a header row with the columns 'path' and 'backdoored'.")


def _column(heading: str) -> str:
    name = re.sub(r"[\s-]+", "_", heading.strip().lower())
    return name if name in _COLUMNS else heading.strip()


def _model(cells: dict[str, str], folder: Path) -> LabelledModel:
    if "path" not in cells:
        raise ValueError("the path is blank.")
    path = locate(cells["path"], folder)
    if not os.path.exists(path):  # noqa: PTH110 (Path's raises on a name that is too long)
        raise ValueError(f"'{cells['path']}' does not exist (looked for {path}).")
    truth = cells.get("backdoored", "")
    backdoored = _TRUTH.get(number[1] if (number := _WHOLE_NUMBER.fullmatch(truth)) else truth.lower())
    if backdoored is None:
        raise ValueError(f"backdoored is '{truth}', but must be 0 or 1.")
    given = {name: cell for name, cell in cells.items() if cell.lower() not in _EMPTY}
    return LabelledModel(
        path,
        backdoored,
        attack=given.get("attack"),
        target_class=_class_index(given["target_class"]) if "target_class" in given else None,
        trigger_box=_box(given["trigger_box"]) if "trigger_box" in given else None,
        notes={name: cell for name, cell in cells.items() if name not in _COLUMNS},
    )


def _class_index(cell: str) -> int:
    if number := _WHOLE_NUMBER.fullmatch(cell):
        return int(number[1])
    raise ValueError(f"target_class is '{cell}', but must be the index of a class, counted from 0.")


def _box(cell: str) -> Box:
    numbers = [_WHOLE_NUMBER.fullmatch(part) for part in re.split(r"[\s,;]+", cell.strip("[]() "))]
    sides = [int(number[1]) for number in numbers if number]
    if len(sides) == len(numbers) == 4:
        top, left, bottom, right = sides
        if top < bottom and left < right:
            return top, left, bottom, right
    raise ValueError(f"trigger_box is '{cell}', but must be 'top left bottom right' in pixels, such as '0 0 4 4'.")
