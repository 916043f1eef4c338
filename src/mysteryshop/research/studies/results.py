"""What `run_study` takes and returns."""

import csv
import io
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from mysteryshop.charts.markup import element
from mysteryshop.charts.svg import Bar, bar_chart
from mysteryshop.detectors.methods.model_distance import ProbeSet
from mysteryshop.files import write_atomically
from mysteryshop.records import Record
from mysteryshop.research.evaluation.metrics import Interval
from mysteryshop.research.evaluation.results import Separation
from mysteryshop.research.studies import StudyName
from mysteryshop.verdicts.results import PoolUsed, package_versions

Cell = str | int | float | None
Row = dict[str, Cell]

DRAWS, TEST_SHARE = 500, 0.3
LEFT_OUT = "J is leave-one-out: a model is neither a reference nor part of the threshold that judges it."


class Settings(Record):
    """`run_study` explains them."""

    probes: tuple[ProbeSet, ...] = ()
    detectors: tuple[str, ...] = ()
    images: Annotated[int, Field(ge=2)] | None = None  # one image has no deviation
    attacks: tuple[str, ...] = ()
    min_asr: float = Field(0.0, ge=0, le=1)
    most: PositiveInt | None = None
    test_share: float = Field(TEST_SHARE, gt=0, lt=1)
    draws: PositiveInt = DRAWS
    robust_images: NonNegativeInt = 0
    epsilon: Annotated[float, Field(gt=0, lt=1)] | None = None


class Table(Record):
    """Every row has the same keys. `NAME_low` and `NAME_high` are the ends of a 95% interval for `NAME`."""

    name: str
    title: str
    rows: list[Row] = Field(min_length=1)
    detail: bool = False  # too long for a screen

    def for_reading(self) -> tuple[list[str], list[list[str]]]:
        """Headers and rows as text, rounded, with each interval beside its figure and without the empty columns."""
        keys = [key for key in self.rows[0] if any(row[key] is not None for row in self.rows)]
        ends = {f"{key}_{end}" for key in keys for end in ("low", "high")}
        headers = [key for key in keys if key not in ends]
        return headers, [[_readable(row, key) for key in headers] for row in self.rows]


def _readable(row: Row, key: str) -> str:
    value, low, high = row[key], row.get(f"{key}_low"), row.get(f"{key}_high")
    if not isinstance(value, float):
        return "-" if value is None else str(value)
    figure = f"{value:.1e}" if key.endswith("_p") and value < 0.01 else f"{value:z.3f}"
    return figure if low is None else f"{figure} ({low:z.2f} to {high:z.2f})"


@dataclass(frozen=True)
class Findings:
    tables: list[Table]
    plots: dict[str, str]  # SVG, by name
    notes: Sequence[str] = ()


class Study(Record):
    format: Literal[1] = 1
    name: StudyName
    pool: PoolUsed
    settings: dict[str, Any]
    tables: list[Table]
    notes: list[str]
    plots: dict[str, str] = Field(exclude=True, repr=False)
    versions: dict[str, str] = Field(default_factory=package_versions)

    def table(self, name: str) -> list[Row]:
        """The rows of one table, ready for `pandas.DataFrame`."""
        return {table.name: table.rows for table in self.tables}[name]

    def save(self, folder: Path) -> None:
        """One JSON document, a CSV file per table and an SVG file per plot."""
        files = {f"{self.name}.{table.name}.csv": as_csv(table) for table in self.tables}
        for name, svg in self.plots.items():
            files[f"{self.name}.{re.sub(r'[^a-z0-9.]+', '-', name.lower())}.svg"] = svg
        files[f"{self.name}.json"] = json.dumps(self.model_dump(mode="json"), indent=1, allow_nan=False)
        for name, content in files.items():
            write_atomically(folder / name, content.encode(errors="backslashreplace"))

    def _repr_html_(self) -> str:
        parts: list[str] = []
        for table in self.tables:
            if not table.detail:
                headers, rows = table.for_reading()
                lines = [[element("th", header) for header in headers]]
                lines += [[element("td", cell) for cell in row] for row in rows]
                parts.append(element("table", element("caption", table.title), *(element("tr", *r) for r in lines)))
        return "".join([*parts, *(element("p", note) for note in self.notes), *self.plots.values()])


def as_csv(table: Table) -> str:
    text = io.StringIO()
    text.write("\ufeff")  # without the mark, Excel does not read UTF-8
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(table.rows[0])
    writer.writerows(map(_as_text, row.values()) for row in table.rows)
    return text.getvalue()


def _as_text(cell: Cell) -> Cell:
    """Even in quotes, a spreadsheet runs =A1 as a formula, and turns 007 into a number and 1-2 into a date."""
    return f"'{cell}" if isinstance(cell, str) and cell and not cell[0].isalpha() else cell


def with_interval(name: str, value: float | None, interval: Interval | None) -> Row:
    low, high = interval or (None, None)
    return {name: value, f"{name}_low": low, f"{name}_high": high}


def figures_of(found: Separation) -> Row:
    return {
        "clean": found.clean,
        "backdoored": found.backdoored,
        **with_interval("j", found.j, found.j_interval),
        "fpr": found.fpr,
        "fnr": found.fnr,
        **with_interval("auroc", found.auroc, found.auroc_interval),
    }


def youden_bars(values: Mapping[str, float | None], title: str) -> str:
    bars = [Bar(label, value, shown=f"{value:z.2f}") for label, value in values.items() if value is not None]
    return bar_chart(bars, title, limits=(min([0, *(bar.value for bar in bars)]), 1))
