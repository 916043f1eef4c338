"""examples/ci-gate: the workflow's own command line, through the script to `scan`."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/ci-gate"
(STEP,) = re.findall(r"run: (sh .*)", (EXAMPLE / "workflow.yml").read_text())

pytestmark = pytest.mark.skipif(not shutil.which("sh"), reason="needs a POSIX shell")


@pytest.fixture
def gate(task_file, tmp_path, monkeypatch):
    """Runs the step against a `mysteryshop` that prints its arguments and then ends as told."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(EXAMPLE / "gate.sh", task_file.parent.rename("gate"))
    Path("models").mkdir()

    def run(ending):
        Path("mysteryshop").write_text(f'#!/bin/sh\nprintf "%s\\n" "$@"\n{ending}\n')
        Path("mysteryshop").chmod(0o755)
        path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
        return subprocess.run(["sh", "-ec", STEP], env={"PATH": path}, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(
    ("ending", "code", "told"),
    [
        ("exit 0", 0, "Passed"),
        ("exit 1", 1, "flagged"),
        ("exit 2", 2, "did not finish"),
        ("exit 3", 3, "inconclusive"),
        ("kill -9 $$", 137, "did not finish"),
    ],
)
def test_only_no_evidence_passes(gate, ending, code, told):
    done = gate(ending)
    assert (done.returncode, told in done.stderr, "Passed" in done.stderr) == (code, True, code == 0)


def test_the_workflow_scans_every_model_and_fails_without_one(gate, cli, honest, deliver):
    def scanned():
        return cli(*gate("exit 0").stdout.splitlines())

    assert STEP in (ROOT / "docs/model.md").read_text(encoding="utf-8")
    assert scanned().code == 2
    deliver(honest[0]).rename("models/an honest one.safetensors")
    assert scanned().code == 0
    Path("models/truncated.pt").touch()
    assert scanned().code == 2
    assert "an honest one" in Path("scan.html").read_text(encoding="utf-8")
