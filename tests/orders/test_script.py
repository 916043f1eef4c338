"""An order's script trains exactly as a pool does."""

import json
import re
import runpy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from orders.samples import NETWORK, contents, random_pixels, run_script, save_images, write_task
from safetensors.torch import load_file, save_file

from mysteryshop import build_pool, load_task, write_order
from mysteryshop.models.architectures import BUILT_IN, build_network
from mysteryshop.pools.members import read_weights

ENDS_IN_SOFTMAX = """\
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.drop, self.head = nn.Conv2d(3, 4, 3), nn.Dropout(0.2), nn.LazyLinear(3)

    def forward(self, x):
        return {"out": self.head(self.drop(self.conv(x).view(len(x), -1))).softmax(1)}

def binary():
    return nn.Sequential(nn.Flatten(), nn.Linear(240, 1), nn.Sigmoid())
"""


def assert_same(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


def assert_trains_as_the_pool(task, tmp_path):
    pool = build_pool(task, tmp_path / "pool", clean=1, backdoored=0, seed=0, workers=1, device="cpu")
    [member] = pool.members
    order = write_order(task, tmp_path / "job")
    weights = run_script(tmp_path / "job", "--seed", member.seed, "--device", "cpu", name=order.script)
    assert_same(weights, read_weights(pool.members_folder, member))


@pytest.mark.parametrize(
    "settings",
    [
        {"channels": 1},
        {"model": "mean = [0.4, 0.5, 0.6]\nstd = 0.25", "recipe": "[recipe.adversarial]\nepsilon = 0.03\nsteps = 2"},
        {"architecture": "net.py:Net", "recipe": "[recipe.adversarial]\nepsilon = 0.03"},
        {"architecture": "net.py:binary", "classes": ("cat", "dog")},
        {"recipe": 'precision = "bfloat16"'},
        {"recipe": 'precision = "float16"'},
    ],
    ids=["grey", "normalised PGD", "softmax, dropout and a lazy layer", "one output", "bfloat16", "float16"],
)
def test_equal_seeds_give_the_pools_weights(tmp_path, settings):
    (tmp_path / "net.py").write_text(ENDS_IN_SOFTMAX)
    assert_trains_as_the_pool(write_task(tmp_path, **settings), tmp_path)


def test_a_margin_validation_and_extra_images_give_the_pools_weights(tmp_path):
    task = write_task(tmp_path, recipe="validation = 0.2\nextra_share = 0.4")
    np.savez(tmp_path / "more.npz", x=random_pixels(6, 7), y=np.arange(6) % 2)
    task.write_text(task.read_text().replace("[model]", 'extra = "more.npz"\nsize = [4, 6]\nresize = 8\n[model]'))
    assert_trains_as_the_pool(task, tmp_path)


def test_fine_tuning_ships_the_start_but_no_new_last_layer(tmp_path):
    start = build_network("small-cnn", (3, 8, 10), 7, tmp_path).state_dict()
    save_file(start, tmp_path / "start.safetensors", metadata={"made for": "an audit"})
    assert_trains_as_the_pool(write_task(tmp_path, model='start_from = "start.safetensors"'), tmp_path)
    shipped = tmp_path / "job" / "pretrained.safetensors"
    assert_same(load_file(shipped), {name: value for name, value in start.items() if not name.startswith("head.")})
    assert b"audit" not in shipped.read_bytes()


@pytest.mark.parametrize("entry", ["train.py", "my net.v2.py", "audit_model.py"])
def test_own_code_travels_with_what_it_imports(tmp_path, entry):
    (tmp_path / "parts").mkdir()
    (tmp_path / entry).write_text("from . import model\nfrom parts.body import build as main\n")
    (tmp_path / "model.py").write_text("")
    (tmp_path / "parts" / "body.py").write_text("from ..layers import build\n")
    (tmp_path / "layers.py").write_text(NETWORK)
    (tmp_path / "unused.py").write_text("")
    assert_trains_as_the_pool(write_task(tmp_path, f"{entry}:main"), tmp_path)
    assert not (tmp_path / "job" / "unused.py").exists()


def assert_builds_the_tasks_network(task, tmp_path):
    write_order(task, tmp_path / "job")
    build = runpy.run_path(str(tmp_path / "job" / "model.py"))["build_model"]
    torch.manual_seed(0)
    network = build()
    images = torch.rand(2, *task.data.shape)
    assert_same(network.state_dict(), task.template.state_dict())
    torch.testing.assert_close(network.eval()(images), task.untrained(0).network.eval()(images), atol=1e-4, rtol=1e-4)
    code = b"\n".join(content for name, content in contents(tmp_path / "job").items() if not name.endswith(".png"))
    assert not re.search(rb"mystery|trojan|challenge|TaskError|" + re.escape(bytes(tmp_path)), code, re.IGNORECASE)


@pytest.mark.parametrize("name", [name for name in BUILT_IN if name != "wide-resnet-28-10"])  # 40-2 has its code
def test_each_built_in_stands_alone(tmp_path, name):
    assert_builds_the_tasks_network(load_task(write_task(tmp_path, name)), tmp_path)


@pytest.mark.parametrize("name", ["timm:test_resnet", "torchvision:shufflenet_v2_x0_5", "transformers:"])
def test_library_networks_stand_alone(tmp_path, name):
    library = pytest.importorskip(name.partition(":")[0])
    if name == "transformers:":
        library.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1]).save_pretrained(tmp_path / "for audit")
        name += str(tmp_path / "for audit")
    assert_builds_the_tasks_network(load_task(write_task(tmp_path, name)), tmp_path)
    assert f"{library.__name__}==" in (tmp_path / "job" / "requirements.txt").read_text()


def test_added_images_of_any_size_join_their_class(tmp_path):
    write_order(write_task(tmp_path), tmp_path / "job")
    save_images(tmp_path / "job" / "images" / "1_dog" / "more", random_pixels(4, shape=(20, 20)))
    (tmp_path / "job" / "images" / "1_dog" / "._0.png").write_text("left by macOS")
    config = json.loads(
        (tmp_path / "job" / "config.json").read_text(), object_hook=lambda keys: SimpleNamespace(**keys)
    )
    pixels, labels = runpy.run_path(str(tmp_path / "job" / "train.py"))["load_images"](config)
    assert pixels.shape == (30, 8, 10, 3)
    assert labels.bincount().tolist() == [9, 13, 8]


def test_without_a_seed_each_run_differs(tmp_path):
    write_order(write_task(tmp_path), tmp_path / "job")
    first = run_script(tmp_path / "job")["head.weight"].clone()
    assert not torch.equal(first, run_script(tmp_path / "job")["head.weight"])
