"""What `run_study` takes and returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from mysteryshop.charts.markup import element
from mysteryshop.detectors.methods.model_distance import ProbeSet
from mysteryshop.records import Record
from mysteryshop.research.evaluation.metrics import Interval
from mysteryshop.research.evaluation.results import Separation
from mysteryshop.research.studies import StudyName
from mysteryshop.verdicts.results import PoolUsed, package_versions

Cell = str | int | float | None
Row = dict[str, Cell]

DRAWS, TEST_SHARE = 500, 0.3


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

    def _repr_html_(self) -> str:
        parts: list[str] = []
        for table in self.tables:
            if not table.detail:
                headers, rows = table.for_reading()
                lines = [[element("th", header) for header in headers]]
                lines += [[element("td", cell) for cell in row] for row in rows]
                parts.append(element("table", element("caption", table.title), *(element("tr", *r) for r in lines)))
        return "".join([*parts, *(element("p", note) for note in self.notes), *self.plots.values()])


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
