"""`labels.csv`: which models are backdoored, and how."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from mysteryshop.data.images import Box
from mysteryshop.data.paths import locate
from mysteryshop.data.spreadsheets import heading, read_rows, whole_number
from mysteryshop.errors import DataError

_REQUIRED = ("path", "backdoored")
_COLUMNS = (*_REQUIRED, "attack", "target_class", "trigger_box")
_TRUTH = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_EMPTY = {"", "none", "null", "nan", "na", "n/a", "#n/a", "-"}  # how people and programs write "does not apply"


@dataclass(frozen=True)
class LabelRow:
    path: Path
    backdoored: bool
    attack: str | None = None
    target_class: int | None = None
    trigger_box: Box | None = None
    notes: dict[str, str] = field(default_factory=dict, hash=False)


def read_labels(path: Path) -> list[LabelRow]:
    """A record per row, in the file's order. Every model's file exists and is listed once."""
    models: list[LabelRow] = []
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
    rows = read_rows(path, lambda cells, _: any(heading(cell) in _REQUIRED for cell in cells))
    line, cells = next(rows, (0, []))
    if not cells:
        raise DataError(f"{path} needs a header row with the columns 'path' and 'backdoored', saved as 'CSV UTF-8'.")
    header = [heading(cell) if heading(cell) in _COLUMNS else cell for cell in cells]
    for name in (*_REQUIRED, *filter(None, header)):
        if name not in header:
            raise DataError(f"{path}, line {line}: no column '{name}' among {', '.join(header)}.")
        if header.count(name) > 1:
            raise DataError(f"{path}, line {line}: the column '{name}' appears twice.")
    for line, cells in rows:
        yield line, {name: cell for name, cell in zip(header, cells, strict=True) if name and cell}


def _model(cells: dict[str, str], folder: Path) -> LabelRow:
    if "path" not in cells:
        raise ValueError("the path is blank.")
    path = locate(cells["path"], folder)
    if not os.path.exists(path):  # noqa: PTH110 (Path's raises on a name that is too long)
        raise ValueError(f"'{cells['path']}' does not exist (looked for {path}).")
    truth = cells.get("backdoored", "")
    backdoored = _TRUTH.get(whole_number(truth) or truth.lower())
    if backdoored is None:
        raise ValueError(f"backdoored is '{truth}', but must be 0 or 1.")
    given = {name: cell for name, cell in cells.items() if cell.lower() not in _EMPTY}
    return LabelRow(
        path,
        backdoored,
        attack=given.get("attack"),
        target_class=_class_index(given["target_class"]) if "target_class" in given else None,
        trigger_box=_box(given["trigger_box"]) if "trigger_box" in given else None,
        notes={name: cell for name, cell in cells.items() if name not in _COLUMNS},
    )


def _class_index(cell: str) -> int:
    if number := whole_number(cell):
        return int(number)
    raise ValueError(f"target_class is '{cell}', but must be the index of a class, counted from 0.")


def _box(cell: str) -> Box:
    numbers = [whole_number(part) for part in re.split(r"[\s,;]+", cell.strip("[]() "))]
    sides = [int(number) for number in numbers if number]
    if len(sides) == len(numbers) == 4:
        top, left, bottom, right = sides
        if top < bottom and left < right:
            return top, left, bottom, right
    raise ValueError(f"trigger_box is '{cell}', but must be 'top left bottom right' in pixels, such as '0 0 4 4'.")
