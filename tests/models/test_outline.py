"""What an architecture takes from outside its code: a change is noticed, and an order carries the files."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from tiny import edit

from mysteryshop import build_pool, load_task, open_pool, write_order
from mysteryshop.errors import PoolError, TaskError
from mysteryshop.models.architectures import source_files

NETWORK = """
import json, os, pathlib
import numpy as np, torch
from torch import nn

HERE = pathlib.Path(__file__).parent
SETTINGS = {}
DRAWN_AT_IMPORT = torch.rand(4)


class Network(nn.Sequential):
    def forward(self, images):
        return nn.functional.dropout(super().forward(images), SETTINGS["late"], self.training)


def build():
    SETTINGS.update(json.loads((HERE / "settings.json").read_text()))
    rate = float(os.environ.get("RATE", SETTINGS["rate"]))
    network = Network(nn.Flatten(), nn.Linear(192, 8), nn.Dropout(rate), nn.Linear(8, 4))
    network[1].weight.data = torch.from_numpy(np.load(HERE / "start.npy"))
    network[1].requires_grad_(not SETTINGS["frozen"])
    network.register_buffer("table", torch.linspace(0, 9, 5000).sin() * (1 + float(os.environ.get("ROUNDING", 0))))
    network.register_buffer("drawn", DRAWN_AT_IMPORT.clone())
    network.home, network.threads = str(HERE), torch.get_num_threads()
    return network
"""


def save_start(folder, seed):
    np.save(folder / "start.npy", np.random.default_rng(seed).normal(0, 0.05, (8, 192)).astype(np.float32))


@pytest.fixture
def project(task_file):
    folder = task_file.parent
    (folder / "network.py").write_text(NETWORK)
    (folder / "settings.json").write_text(json.dumps({"rate": 0.1, "late": 0.02, "frozen": False}))
    save_start(folder, 0)
    return folder


@pytest.mark.parametrize(
    "change",
    [
        lambda folder, _: edit(folder / "settings.json", "0.1", "0.2"),
        lambda folder, _: edit(folder / "settings.json", "0.02", "0.03"),
        lambda folder, _: edit(folder / "settings.json", "false", "true"),
        lambda folder, _: save_start(folder, 1),
        lambda _, monkeypatch: monkeypatch.setenv("RATE", "0.3"),
    ],
    ids=["dropout", "functional dropout", "frozen layer", "loaded weights", "environment"],
)
def test_a_change_that_affects_only_training_is_noticed(change, project, monkeypatch):
    build_pool(project / "task.toml", project / "pool", clean=1, backdoored=0, workers=1, device="cpu")
    assert open_pool(project / "pool").task
    change(project, monkeypatch)
    with pytest.raises(PoolError, match=r"The network .* changed"):
        assert open_pool(project / "pool").task


def test_another_place_process_thread_count_and_rounding_change_nothing(project):
    identity = load_task(project / "task.toml").identity
    moved = project.rename(project.with_name("moved"))
    edit(moved / "settings.json", ", ", ",\n")
    code = "import json, mysteryshop; print(json.dumps(mysteryshop.load_task('task.toml').identity))"
    environment = os.environ | {"OMP_NUM_THREADS": "2", "ROUNDING": "2e-7"}
    assert json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=moved, env=environment)) == identity


def test_draws_do_not_count_even_if_the_constructor_seeds_them(project, monkeypatch):
    edit(project / "network.py", "def build():", "def build():\n    torch.manual_seed(42)")
    identity = load_task(project / "task.toml").identity
    monkeypatch.setattr(torch.nn.init, "kaiming_uniform_", lambda tensor, **_: torch.nn.init.normal_(tensor))
    assert load_task(project / "task.toml").identity == identity


def test_an_order_and_a_cluster_get_the_files_that_the_architecture_opens(project, tmp_path):
    (project / "notes.json").write_text("{}")
    order = write_order(project / "task.toml", tmp_path / "job", allow=["start.npy"])
    assert {"settings.json", "start.npy"} <= set(order.files)
    assert {path.name for path in source_files(project / "network.py")} == {"network.py", "settings.json", "start.npy"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("np.load(HERE / 'images.npz').close()", r"images\.npz, which must stay with you"),
        ("(HERE.parent / 'above.txt').read_text()", r"more than the order can carry.*above\.txt"),
        ("import safetensors.torch as s; s.load_file(HERE / 'w.safetensors')", r"can carry.*w\.safetensors"),
        ("os.environ['RATE'] = '0.5' if (HERE / 'w.safetensors').exists() else '0.1'", "builds another network"),
    ],
)
def test_an_order_is_refused_if_the_architecture_needs_what_it_cannot_carry(line, message, project, monkeypatch):
    monkeypatch.setenv("RATE", "0.1")
    (project.parent / "above.txt").touch()
    save_file({}, project / "w.safetensors")
    edit(project / "network.py", "def build():", f"def build():\n    {line}")
    with pytest.raises(TaskError, match=message):
        write_order(project / "task.toml", project / "job", allow=["start.npy"])
    assert not (project / "job").exists()


@pytest.mark.parametrize("name", ["held-back.npz", ".env", "held-back.csv"])
def test_a_hidden_file_or_one_of_data_is_sent_only_if_allowed(name, project):
    contents = {".env": b"TOKEN=1", "held-back.csv": b"0," * 2**20}
    (project / name).write_bytes(contents.get(name) or (project / "images.npz").read_bytes())
    edit(project / "network.py", "def build():", f"def build():\n    (HERE / {name!r}).read_bytes()")
    with pytest.raises(TaskError, match=f"--allow '{name}'"):
        write_order(project / "task.toml", project / "job", allow=["start.npy"])
