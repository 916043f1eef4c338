"""What other processes take over from the driver, and what they leave of its exit code."""

import os
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import pytest

from mysteryshop.runtime import cluster

DRIVER = """
import os
from mysteryshop.runtime import processes

processes.submit(0, os.getpid).result()
os.chdir("inner")
print(processes.submit(0, os.getcwd).result(), "PYTHONSAFEPATH" in os.environ)
processes.stop()
"""

ABANDONING = """
import os, time
from mysteryshop.runtime import processes

processes.submit(0, exec, f"import os; os.getppid = lambda: {os.getpid()}").result()
processes.submit(0, time.sleep, 60)
print("started", flush=True)
time.sleep(60)
"""

# The scan ends as Ray ends its driver, or with a result.
COMMAND = """
import os, signal, types
import mysteryshop
from mysteryshop.cli import main, scan

scan.working, scan.present_with_report = __import__("contextlib").nullcontext, print
result = lambda code: types.SimpleNamespace(models=[], exit_code=code)
mysteryshop.scan = lambda *_, **__: {ending}
main()
"""


def test_workers_follow_the_current_folder_but_import_nothing_from_it(tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "joblib.py").write_text("open('ran', 'w')")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONSAFEPATH"}
    command = [sys.executable, "-P", "-c", DRIVER]  # like an installed command, it has no such folder on its path
    driver = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
    assert not (tmp_path / "ran").exists()
    assert driver.stdout.strip() == f"{tmp_path.resolve() / 'inner'} False", driver.stderr


def test_workers_end_with_a_killed_driver_though_their_parent_id_stays_as_on_windows():
    with subprocess.Popen([sys.executable, "-c", ABANDONING], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as driver:
        assert driver.stdout.readline()
        driver.kill()
        driver.communicate(timeout=30)  # a worker holds the driver's standard error open for as long as it lives


def test_ray_is_not_told_the_current_folder_and_uploads_none_under_uv(monkeypatch, tmp_path):
    monkeypatch.setenv(cluster._FINDS_OWN_ADDRESS, "0")
    additions = pytest.importorskip("ray._private.worker")._maybe_modify_runtime_env  # as `ray.init` calls it
    launch = ["uv", "run", "--no-project", "mysteryshop"]
    monkeypatch.setattr("ray._private.runtime_env.uv_runtime_env_hook._get_uv_run_cmdline", lambda: launch)
    assert "working_dir" in additions(None, False)
    seen = []
    ray = SimpleNamespace(is_initialized=bool, init=lambda *_, **__: seen.extend([Path.cwd(), additions(None, False)]))
    monkeypatch.setattr(cluster, "_import_ray", lambda: ray)
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as head:
        cluster._connect(f"127.0.0.1:{head.getsockname()[1]}")
    assert (seen, Path.cwd()) == ([Path(sysconfig.get_path("stdlib")).resolve(), None], tmp_path.resolve())


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(
    ("ending", "code"),
    [("os._exit(1)", 2), ("os.kill(os.getpid(), signal.SIGKILL)", 2), ("result(1)", 1), ("result(0)", 0)],
)
def test_with_ray_only_a_finished_scan_exits_0_or_1(ending, code):
    command = [
        sys.executable,
        "-c",
        COMMAND.format(ending=ending),
        "scan",
        "a.pt",
        "--task=t.toml",
        "--ray=127.0.0.1:1",
    ]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (ended.returncode, "cut short" in ended.stderr) == (code, code == 2), ended.stderr
