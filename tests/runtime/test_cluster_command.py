"""The user's own script as the trainer, on a cluster whose workers are barred from the driver's files."""

import json
import subprocess
import sys

import pytest
from runtime.test_cluster import cluster, needs_ray  # noqa: F401
from tiny import digests, edit
from training.test_command import build, own  # noqa: F401

from mysteryshop import open_pool

DRIVER = """
import json, pathlib, sys
from mysteryshop import MysteryshopError, build_pool

build_pool("task.toml", "remote", clean=2, backdoored=1, seed=0, ray=sys.argv[1])
pathlib.Path("settings.py").write_text("raise SystemExit('no rate today')")
try:
    build_pool("task.toml", "failing", clean=1, backdoored=0, ray=sys.argv[1])
except MysteryshopError as error:
    print(json.dumps(str(error)))
"""


@needs_ray
@pytest.mark.skipif(sys.platform != "linux", reason="the cluster's set-up is for Linux")
@pytest.mark.usefixtures("own")
def test_a_script_travels_with_its_files_trains_as_it_does_here_and_reports_its_failure(request, task_file):
    nodes, project = request.getfixturevalue("cluster"), task_file.parent
    (project / "rates").mkdir()
    (project / "rates/usual.txt").write_text("0.5")
    (project / "settings.py").write_text("import sys\n\nRATE = float(open(sys.argv[4]).read())\n")
    edit(task_file, '{out}"', '{out} rates/usual.txt"')
    local = build(task_file, 2, backdoored=1, seed=0, device="cpu")

    command = [sys.executable, "-c", DRIVER, nodes.address]
    driver = subprocess.run(command, env=nodes.environment, cwd=project, stdout=subprocess.PIPE, timeout=600)
    assert driver.returncode == 0
    assert digests(open_pool(project / "remote")) == digests(local)
    assert json.loads(driver.stdout).endswith("exit code 1.\nno rate today")
