import ast
import inspect
import re
import sys
from pathlib import Path

import pytest
import torch

from mysteryshop.errors import TaskError
from mysteryshop.models.architectures import BUILT_IN, architecture_digest, build_network, source_files


def build(name, folder=Path(), shape=(3, 32, 32), classes=10):
    return build_network(name, shape, classes, folder)


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.parametrize("shape", [(1, 8, 8), (4, 70, 101), (3, 224, 224)])
def test_built_ins_take_any_images(name, shape):
    with torch.device("meta"), torch.no_grad():  # shapes without the arithmetic
        assert build(name, shape=shape, classes=7)(torch.rand(2, *shape)).shape == (2, 7)


@pytest.mark.parametrize("name", [name for name in BUILT_IN if name != "wide-resnet-28-10"])
def test_every_weight_of_a_built_in_takes_part(name):
    network = build(name, shape=(1, 9, 13))
    network(torch.rand(2, 1, 9, 13)).square().sum().backward()
    assert all(weight.grad is not None and weight.grad.isfinite().all() for weight in network.parameters())


@pytest.mark.parametrize(
    ("name", "shape", "weights", "tensor"),
    [
        ("resnet-18", (3, 32, 32), 11_173_962, "layer2.0.downsample.0.weight"),
        ("wide-resnet-28-10", (3, 32, 32), 36_479_194, "fc.weight"),
        ("wide-resnet-40-2", (3, 32, 32), 2_243_546, "block2.layer.0.convShortcut.weight"),
        ("challenge-mnist", (1, 28, 28), 227_338, "main.13.weight"),
        ("simple-vit", (3, 32, 32), 3_552_138, "transformer.layers.5.1.net.3.weight"),
    ],
)
def test_published_networks_have_their_sizes_and_names(name, shape, weights, tensor):
    with torch.device("meta"):
        network = build(name, shape=shape)
    assert sum(weight.numel() for weight in network.parameters()) == weights
    assert tensor in network.state_dict()


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_built_in_can_be_shipped_without_giving_the_test_away(name):
    source = inspect.getsource(inspect.getmodule(BUILT_IN[name]))
    assert not re.search("mystery|audit|backdoor|trojan|trigger|suspect|provider|challenge", source, re.IGNORECASE)
    imports = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom))
    roots = {(getattr(node, "module", None) or node.names[0].name).split(".")[0] for node in imports}
    assert roots - sys.stdlib_module_names == {"torch"}


NET = """
import torch
from layers import WIDTH
torch.manual_seed(5)
RUNS = []

def build():
    import parts.head
    RUNS.append(1)
    network = parts.head.make(WIDTH)
    network.runs = len(RUNS)
    return network
"""


def project(folder, width=2):
    (folder / "parts").mkdir(parents=True, exist_ok=True)
    (folder / "net.py").write_text(NET)
    (folder / "layers.py").write_text(f"WIDTH = {width}\n")
    (folder / "parts/head.py").write_text(
        "from . import sizes\nimport torch\nmake = lambda n: torch.nn.Linear(n, sizes.N)"
    )
    (folder / "parts/sizes.py").write_text("N = 3\n")
    return folder


def test_files_of_one_name_do_not_collide_and_leave_no_trace(tmp_path):
    search_path = list(sys.path)
    assert build("net.py:build", project(tmp_path / "a", 2)).in_features == 2
    assert build("b/net.py:build", project(tmp_path / "b", 5).parent).in_features == 5
    assert sys.path == search_path
    assert not {"net", "layers", "parts"} & sys.modules.keys()
    assert not list(tmp_path.rglob("__pycache__"))


def test_code_runs_once_for_each_content(tmp_path):
    project(tmp_path, 2)
    assert [build("net.py:build", tmp_path).runs for _ in range(2)] == [1, 2]
    edited = build("net.py:build", project(tmp_path, 3))  # the same size, within the same second
    assert (edited.in_features, edited.runs) == (3, 1)


@pytest.mark.parametrize("name", ["net.py:build", "small-cnn"])
def test_the_global_seed_alone_decides_the_weights(name, tmp_path):
    def first_weight(seed):
        torch.manual_seed(seed)
        return next(build(name, project(tmp_path)).parameters()).flatten()[0]

    assert first_weight(1) == first_weight(1) != first_weight(2)


def test_the_digest_follows_the_code_that_is_reached(tmp_path):
    original = architecture_digest("net.py:build", project(tmp_path / "a"))
    moved = project(tmp_path / "b")
    (moved / "net.py").write_bytes(f"# A note\n{NET}".replace("\n", "\r\n").encode())
    (moved / "unused.py").write_text("x = 1")
    assert architecture_digest("net.py:build", moved) == original
    assert architecture_digest("net.py:other", moved) != original
    assert {path.name for path in source_files(moved / "net.py")} == {"net.py", "layers.py", "head.py", "sizes.py"}
    (moved / "parts/sizes.py").write_text("N = 4\n")
    assert architecture_digest("net.py:build", moved) != original


def test_a_data_folder_does_not_hide_a_package_and_lazy_layers_get_their_size(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "my.net.py").write_text("from torch import nn\nbuild = lambda: nn.LazyConv2d(2, 1)")
    assert build("my.net.py:build", tmp_path).weight.shape == (2, 3, 1, 1)


@pytest.mark.parametrize(
    ("name", "code", "message"),
    [
        ("resnet18", "", "Did you mean 'resnet-18'"),
        ("net.py", "", "net.py:build"),
        ("other.py:build", "", "Cannot read"),
        ("net.py:build", "def (", "not valid Python"),
        ("net.py:build", "import no_such_module", "No module named 'no_such_module'"),
        ("net.py:build", "raise SystemExit(0)", "SystemExit"),
        ("net.py:biuld", "def build(): ...", "Did you mean 'build'"),
        ("net.py:build", "def build(classes): ...", "required positional"),
        ("net.py:build", "def build(): ...", "returns NoneType"),
    ],
)
def test_mistakes_are_explained(name, code, message, tmp_path):
    (tmp_path / "net.py").write_text(code)
    with pytest.raises(TaskError, match=message):
        build(name, tmp_path)


@pytest.mark.parametrize("library", ["timm", "torchvision", "transformers"])
def test_a_missing_extra_is_named(library, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(TaskError, match=rf"needs the extra '{library}'"):
        build(f"{library}:resnet18")
