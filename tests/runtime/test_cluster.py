"""A real Ray cluster of two nodes, whose workers are barred from the driver's files."""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
from tiny import ARCHITECTURE, digests, edit
from watching import running, wait_until

from mysteryshop import build_pool, evaluate, open_pool, scan
from mysteryshop.models.checkpoints import write_checkpoint

needs_ray = pytest.mark.skipif(not find_spec("ray"), reason="needs the extra 'ray'")

# Every Python process of the cluster runs this first.
BARRIER = """
import sys


def bar(event, arguments):
    if event in ("open", "os.listdir", "os.scandir") and str(arguments[0]).startswith({folder!r}):
        raise PermissionError(f"barred from {{arguments[0]}}")


sys.addaudithook(bar)
"""

# While the file `stall` exists, each worker finishes one training run and stalls in its second.
STALLING = """
import os, pathlib, time
from layers import build

signals, trained = pathlib.Path({signals!r}), []


def stall(network, inputs):
    if "ON_A_NODE" in os.environ and network.training and network not in trained and (signals / "stall").exists():
        import ray

        trained.append(network)
        print("training", flush=True)
        (signals / f"{{ray.get_runtime_context().get_node_id()}}.node").touch()
        while (signals / f"{{os.getpid()}}.trained").exists():
            (signals / f"{{os.getpid()}}.stalled").touch()
            time.sleep(0.1)
        (signals / f"{{os.getpid()}}.trained").touch()


def stalling():
    network = build()
    network.register_forward_pre_hook(stall)
    return network
"""

PLUG_IN = """
import os
from mysteryshop import DETECTORS
from mysteryshop.detectors.base import Evidence
from mysteryshop.detectors.standalone import Standalone


@DETECTORS.register
class Where(Standalone):
    name, paper, needs = "where", "None", ("outputs",)
    threshold: float = 1e9

    def examine(self, model, context):
        assert DETECTORS.kind("where")
        return Evidence(float(os.getpid()))
"""

# A user's script: it has no `__main__` guard, and a lambda that calls a module beside it.
SCRIPT = """
import dataclasses, json, os, pathlib, sys
import layers, mysteryshop
from mysteryshop.cli import run
from mysteryshop.runtime import cluster
from mysteryshop.runtime.placement import open_workers

address, *models = sys.argv[1:]


def command(name, *arguments):
    with open(f"{name}.out", "w") as sys.stdout, open(f"{name}.err", "w") as sys.stderr:
        code = run([*arguments, "--ray", address, "--json"])
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    told[name] = code, pathlib.Path(f"{name}.out").read_text(), pathlib.Path(f"{name}.err").read_text()


told = {"pid": os.getpid()}
command("build", "pool", "build", "task.toml", "--out", "pool", "--clean", "6", "--backdoored", "2")
command("scan", "scan", *models, "--task", "task.toml")
command("evaluate", "evaluate", "pool", "--detector", "model-distance", "--detector", "where")
command("no-gpu", "scan", *models, "--task", "task.toml", "--device", "cuda")

task = dataclasses.replace(mysteryshop.load_task("task.toml"), architecture=lambda: layers.build())
mysteryshop.build_pool(task, "from-python", clean=2, backdoored=0, seed=0, ray=address)
try:
    list(open_workers(task, None, address, None).run(lambda path, _: path.read_text(), [task.path], 1))
except PermissionError as error:
    told["peek"] = str(error)

cluster.package_digest = lambda: "another version"
command("other-version", "scan", *models, "--task", "task.toml")
print(json.dumps(told))
"""


def written(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("members/[!.]*.json")}


@pytest.fixture
def cluster(tmp_path_factory):
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as name:  # short, for its sockets
        folder = Path(name)
        environment = {key: value for key, value in os.environ.items() if not key.startswith("RAY_")} | {
            "OMP_NUM_THREADS": "1",
            "RAY_TMPDIR": name,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps every process on loopback, whoever imports Ray first
        }
        (folder / "site").mkdir()
        (folder / "site" / "sitecustomize.py").write_text(BARRIER.format(folder=str(tmp_path_factory.getbasetemp())))
        for_nodes = environment | {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(folder / "site"), os.environ.get("PYTHONPATH")])),
            "TMPDIR": name,
            "ON_A_NODE": "1",
            "RAY_memory_monitor_refresh_ms": "0",  # other tests' memory is no reason to kill a worker
            "RAY_health_check_failure_threshold": "100",  # nor is their load a reason to give a node up
            "RAY_worker_register_timeout_seconds": "300",
        }
        address = folder / "address"
        command = [sys.executable, Path(__file__).with_name("loopback_cluster.py"), address]
        with subprocess.Popen(command, stdin=subprocess.PIPE, env=for_nodes, cwd=folder) as nodes:
            wait_until(lambda: nodes.poll() is not None or (address.exists() and address.read_text()), seconds=300)
            assert address.read_text().startswith("127.0.0.1:")
            yield SimpleNamespace(address=address.read_text().strip(), environment=environment, folder=folder)


