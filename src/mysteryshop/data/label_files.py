"""A table that gives each image file its label. The column of files is known by what it holds."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import islice
from pathlib import Path

from mysteryshop.data.classes import MAX_CLASSES, Labels, Unlabelled, parse_labels
from mysteryshop.data.paths import IMAGE_SUFFIXES, files_under
from mysteryshop.data.splits import Request, marked_splits, split_word
from mysteryshop.data.spreadsheets import Row, heading, read_rows, whole_number
from mysteryshop.errors import DataError

MASK_FOLDERS = re.compile(r"masks|trimaps|segmentations?|annotations?", re.I)
_IMAGE_HEADING = re.compile(r"(image|img|file)?_?(file)?_?(name|path|id)|image|img|file")
_LABEL_HEADING = re.compile(r"(fine_|class_)?(labels?|class|category|target)_?(id|name|index|idx)?|y")
_BLANK = re.compile(r"(?i:|-1|nan|null|#?n/a)|NA|<NA>")  # 'na' is a syllable
_ROWS_SAMPLED = 200


@dataclass(frozen=True)
class Listing:
    files: list[str]
    labels: Labels
    doubt: str | None = None


@dataclass
class LabelFile:
    """A `problem` is raised only if the labels are needed, since folders of classes often come with tables."""

    path: Path
    labels: dict[str, str] = field(default_factory=dict)  # by image file; blank if it has none
    splits: dict[str, str] = field(default_factory=dict)
    guessed: bool = False  # no heading says that these are labels
    problem: DataError | None = None

    def note(self, problem: DataError) -> None:
        self.problem = self.problem or problem


class ImageFinder:
    """Tables often leave out an image's folders or its extension."""

    def __init__(self, root: Path, images: Sequence[str]) -> None:
        @cache
        def by_ending(depth: int) -> dict[str, list[str]]:
            index: dict[str, list[str]] = {}
            for image in images:
                if not any(map(MASK_FOLDERS.fullmatch, image[self._start :].split(os.sep)[:-1])):  # noqa: PTH206
                    index.setdefault(_key("/".join(image.split(os.sep)[-depth:])), []).append(image)  # noqa: PTH206
            return index

        self._start, self._by_ending = len(str(root)), by_ending

    def find(self, cell: str, table: Path) -> list[str]:
        written = cell.replace("\\", "/")
        suffix = "." + written.lower().rpartition(".")[2] if _is_file_name(written) else ""
        if suffix and os.path.isfile(exact := os.path.normpath(f"{table.parent / written}")):  # noqa: PTH113
            return [exact]
        written = re.sub(r"^(\.*/)+", "", written)
        found = self._by_ending(written.count("/") + 1).get(_key(written), [])
        found = [image for image in found if image.lower().endswith(suffix)]
        if len(found) > 1:
            found = [image for image in found if image.startswith(f"{table.parent}{os.sep}")] or found
        if len(found) > 1 and (split := split_word(str(table)[self._start :])):  # train/1.png and test/1.png
            found = [image for image in found if split_word(image[self._start :]) == split] or found
        return found


def read_label_file(path: Path, request: Request) -> Listing:
    """The images are looked for where the table says, then under its folder, then under the one above."""
    for root in (None, path.parent, path.parent.parent):
        finder = ImageFinder(root or path.parent, list(files_under(root, IMAGE_SUFFIXES)) if root else [])
        if table := parse_label_file(path, finder, request):
            return list_labelled([table], table.splits, request, path)
    raise DataError(f"{path} has no column that names image files in or beside its folder, or is not 'CSV UTF-8'.")


def list_labelled(tables: Sequence[LabelFile], splits: dict[str, str], request: Request, source: Path) -> Listing:
    """The images of `tables`; or, if some have `splits`, those of the one that serves the request."""

    def read(split: str) -> Listing:
        labels: dict[str, str] = {}
        unlabelled = Unlabelled(f"{tables[0].path} gives these images no labels.")
        for table in tables:
            own = {file: label for file, label in table.labels.items() if splits.get(file, "other") == split}
            if isinstance(table.problem, Unlabelled):
                unlabelled = table.problem if own else unlabelled
            elif table.problem and (own or not table.labels):
                raise table.problem
            if any(labels.setdefault(file, label) != label for file, label in own.items() if label):
                raise DataError(f"{table.path} and another table in {source} disagree. Name the one to use.")
            if any(own.values()) and (blank := [file for file, label in own.items() if not label]):
                raise DataError(
                    f"{table.path} gives no label to {blank[0]}. Give it one, or remove its row. -1 and NA count as "
                    "none: if they are classes, rename them, such as -1 to 0."
                )
        if not labels:
            raise unlabelled
        files = sorted(labels)  # so that sorting the table changes nothing
        return Listing(files, _parse([labels[file] for file in files], str(source)))

    present = {splits.get(file, "other") for table in tables for file in table.labels}
    return request.open_split(sorted(present), read, source) if present - {"other"} else read("other")


