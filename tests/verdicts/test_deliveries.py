"""A delivery against its task: the order's own folder sent back, and an adapter's base."""

import json
import shutil
from dataclasses import replace

import pytest
import tiny

from mysteryshop import load_task
from mysteryshop.errors import ModelError
from mysteryshop.models.access import Access
from mysteryshop.models.checkpoints import write_checkpoint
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
