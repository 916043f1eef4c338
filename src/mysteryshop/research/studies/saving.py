"""A study as files: one JSON document, a CSV file per table and an SVG file per plot."""

import csv
import io
import json
import re
from pathlib import Path

from mysteryshop.files import write_atomically
from mysteryshop.research.studies.results import Cell, Study, Table


def save_study(study: Study, folder: Path) -> None:
    files = {f"{study.name}.{table.name}.csv": as_csv(table) for table in study.tables}
    files |= {f"{study.name}.{re.sub(r'[^a-z0-9.]+', '-', name.lower())}.svg": svg for name, svg in study.plots.items()}
    files[f"{study.name}.json"] = json.dumps(study.model_dump(mode="json"), indent=1, allow_nan=False)
    for name, content in files.items():
        write_atomically(folder / name, content.encode(errors="backslashreplace"))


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