def parse_label_file(path: Path, finder: ImageFinder, request: Request) -> LabelFile | None:
    """None if no column names images."""

    def names_an_image(cells: list[str]) -> bool:
        return len(cells) > 1 and any(_is_file_name(cell) or finder.find(cell, path) for cell in cells)

    def is_usual_header(cells: list[str], _: list[str]) -> bool:
        return len(cells) > 1 and any(
            _IMAGE_HEADING.fullmatch(heading(cell)) or cell == request.image for cell in cells
        )

    def is_first_row(cells: list[str], following: list[str]) -> bool:
        heads_rows = len(cells) == len(following) and all(cells[1:]) and names_an_image(following)
        return bool(cells) and not cells[0].startswith("#") and (heads_rows or names_an_image(cells))

    table, reader = LabelFile(path), read_rows(path, is_usual_header, is_first_row)
    rows: list[Row] = []
    try:
        rows.extend(islice(reader, _ROWS_SAMPLED))
    except DataError as error:
        table.note(error)
    header = rows[0][1] if rows else []
    if not is_usual_header(header, []) and any(
        finder.find(cell, path) for cell in header if not cell.isdigit() or cell == header[0]
    ):
        header = [str(place + 1) for place in range(len(header))]
    else:
        rows = rows[1:]

    def likeness(place: int) -> tuple[bool, bool, bool, bool, int]:
        """How much a column looks like that of the images, by the weightiest sign first."""
        name, found = header[place], {cells[place] for _, cells in rows if finder.find(cells[place], path)}
        has_suffixes, usual = any(map(_is_file_name, found)), bool(_IMAGE_HEADING.fullmatch(heading(name)))
        return bool(found and name), name == request.image, has_suffixes, usual, len(found) - (heading(name) == "id")

    image = max(range(len(header)), key=likeness, default=None)
    if image is None or not likeness(image)[0]:
        return table if table.problem else None
    try:
        rows.extend(reader)
    except DataError as error:
        table.note(error)
    columns = {
        name: [cells[place] for _, cells in rows] for place, name in enumerate(header) if name and place != image
    }
    splits = _take_splits(table, columns) or [""] * len(rows)
    labels = _label_cells(table, columns, request) or [""] * len(rows)
    for (line, cells), label, part in zip(rows, labels, splits, strict=True):
        found, label = finder.find(cells[image], path), "" if _BLANK.fullmatch(label) else label
        if len(found) != 1:
            fault = (
                f"could be {' or '.join(found[:2])}. Write its folder too" if found else "is not among the image files"
            )
            table.note(DataError(f"{path}, line {line}: '{cells[image]}' {fault}."))
        elif table.labels.setdefault(found[0], label) != label:
            table.note(DataError(f"{path}, line {line}: '{cells[image]}' already has another label."))
        elif part:
            table.splits[found[0]] = part
    return table


def _take_splits(table: LabelFile, columns: dict[str, list[str]]) -> list[str] | None:
    try:
        for name, cells in columns.items():
            if splits := marked_splits(name, cells, table.path):
                del columns[name]
                return splits
    except DataError as error:
        table.note(error)
    return None


def _label_cells(table: LabelFile, columns: dict[str, list[str]], request: Request) -> list[str] | None:
    usual = [name for name in columns if _LABEL_HEADING.fullmatch(heading(name))]
    if request.label:
        usual = [name for name in columns if heading(name) == heading(request.label)]
    elif not usual:
        ones = {
            name: [whole_number(cell) == "1" for cell in cells]
            for name, cells in columns.items()
            if {*map(whole_number, set(cells))} <= {"0", "1"}
        }
        if sum(map(any, ones.values())) > 1 and all(sum(row) == 1 for row in zip(*ones.values(), strict=True)):
            return [list(ones)[row.index(True)] for row in zip(*ones.values(), strict=True)]
        table.guessed = True
        words = [name for name, cells in columns.items() if name.isdigit() and not any(map(whole_number, cells))]
        repeating = [name for name, cells in columns.items() if 1 < len(set(cells)) <= len(cells) / 2]  # no captions
        usual = [name for name in repeating if len(columns) == 1 or words == [name]]
        if not repeating and len(columns) == 1:
            return None
    if len(usual) != 1 and columns:
        table.note(
            (DataError if usual else Unlabelled)(
                f"{table.path}: set '{request.key('label')}' to the column that holds each image's one class, one of: "
                f"{', '.join(usual or columns)}."
            )
        )
    return columns[usual[0]] if usual else None


def _parse(cells: list[str], source: str) -> Labels:
    numbers = [int(number) for cell in cells if (number := whole_number(cell))]
    if len(numbers) == len(cells) and max(numbers) < MAX_CLASSES:
        return replace(parse_labels(numbers, source), codes=True)
    cells = [unicodedata.normalize("NFC", cell) for cell in cells]
    spellings: dict[str, str] = {}
    for name, count in Counter(cells).items():
        plain = unicodedata.normalize("NFKC", name).rstrip(".")
        if (other := spellings.setdefault(plain.casefold() if len(plain) > 1 else plain, name)) != name:
            raise DataError(f"{source} has the labels '{other}' and '{name}'. Spell each class in one way.")
        among_numbers = bool(numbers) and count + len(numbers) == len(cells) and not name.isdigit()
        if among_numbers and (count == 1 or name.startswith("#")):
            raise DataError(f"{source} has the label '{name}' where all others are numbers. Correct it.")
    return parse_labels(cells, source)


def _is_file_name(cell: str) -> bool:
    return cell.lower().endswith(IMAGE_SUFFIXES)


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name.rpartition(".")[0] if _is_file_name(name) else name).lower()
