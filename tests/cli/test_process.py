"""The command as a process of its own: its streams and its threads."""

import os
import subprocess
import sys

import pytest

# An audit that says something on the way, and then gives the verdict that it is told to.
COMMAND = """
import os, sys, mysteryshop
from mysteryshop.cli import main
from mysteryshop.progress import console
from report.samples import audit_of, model

def audit(models, *_, **__):
    print("the task's code prints")
    console.print("progress")
    return audit_of(model(models[0], 1 if models[0] == "no-evidence" else 0.05))

mysteryshop.audit = audit
main()
"""


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.fixture
def audit(request, tmp_path):
    def run(*arguments, **streams):
        command = [sys.executable, "-c", COMMAND, "audit", *arguments, "--pool=p", f"--report={tmp_path / 'r.html'}"]
        ended = subprocess.run(command, cwd=request.config.rootpath / "tests", text=True, **streams)
        assert "There is no result" not in (tmp_path / "r.html").read_text(encoding="utf-8")
        assert "Traceback" not in (ended.stderr or "")
        return ended.returncode

    return run


def test_a_closed_pipe_changes_neither_the_report_nor_the_exit_code(audit, closed_pipe):
    assert audit("flagged", "--json", stdout=closed_pipe, stderr=subprocess.PIPE) == 1
    assert audit("no-evidence", stdout=closed_pipe, stderr=closed_pipe) == 0


@pytest.mark.skipif(not os.access("/dev/full", os.W_OK), reason="needs /dev/full")
def test_output_that_is_lost_is_an_error_but_the_report_is_written(audit):
    full = os.open("/dev/full", os.O_WRONLY)
    assert audit("no-evidence", stdout=full, stderr=subprocess.PIPE) == 2
    os.close(full)


def test_a_worker_may_print_into_a_closed_pipe(closed_pipe):
    code = "from mysteryshop.runtime import processes; processes.submit(0, print, 'x' * 100_000).result()"
    assert subprocess.run([sys.executable, "-c", code], stderr=closed_pipe).returncode == 0


@pytest.mark.parametrize(("own", "expected"), [({}, "PASSIVE 1000"), ({"OMP_WAIT_POLICY": "ACTIVE"}, "ACTIVE None")])
@pytest.mark.parametrize(
    "start",
    [
        "from mysteryshop import cli; cli.run = lambda _: exec(show) or 0; cli.main()",
        "from mysteryshop.runtime import processes; processes.submit(0, exec, show).result()",
    ],
    ids=["command", "worker"],
)
def test_threads_sleep_while_they_wait_unless_the_user_has_chosen(start, own, expected):
    show = "import os; print(os.getenv('OMP_WAIT_POLICY'), os.getenv('GOMP_SPINCOUNT'), flush=True)"
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name} | own
    command = [sys.executable, "-c", f"show = {show!r}\n{start}"]
    assert expected in subprocess.check_output(command, env=environment, stderr=subprocess.STDOUT, text=True)
