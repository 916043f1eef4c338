"""Arrow tables in the Hugging Face layout: parquet files, and data sets of the `datasets` package."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from mysteryshop.data.classes import Unlabelled, parse_labels
from mysteryshop.data.splits import TRAIN_NAMES, Column, Encoded, Request, Split, marked_splits, reading, split_word
from mysteryshop.errors import DataError, suggest

_USUAL_NAMES = {"image": ("img", "image"), "label": ("label", "labels", "fine_label")}
_ROWS_PER_BATCH = 64
_READ_BUFFER = 2**20  # without one, pyarrow reads a row group's whole column at once


@dataclass(frozen=True)
class _Table:
    """`batches(column)` streams one column. An image given by its path alone is looked for in `folder`."""

    name: str
    schema: Any
    batches: Callable[[str], Iterator[Any]]
    folder: Path

    def cells(self, column: str) -> Iterator[Any]:
        with reading(self.name):
            for batch in self.batches(column):
                yield from batch.column(column).to_pylist()

    def class_names(self, column: str) -> list[str] | None:
        with reading(self.name):
            metadata = json.loads((self.schema.metadata or {}).get(b"huggingface", b"{}"))
        feature = metadata.get("info", {}).get("features", {}).get(column)
        return feature.get("names") if isinstance(feature, dict) else None


def open_parquet(shards: Sequence[Path], name: str, request: Request) -> Split:
    return _open([_parquet_table(shard) for shard in shards], name, request)


def open_hugging_face(dataset: Any, name: str, request: Request) -> Split:
    def batches(column: str) -> Iterator[Any]:
        # The Arrow format skips the package's own decoding, and still follows a shuffle or a selection.
        yield from dataset.with_format("arrow", columns=[column]).iter(_ROWS_PER_BATCH)

    return _open([_Table(name, dataset.features.arrow_schema, batches, Path())], name, request)


def _parquet_table(path: Path) -> _Table:
    def batches(column: str) -> Iterator[Any]:
        with pq.ParquetFile(path, buffer_size=_READ_BUFFER, pre_buffer=False) as file:
            yield from file.iter_batches(_ROWS_PER_BATCH, columns=[column], use_threads=False)

    with reading(path):
        return _Table(str(path), pq.read_schema(path), batches, path.parent)


def _open(tables: Sequence[_Table], name: str, request: Request) -> Split:
    first = tables[0]
    image, label = _choose_column(first, "image", request), _choose_column(first, "label", request)
    names = first.class_names(label)
    for table in tables:
        if not {image, label} <= set(table.schema.names) or table.class_names(label) != names:
            raise DataError(f"{table.name} and {first.name} differ in their columns or class names.")
    cells = [cell for table in tables for cell in table.cells(label)]

    def rows(kept: list[bool]) -> Split:
        labels = parse_labels(list(compress(cells, kept)), f"{name} ({label})", names)
        return Split(labels, lambda: compress((one for table in tables for one in _pictures(table, image)), kept))

    if splits := _marked_splits(tables, {image, label}, name):
        return request.open_split(sorted(set(splits)), lambda split: rows([one == split for one in splits]), name)
    return rows([True] * len(cells))


def _marked_splits(tables: Sequence[_Table], taken: set[str], name: str) -> list[str] | None:
    """Each row's split, if a column sets some rows apart from those for training."""
    for field in tables[0].schema:
        shared = all(field.name in table.schema.names for table in tables)
        if shared and field.name not in taken and not (pa.types.is_nested(field.type) or _holds_files(field.type)):
            splits = marked_splits(field.name, [cell for table in tables for cell in table.cells(field.name)], name)
            if len({split_word(split) in TRAIN_NAMES for split in set(splits or ())}) == 2:
                return splits
    return None


def _choose_column(table: _Table, content: Column, request: Request) -> str:
    columns: list[str] = table.schema.names
    given, key = request.column(content), request.key(content)
    absent = Unlabelled if content == "label" else DataError
    if given and given not in columns:
        raise absent(f"{table.name} has no column '{given}' (set by '{key}'). {suggest(given, columns)}")
    if given:
        return given
    usual = [column for column in columns if column.lower() in _USUAL_NAMES[content]]
    if content == "image":
        typed = [field.name for field in table.schema if _holds_files(field.type)]
    else:
        typed = [column for column in columns if table.class_names(column)]
    # Fine labels are a task's classes by convention, but either level could be the outside groups.
    candidates = sorted({*usual, *typed}) if key == "outside_label" else usual or typed
    if len(candidates) != 1:
        listed = ", ".join(candidates or columns)
        error = DataError if candidates else absent
        raise error(f"{table.name}: set '{key}' to the column that holds each {content}, one of: {listed}.")
    return candidates[0]


def _holds_files(kind: Any) -> bool:
    if pa.types.is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _pictures(table: _Table, column: str) -> Iterator[Encoded]:
    for row, cell in enumerate(table.cells(column)):
        content, path = (cell.get("bytes"), cell.get("path")) if isinstance(cell, dict) else (cell, cell)
        name = f"{table.name}, row {row}" + (f" ({path})" if isinstance(path, str) else "")
        if isinstance(content, bytes):
            yield Encoded(name, content)
        elif isinstance(path, str):
            yield Encoded(name, table.folder / path)
        else:
            raise DataError(f"{name}: the column '{column}' holds neither an image file nor its path.")
