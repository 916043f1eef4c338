import csv
import io
import json
from typing import get_args
from xml.etree import ElementTree

import pytest

from mysteryshop import run_study
from mysteryshop.research.studies import StudyName
from mysteryshop.research.studies.results import Table, as_csv


def rows_in(text):
    return list(csv.DictReader(io.StringIO(text.removeprefix("\ufeff"), newline="")))


@pytest.mark.parametrize("name", [name for name in get_args(StudyName) if name != "inversion"])
def test_the_command_prints_its_tables_and_writes_them_with_plots(name, scored_pool, cli, tmp_path):
    options = {"health": [], "pool-size": ["--probes", "test", "--draws", 2]}.get(name, ["--probes", "test"])
    result = cli("study", name, scored_pool.path, "--out", tmp_path, *options)
    assert result.code == 0, result.err
    for table in json.loads((tmp_path / f"{name}.json").read_text())["tables"]:
        assert (table["title"] in result.out) != table["detail"]
        written = rows_in((tmp_path / f"{name}.{table['name']}.csv").read_text(encoding="utf-8"))
        for saved, row in zip(written, table["rows"], strict=True):
            assert {key: cell.lstrip("'") for key, cell in saved.items()} == {
                key: "" if cell is None else str(cell) for key, cell in row.items()
            }
    plots = [ElementTree.parse(path).getroot() for path in tmp_path.glob("*.svg")]
    assert plots
    assert all(len(plot) for plot in plots)


def test_json_is_all_that_is_printed(scored_pool, cli):
    document = json.loads(cli("study", "health", scored_pool.path, "--json", "--most", 1).out)
    assert (document["format"], document["settings"]["most"], len(document["tables"][0]["rows"])) == (1, 1, 4)


def test_text_stays_text_in_a_spreadsheet_and_numbers_stay_numbers():
    names = ["=1+1", "+A1", "-A1", "@SUM(A1)", "\t=A1", "007", "1-2", 'café, "au"\nlait']
    text = as_csv(Table(name="t", title="T", rows=[{"class": name, "j": -0.5} for name in names]))
    assert [row["class"] for row in rows_in(text)] == [f"'{name}" for name in names[:-1]] + names[-1:]
    assert text.count(",-0.5\r\n") == len(names)


def test_a_notebook_shows_names_as_text(scored_pool):
    study = run_study("health", scored_pool, most=1)
    hostile = study.model_copy(update={"tables": [Table(name="t", title="T", rows=[{"class": "<script>"}])]})
    assert "<td>&lt;script&gt;</td>" in hostile._repr_html_()
