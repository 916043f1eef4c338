"""docs/figures.md says what benchmarks/results holds."""

import json
import shutil
from importlib import import_module

import pytest
from shipping.pages import ROOT


@pytest.fixture
def figures(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return import_module("figures")


def test_the_page_is_up_to_date(figures):
    assert figures.PAGE.read_text(encoding="utf-8") == figures.render(), "Run `make figures`."


def test_every_result_has_a_benchmark_and_a_place(figures):
    benchmarks = set(import_module("run").TABLES)
    assert benchmarks == {name for names in figures.SECTIONS.values() for name in names}
    assert benchmarks >= {path.stem for path in figures.RESULTS.iterdir()}


def test_a_table_that_is_measured_again_says_so_and_loses_its_findings(figures, tmp_path, monkeypatch):
    run, cells = import_module("run"), import_module("cells")

    def evasion(_):
        """A title.

        A method.
        """
        yield {"Name": "one", "Rate": cells.rate([True] * 4 + [False] * 16)}
        yield {"Name": "two", "Area": cells.estimate(0.9, (0.6149, 1.0))}

    monkeypatch.setitem(run.TABLES, "evasion", evasion)
    monkeypatch.setattr(run, "provenance", lambda: {"version": "9.0", "commit": "abc1234", "hardware": "a laptop"})
    results = shutil.copytree(figures.RESULTS, tmp_path / "results")
    (results / "evasion.json").write_text(run.measure("evasion", None), encoding="utf-8")
    assert json.loads((results / "evasion.json").read_bytes())["rows"][0]["Rate"] == {"count": 4, "of": 20}
    assert (
        "### A title\n\nA method.\n\n| Name | Rate | Area |\n|---|---|---|\n"
        "| one | 4/20 (6–44%) |  |\n| two |  | 0.90 (0.61–1.00) |\n\n"
        "*Measured at commit abc1234 on a laptop:* `python benchmarks/run.py evasion`\n"
    ) in figures.render(results)
