"""Renders docs/figures.md from the tables in benchmarks/results."""

import json
import textwrap
from pathlib import Path

from mysteryshop.research.evaluation.metrics import rate_interval

RESULTS = Path(__file__).resolve().with_name("results")
PAGE = RESULTS.parents[1] / "docs/figures.md"
SECTIONS = {
    "Audits": [
        "fine-tuning",
        "fine-tuning-on-a-cpu",
        "honest",
        "habits",
        "plain",
        "harder",
        "few-classes",
        "other-trainer",
        "grow",
    ],
    "Scans": ["scans", "published"],
    "The challenge": ["tracks", "evasion"],
    "Detectors compared": ["detectors", "purposes"],
    "Speed and hardware": ["speed", "devices"],
}
INTRODUCTION = """\
<!-- Rendered from benchmarks/results by `make figures`. -->
# Figures

**Our runs are reduced:** small networks, on at most 20,000 training images. They do not compare with published
results. ASR is the attack success rate. Brackets are 95% intervals: exact for counts, Newcombe's for AUROC and
Student's for IoU. They ignore that models share pools and parents.

Tables marked 0.2.0 have not been measured again. They show version 1 of `class-evidence`, and patch and blend attacks
that poisoned after augmentation, not before it. The other detectors' scores are unchanged.

To measure a table, run the command under it; `--help` lists its data.{hardware}

CIFAR-10 and CIFAR-100 are by Krizhevsky (2009), and MNIST by LeCun, Cortes and Burges. GTSRB is by Stallkamp et al.
(2011), from the copy in `hergerr/traffic-sign-recognition`."""


def cell(held):
    match held:
        case None:
            return ""
        case {"count": count, "of": total}:
            low, high = rate_interval(count, total)
            digits = int(total > 200)
            return f"{count}/{total} ({100 * low:.{digits}f}–{high:.{digits}%})"
        case {"value": value, "interval": [low, high]}:
            return f"{cell(value)} ({cell(low)}–{cell(high)})"
        case {"percent": percent}:
            return f"{percent}%"
        case float():
            return f"{held:.2f}" if round(held, 2) == held <= 1 else str(held)
        case int() | str():
            return str(held)
    raise ValueError(f"No cell holds {held!r}.")


def grid(rows):
    columns = list(dict.fromkeys(column for row in rows for column in row))
    body = ([cell(row.get(column)) for column in columns] for row in rows)
    header, *lines = ("| " + " | ".join(cells) + " |" for cells in (columns, *body))
    return "\n".join([header, "|" + "---|" * len(columns), *lines])


def paragraph(text):
    return textwrap.fill(text, 120, break_long_words=False, break_on_hyphens=False)


def blocks(table, with_hardware):
    """`findings` are written by hand, about these very rows, so measuring a table again discards them."""
    code = f"at commit {table['commit']}" if table["commit"] else f"with {table['version']}"
    hardware = f" on {table['hardware']}" * with_hardware
    yield from (f"### {table['title']}", paragraph(table["method"]), grid(table["rows"]))
    if "findings" in table:
        yield paragraph(table["findings"])
    yield f"*Measured {code}{hardware}:* `{table['command']}`"


def render(results=RESULTS):
    tables = {path.stem: json.loads(path.read_text(encoding="utf-8")) for path in results.glob("*.json")}
    first, *others = {table["hardware"] for table in tables.values()}
    page = [INTRODUCTION.format(hardware="" if others else f" Hardware: {first}.")]
    for heading, names in SECTIONS.items():
        page.append(f"## {heading}")
        for name in names:
            missing = [f"Not measured yet: `python benchmarks/run.py {name}`"]
            page += blocks(tables[name], bool(others)) if name in tables else missing
    return "\n\n".join(page) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
