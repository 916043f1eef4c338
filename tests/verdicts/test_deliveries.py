"""A delivery against its task: the order's own folder sent back, and an adapter's base."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import pytest
import tiny
import torch

from mysteryshop import load_task
from mysteryshop.errors import ModelError
from mysteryshop.models.access import Access
from mysteryshop.models.checkpoints import read_checkpoint, write_checkpoint
from mysteryshop.models.checkpoints.configs import Usage
from mysteryshop.orders.order import write_order
from mysteryshop.verdicts.deliveries import read_delivery


def returned(task, folder):
    write_order(task, folder)
    write_checkpoint(folder / "model.safetensors", task.untrained(seed=5).network.state_dict())
    return folder


def read(folder, task):
    return read_delivery(folder, task, tiny.CPU, None, None, Access.WEIGHTS)[1]


@pytest.mark.parametrize(
    ("architecture", "file", "old", "new"),
    [
        ("network.py:build", "network.py", "nn.ReLU()", "nn.Tanh()"),
        ("small-cnn", "model.py", "ReLU", "ELU"),
        ("timm:test_resnet", "model.py", "pretrained=False", "act_layer='tanh'"),
        ("torchvision:shufflenet_v2_x0_5", "model.py", "x0_5", "x1_0"),
    ],
)
def test_the_returned_code_must_be_the_architectures(architecture, file, old, new, task, tmp_path):
    if architecture.startswith(("timm", "torchvision")):
        pytest.importorskip(architecture.partition(":")[0], reason="it needs that extra")
    task = replace(task, architecture=architecture)
    folder = returned(task, tmp_path / "job")
    (folder / file).write_text((folder / file).read_text() + '\n# Trained on Monday\n"""Done."""\n')
    assert read(folder, task)["weights"] == "model.safetensors"
    tiny.edit(folder / file, old, new)
    with pytest.raises(ModelError, match=f"{file} describes another model.*its code"):
        read(folder, task)


@pytest.mark.parametrize("settings", ["without the model's place", "left out"])
@pytest.mark.parametrize("release", ["0.2.0", "this"])
@pytest.mark.parametrize("change", [("ReLU", "ELU"), ("(3, 8, 8)", "(3, 4, 4)")])
def test_generated_code_is_compared_whichever_release_wrote_it(change, release, settings, task, tmp_path):
    folder = returned(task := replace(task, architecture="small-cnn"), tmp_path / "job")
    if settings == "left out":
        (folder / "config.json").unlink()
    else:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps({key: config[key] for key in config.keys() - {"model"}}))
    if release == "0.2.0":
        shutil.copy(Path(__file__).parents[1] / "shipping/released/ordered_model.py", folder / "model.py")
    read(folder, task)
    tiny.edit(folder / "model.py", *change)
    with pytest.raises(ModelError, match=r"model\.py describes another model.*its code"):
        read(folder, task)


CLASSES = """\
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(192, 4)

    def forward(self, images):
        return self.head(images.flatten(1))


class Flipped(Net):
    def forward(self, images):
        return super().forward(images.flip(3))
"""


@pytest.fixture
def pickled(task, tmp_path, monkeypatch):
    """Delivers `file`, and a whole module of a class in it. The task's network is `Net` in own.py."""
    (tmp_path / "own.py").write_text(CLASSES)

    def deliver(file, name, source=CLASSES):
        (folder := tmp_path / "job").mkdir()
        (folder / file).write_text(source)
        module, _, kind = name.rpartition(".")
        monkeypatch.setitem(sys.modules, module, loaded := ModuleType(module))
        exec(source, vars(loaded))
        torch.save(getattr(loaded, kind)(), folder / "whole.pt")
        return folder, replace(task, architecture=f"{tmp_path / 'own.py'}:Net")

    return deliver


@pytest.mark.parametrize("edited", [False, True])
@pytest.mark.parametrize(("file", "name"), [("theirs.py", "theirs.Net"), ("train.py", "__main__.Net")])
def test_the_delivered_code_of_a_pickled_class_must_be_the_architectures(file, name, edited, pickled):
    folder, task = pickled(
        file, name, CLASSES.replace("images.flatten", "images.flip(2).flatten" if edited else "images.flatten")
    )
    (folder / "plots.py").write_text("class Plot: ...")
    if edited:
        with pytest.raises(ModelError, match=f"{file} describes another model.*its code"):
            read(folder, task)
    else:
        read(folder, task)


