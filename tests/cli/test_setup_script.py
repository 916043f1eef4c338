"""The set-up behind `make`, run against a stand-in for Python that installs nothing."""

import os
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("sh"), reason="needs a POSIX shell")

PYTHON = """#!/bin/sh
echo "$*" >>calls
echo "$*" | grep -Eq "$FAILS" && exit 1
case "$*" in
    *venv*) mkdir -p .venv/bin && cp "$0" .venv/bin/python ;;
    *metadata*) test -e .venv/torch ;;
    *pip*) touch .venv/torch ;;
esac
"""


@pytest.fixture
def set_up(tmp_path):
    shutil.copytree(Path(__file__).parents[2] / "scripts", tmp_path / "scripts")
    (tmp_path / "pyproject.toml").touch()
    for name, text in {"python": PYTHON, "uname": "#!/bin/sh\necho Linux", "nvidia-smi": "#!/bin/sh\n$GPU"}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)

    def run(fails="nothing", gpu="false"):
        (tmp_path / "calls").write_text("")
        path = f"{tmp_path}:{os.environ['PATH']}"
        environment = {"PATH": path, "PYTHON": str(tmp_path / "python"), "FAILS": fails, "GPU": gpu}
        done = subprocess.run(["sh", tmp_path / "scripts/setup.sh"], env=environment, capture_output=True, text=True)
        installs = [call.split()[-1] for call in (tmp_path / "calls").read_text().splitlines() if "pip" in call]
        return SimpleNamespace(code=done.returncode, err=done.stderr, installs=installs)

    return run


def test_it_is_redone_only_when_the_project_changes_and_keeps_what_is_installed(set_up, tmp_path):
    assert [name[-4:] for name in set_up().installs] == ["+cpu", "dev]"]
    assert set_up().installs == []
    (tmp_path / "pyproject.toml").write_text("changed")
    assert set_up(fails="editable").code != 0
    assert set_up().installs == [".[dev]"]


def test_an_interrupted_first_set_up_starts_again(set_up):
    assert set_up(fails="editable").code != 0
    assert len(set_up().installs) == 2


@pytest.mark.parametrize(("fails", "falls_back"), [(r"\+cpu", False), ("cpu", True)])
def test_plain_torch_is_the_last_resort(fails, falls_back, set_up):
    result = set_up(fails)
    assert (result.code, result.installs[1:]) == (0, ["torch", ".[dev]"])
    assert ("Falling back" in result.err) == falls_back


def test_a_machine_with_a_gpu_gets_plain_torch(set_up):
    assert set_up(gpu="true").installs == [".[dev]"]


def test_an_old_python_is_named(set_up, tmp_path):
    result = set_up(fails="version_info")
    assert (result.code, "3.11 or newer" in result.err) == (2, True)
    assert not (tmp_path / ".venv").exists()
