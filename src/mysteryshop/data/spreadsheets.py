"""Tables as people, spreadsheets and scripts save them."""

import csv
import json
import re
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice, product
from pathlib import Path
from typing import Any

from mysteryshop.errors import DataError

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl")
_LINES_SEARCHED = 200

Row = tuple[int, list[str]]  # the line, and its cells
Start = Callable[[list[str], list[str]], bool]  # whether these cells, followed by those, begin the table


def heading(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.lower())


def whole_number(cell: str) -> str | None:
    """Its digits. A column with gaps is exported as floats: 7.0."""
    return match[1] if (match := re.fullmatch(r"([0-9]{1,9})(?:[.,]0{1,2})?(?:[Ee]\+00)?", cell)) else None


def read_rows(path: Path, *starts: Start) -> Iterator[Row]:
    """The first row that the earliest possible of `starts` accepts, and every row below it, all of one length.

    That row also tells the separator, and titles above it are passed over. Without one there are no rows.
    """
    line = 1
    try:
        if path.suffix.lower() == ".parquet":
            import pyarrow.parquet as pq

            yield from _from_records(enumerate(pq.read_table(path).to_pylist(), 1))
            return
        with path.open("rb") as start:  # a spreadsheet's 'Unicode text' is UTF-16
            encoding = "utf-16" if start.read(2) in (BOM_UTF16_LE, BOM_UTF16_BE) else "utf-8-sig"
        with path.open(encoding=encoding, errors="replace") as file:
            if path.suffix.lower() == ".jsonl":
                yield from _from_records(
                    (line := place, json.loads(text)) for place, text in enumerate(file, 1) if text.strip()
                )
                return
            head = list(islice(file, _LINES_SEARCHED))
            if not (found := _find_start(head, starts, ",;\t| " if path.suffix.lower() == ".txt" else ",;\t|")):
                return
            skipped, delimiter = found
            # Strict, because a quote left open would otherwise swallow every row after it.
            reader = csv.reader(chain(head[skipped:], file), delimiter=delimiter, skipinitialspace=True, strict=True)
            line, width = skipped + 1, 0
            for cells in reader:
                row, width = [cell.strip() for cell in cells], width or len(cells)
                if any("\ufffd" in cell for cell in row):
                    raise DataError(f"{path}, line {line}: this is not UTF-8 text. Save the file as 'CSV UTF-8'.")
                if any(row[width:]):
                    raise csv.Error(f"{len(row)} cells under {width} headers")
                if any(row):
                    yield line, (row + [""] * width)[:width]
                line = skipped + 1 + reader.line_num
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error
    except (csv.Error, ValueError) as error:
        raise DataError(f"{path}, line {line}: {error}. Check the row's quotes and separators.") from error


def _find_start(lines: list[str], starts: Iterable[Start], delimiters: str) -> tuple[int, str] | None:
    def cells(text: str, delimiter: str) -> list[str]:
        return [cell.strip() for cell in next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))]

    filled = [(index, text) for index, text in enumerate(lines) if text.strip(delimiters + " \n")]
    pairs = list(zip(filled, [*(text for _, text in filled[1:]), ""], strict=False))
    for start, ((index, text), following), delimiter in product(starts, pairs, delimiters):
        if start(cells(text, delimiter), cells(following, delimiter)):
            return index, delimiter
    return None


def _from_records(numbered: Iterable[tuple[int, Any]]) -> Iterator[Row]:
    records = [(line, record) for line, record in numbered if isinstance(record, dict)]
    header = list(dict.fromkeys(name for _, record in records for name in record))
    yield 0, header
    for line, record in records:
        yield line, ["" if record.get(name) is None else str(record[name]).strip() for name in header]