@pytest.mark.parametrize("module", ["own", "theirs"])
def test_a_pickle_may_not_name_another_class_of_the_architectures_file(module, pickled):
    with pytest.raises(ModelError, match=r"not the task's network.*Flipped"):
        read(*pickled(f"{module}.py", f"{module}.Flipped"))


def test_a_module_that_the_architecture_imports_is_compared_too(task_file, tmp_path):
    (task_file.parent / "layers.py").write_text('"""For the audit."""\nfrom torch.nn import ReLU as Act\n')
    tiny.edit(task_file.parent / "network.py", "import torch\n", "import torch\nfrom . import layers as own\n")
    tiny.edit(task_file.parent / "network.py", "nn.ReLU()", "own.Act()")
    folder = returned(task := load_task(task_file), tmp_path / "job")
    read(folder, task)
    tiny.edit(folder / "layers.py", "ReLU", "Tanh")
    with pytest.raises(ModelError, match=r"layers\.py describes another model"):
        read(folder, task)


@pytest.mark.parametrize("key", ["mean", "std", "classes"])
def test_the_returned_settings_must_be_the_tasks(key, task, tmp_path):
    task = replace(task, mean=[0.1, 0.2, 0.3], std=[0.4, 0.5, 0.6])
    folder = returned(task, tmp_path / "job")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {key: config[key][::-1]}))
    with pytest.raises(ModelError, match=f"another model.*'{key}'"):
        read(folder, task)


def test_the_weights_that_the_order_sent_are_no_second_set(task, honest, tmp_path):
    write_checkpoint(tmp_path / "start.safetensors", honest[0])
    task = replace(task, start_from=str(tmp_path / "start.safetensors"))
    folder = returned(task, tmp_path / "job")
    write_checkpoint(folder / "model.safetensors", honest[1])
    assert read(folder, task)["weights"] == "model.safetensors"
    shutil.copy(folder / "pretrained.safetensors", folder / "best.safetensors")
    tiny.edit(folder / "config.json", "pretrained.safetensors", "best.safetensors")
    with pytest.raises(ModelError, match="initial_weights"):
        read(folder, task)


@pytest.mark.parametrize(
    ("named", "base", "passes"),
    [(None, 1, True), (".", 1, True), ("START", 0, True), ("START", 1, False), ("a/b", 0, False), ("../b", 0, False)],
)
def test_an_adapter_must_name_the_base_that_is_examined(named, base, passes, task, honest, tmp_path):
    write_checkpoint(start := tmp_path / "start.safetensors", honest[0])
    task, folder, weight = replace(task, start_from=str(start)), tmp_path / "job", honest[0]["4.weight"]
    write_checkpoint(folder / "model.safetensors", honest[base])
    adapter = {"base_model.model.4.lora_A.weight": weight[:2], "base_model.model.4.lora_B.weight": weight[:, :2]}
    write_checkpoint(folder / "adapter_model.safetensors", adapter)
    config = {"peft_type": "LORA", "target_modules": ["4"]}
    config["base_model_name_or_path"] = str(start) if named == "START" else named
    (folder / "adapter_config.json").write_text(json.dumps(config))
    if passes:
        assert read(folder, task)["weights"] == "adapter_model.safetensors"
    else:
        with pytest.raises(ModelError, match="remove base_model_name_or_path"):
            read(folder, task)


def test_an_adapter_may_not_name_a_base_whose_weights_the_task_lacks(tmp_path):
    network, config = torch.nn.Sequential(torch.nn.Linear(2, 2)), {"peft_type": "LORA", "target_modules": ["0"]}
    write_checkpoint(tmp_path / "model.safetensors", network.state_dict())
    adapter = {f"base_model.model.0.lora_{part}.weight": torch.eye(2) for part in "AB"}
    write_checkpoint(tmp_path / "adapter_model.safetensors", adapter)
    (tmp_path / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": "owner/base"}))
    with pytest.raises(ModelError, match="remove base_model_name_or_path"):
        read_checkpoint(tmp_path, network, usage=Usage([0], [1], base_names=["owner/base"]))


def test_a_package_may_not_hide_the_architectures_file(task, tmp_path):
    folder = returned(task, tmp_path / "job")
    (folder / "network").mkdir()
    (folder / "network/__init__.py").write_text("def build(): ...")
    with pytest.raises(ModelError, match=r"__init__\.py describes another model"):
        read(folder, task)