def kill_a_worker_and_then_the_driver(cluster, project):
    def reached(stalled, members):
        counts = len(list(cluster.folder.glob("*.stalled"))), len(written(project / "pool"))
        assert driver.poll() is None
        return counts[0] >= stalled and counts[1] >= members

    (cluster.folder / "stall").touch()
    options = ["--out", "pool", "--clean", "6", "--backdoored", "2", "--seed", "0", "--ray", cluster.address]
    command = [sys.executable, "-m", "mysteryshop", "pool", "build", "task.toml", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=cluster.environment, cwd=project) as driver:
        try:
            wait_until(lambda: reached(stalled=2, members=2), seconds=300)
            assert len(list(cluster.folder.glob("*.node"))) == 2
            os.kill(int(next(cluster.folder.glob("*.stalled")).stem), signal.SIGKILL)
            wait_until(lambda: reached(stalled=3, members=3), seconds=300)  # another worker has taken its job over
        finally:
            driver.kill()
        assert driver.stdout.read() == b""
    wait_until(lambda: not any(running(path.stem) for path in cluster.folder.glob("*.stalled")), seconds=300)
    (cluster.folder / "stall").unlink()


# One test, so that the cluster starts once however the suite is split among processes.
@needs_ray
@pytest.mark.skipif(sys.platform != "linux", reason="watches the workers through /proc")
def test_a_cluster_survives_kills_and_gives_the_local_results(cluster, task_file, honest, deliver, monkeypatch):
    project = task_file.parent
    (project / "layers.py").write_text(ARCHITECTURE)
    (project / "network.py").write_text(STALLING.format(signals=str(cluster.folder)))
    write_checkpoint(project / "start.safetensors", honest[0])
    edit(task_file, ':build"', ':stalling"\nstart_from = "start.safetensors"')
    (project / "plug_in.py").write_text(PLUG_IN)
    (project / "script.py").write_text(SCRIPT)
    (project / "broken.pt").write_text("not a model")
    models = [str(deliver(honest[1])), str(project / "broken.pt"), str(deliver(honest[2]))]

    kill_a_worker_and_then_the_driver(cluster, project)
    finished = written(project / "pool")
    assert 3 <= len(finished) < 8

    environment = cluster.environment | {"MYSTERYSHOP_PLUGINS": str(project / "plug_in.py")}
    command = [sys.executable, "script.py", cluster.address, *models]
    script = subprocess.run(command, env=environment, cwd=project, stdout=subprocess.PIPE, check=True, timeout=900)
    told = json.loads(script.stdout)
    assert "barred from" in told["peek"]

    local = build_pool(task_file, project / "local", clean=6, backdoored=2, seed=0, workers=1, device="cpu")
    assert told["build"][0] == 0, told["build"]
    assert finished.items() <= written(project / "pool").items()
    assert open_pool(project / "pool").members == local.members
    assert json.loads(told["build"][1])["fingerprint"] == local.fingerprint
    assert digests(open_pool(project / "from-python")).items() < digests(local).items()

    scanned = scan(models, task_file, workers=1, device="cpu").model_dump(mode="json")["models"]
    assert [model["verdict"] == "error" for model in scanned] == [False, True, False]
    assert json.loads(told["scan"][1])["models"] == scanned

    assert told["evaluate"][0] == 0, told["evaluate"]
    distance, where = json.loads(told["evaluate"][1])["detectors"]
    expected = evaluate(local, ["model-distance"], workers=1, device="cpu").model_dump(mode="json")["detectors"][0]
    assert distance | {"seconds": 0} == expected | {"seconds": 0}
    assert len(where["models"]) == 8
    assert told["pid"] not in {model["score"] for model in where["models"]}

    for name, message in {"other-version": "same version on every node", "no-gpu": "has no GPU"}.items():
        code, out, err = told[name]
        assert (code, out, message in err, "Traceback" in err) == (2, "", True, False), err


@pytest.mark.parametrize("address", ["local", "auto", "", "127.0.0.1", "127.0.0.1:99999", "ray://127.0.0.1:1"])
def test_only_a_host_and_port_is_an_address(address, task, cli, tmp_path):
    result = cli("pool", "build", task.path, "--out", tmp_path / "pool", "--ray", address)
    assert (result.code, "HOST:PORT" in result.err, (tmp_path / "pool").exists()) == (2, True, False)


@pytest.fixture
def dead_address():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


def test_a_missing_extra_is_named(pool, cli, monkeypatch, dead_address):
    monkeypatch.setitem(sys.modules, "ray", None)
    result = cli("evaluate", pool.path, "--ray", dead_address)
    assert (result.code, "the extra 'ray'" in result.err) == (2, True)


@needs_ray
def test_an_absent_cluster_is_explained(pool, cli, dead_address):
    result = cli("evaluate", pool.path, "--ray", dead_address)
    assert (result.code, "Cannot join the Ray cluster" in result.err) == (2, True)
