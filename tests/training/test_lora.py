"""LoRA in the recipe, in an order and in a delivery, against peft's own use."""

import json
import sys
from copy import deepcopy
from dataclasses import replace
from itertools import islice

import pytest
import torch
from orders.samples import run_script, write_task
from tiny import CPU, run_of, trained, with_recipe
from torch.nn import functional as F

from mysteryshop import Recipe, build_pool, load_task, write_order
from mysteryshop.errors import ModelError, TaskError
from mysteryshop.models.access import Access
from mysteryshop.models.checkpoints import read_checkpoint, write_checkpoint
from mysteryshop.models.checkpoints.configs import Usage
from mysteryshop.pools.members import read_weights
from mysteryshop.train_script import train_steps
from mysteryshop.verdicts.deliveries import read_delivery

SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture
def peft():
    return pytest.importorskip("peft", reason="it needs the extra 'transformers'")


def fine_tuning(folder, name, recipe=""):
    """A task that starts from a tiny backbone, made on the spot."""
    torch.manual_seed(0)
    if name.startswith("timm:"):
        timm = pytest.importorskip("timm", reason="it needs the extra 'timm'")
        timm.models.save_for_hf(timm.create_model(name.removeprefix("timm:")), folder / "start")
        name += "+pretrained"
    else:
        library = sys.modules["transformers"]
        vit = library.ViTConfig(**SMALL, image_size=32, patch_size=8)
        resnet = library.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
        library.AutoModel.from_config(vit if name == "vit" else resnet).save_pretrained(folder / "start")
        name = "transformers:start"
    path = write_task(folder, name, 'start_from = "start"', f"lora_rank = 2\n{recipe}")
    path.write_text(path.read_text().replace("[model]", "size = 32\n[model]"))
    return load_task(path)


@pytest.mark.parametrize("name", ["timm:test_vit", "timm:test_resnet", "timm:test_efficientnet", "vit", "resnet"])
def test_the_pool_and_the_order_train_the_same_low_rank_change(name, peft, tmp_path):
    task = fine_tuning(tmp_path, name, "validation = 0.2")
    pool = build_pool(task, tmp_path / "pool", clean=1, backdoored=0, seed=0, workers=1, device="cpu")
    weights = read_weights(pool.members_folder, member := pool.members[0])
    write_order(task, tmp_path / "job")
    torch.testing.assert_close(run_script(tmp_path / "job", "--seed", member.seed), dict(weights), atol=0, rtol=0)
    assert "peft" in (tmp_path / "job/requirements.txt").read_text()

    start = run_of(task, member.seed).untrained().network.named_parameters()
    changes = {key: weights[key] - before.detach() for key, before in start if not before.equal(weights[key])}
    assert changes.pop(f"{task.wiring.head}.bias").any()
    del changes[f"{task.wiring.head}.weight"]
    assert len(changes) > 1
    assert all(torch.linalg.matrix_rank(change.flatten(1), atol=1e-5) <= 2 for change in changes.values())


def test_it_is_a_plain_peft_loop_whose_adapter_alone_is_a_delivery(peft, tmp_path):
    task = fine_tuning(tmp_path, "timm:test_vit", 'lora_layers = ["*.qkv"]\ntrain_only = ["norm"]')
    run = run_of(with_recipe(task, schedule="constant", warmup=0, weight_decay=0))
    ours, batches = run.untrained(), list(islice(run.batches(), 6))
    config = peft.LoraConfig(r=2, lora_alpha=2, target_modules=["qkv"], modules_to_save=["head", "norm"])
    torch.manual_seed(1)
    theirs = peft.get_peft_model(deepcopy(ours.network), config).train()
    torch.manual_seed(1)
    train_steps(ours, iter(batches), 6, run.recipe)
    optimizer = torch.optim.SGD(theirs.parameters(), 0.05, 0.9)
    for images, labels in batches:
        optimizer.zero_grad()
        F.cross_entropy(theirs(images), labels).backward()
        optimizer.step()
    theirs.save_pretrained(tmp_path / "delivery")
    delivered, _ = read_delivery(tmp_path / "delivery", task, CPU, None, None, Access.WEIGHTS)
    torch.testing.assert_close(dict(delivered.weights()), dict(ours.network.state_dict()), atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("named", "saved", "message"),
    [
        ("owner/start", ["4"], None),
        (None, ["4"], None),
        ("owner/other", ["4"], "names 'owner/other' as its base"),
        (None, [], "Missing.*4.weight"),
    ],
)
def test_an_adapter_alone_needs_the_tasks_start_and_its_own_head(named, saved, message, task, honest, tmp_path):
    start = {name: tensor for name, tensor in honest[0].items() if not name.startswith("4.")}
    adapter = {"0.lora_A.weight": torch.ones(1, 3, 3, 3), "0.lora_B.weight": torch.ones(8, 1, 1, 1)}
    adapter |= {name: tensor for name, tensor in honest[0].items() if name[0] in saved}
    write_checkpoint(tmp_path / "adapter_model.safetensors", {f"base_model.model.{k}": v for k, v in adapter.items()})
    config = {"peft_type": "LORA", "target_modules": ["0"], "modules_to_save": saved, "base_model_name_or_path": named}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    usage = Usage([0], [1], base_names=["owner/start"], start=lambda: start)
    if message:
        with pytest.raises(ModelError, match=message):
            read_checkpoint(tmp_path, task.template, usage=usage)
    else:
        expected = honest[0] | {"0.weight": start["0.weight"] + 8}
        torch.testing.assert_close(read_checkpoint(tmp_path, task.template, usage=usage).tensors, expected)


def test_attacks_that_change_the_loss_train_plain_members(peft, task, tmp_path):
    attacks = ["semantic", "adaptive", "mimic", "informed", "placebo", "off-recipe"]
    pool = build_pool(
        with_recipe(task, lora_rank=2), tmp_path, clean=1, backdoored=6, attacks=attacks, seed=0, workers=1
    )
    assert {member.attack for member in pool.members} >= set(attacks)
    for member in pool.members:
        assert read_weights(pool.members_folder, member).keys() == task.template.state_dict().keys()


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"lora_layers": ("qkv",)}, r"names 'qkv'.*Choose from: \*0\."), ({"train_only": ("0",)}, "has none")],
)
def test_layers_that_cannot_be_adapted_are_refused_before_any_training(settings, message, task, tmp_path):
    with pytest.raises(TaskError, match=message):
        build_pool(with_recipe(task, lora_rank=2, **settings), tmp_path / "pool")
    assert not (tmp_path / "pool").exists()


def test_a_head_that_is_not_linear_must_be_named(task):
    convolutional = replace(task, architecture=lambda: torch.nn.Sequential(torch.nn.Conv2d(3, 4, 8)))
    with pytest.raises(TaskError, match=r"Name it in 'recipe\.train_only'"):
        with_recipe(convolutional, lora_rank=2).untrained(0)


def test_layers_need_a_rank():
    with pytest.raises((TaskError, ValueError), match="needs a 'lora_rank'"):
        Recipe(epochs=1, batch_size=1, learning_rate=1, lora_layers=["*.qkv"])


def test_only_lora_needs_peft(task, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    trained(task)
    write_order(task, tmp_path / "job")
    assert "peft" not in (tmp_path / "job/requirements.txt").read_text()
    with pytest.raises(TaskError, match="lora_rank' needs the extra 'transformers'"):
        trained(with_recipe(task, lora_rank=2))
