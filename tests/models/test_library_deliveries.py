"""What transformers, peft and timm save gives the weights that their own loaders compute with."""

import copy
import json
from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import rebuilding
from torch import nn

from mysteryshop.errors import ModelError
from mysteryshop.models.checkpoints import read_checkpoint, read_module
from mysteryshop.models.checkpoints.configs import Usage

SMALL = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4, "image_size": 16}
CONFIGS = {
    "dinov2": ("Dinov2Config", SMALL),
    "dinov2 with split layers": ("Dinov2Config", SMALL | {"use_swiglu_ffn": True}),
    "vit": ("ViTConfig", SMALL | {"intermediate_size": 8}),
    "swin": ("SwinConfig", {"image_size": 16, "embed_dim": 4, "depths": [2], "num_heads": [2], "window_size": 2}),
    "resnet": ("ResNetConfig", {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]}),
}


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers", reason="it needs the extra 'transformers'")


def pair(transformers, kind="vit"):
    """A network with random weights, and another as its template."""
    name, settings = CONFIGS[kind]
    torch.manual_seed(0)
    build = transformers.AutoModelForImageClassification.from_config
    trained, template = (build(getattr(transformers, name)(**settings, num_labels=3)).eval() for _ in range(2))
    for parameter in trained.parameters():
        parameter.data.normal_(std=0.3)
    return trained, template


def assert_read(path, template, trained, **options):
    torch.testing.assert_close(read_checkpoint(path, template, **options).tensors, dict(trained.state_dict()))


@pytest.mark.parametrize("kind", CONFIGS)
def test_every_form_that_transformers_saves_is_read(kind, transformers, tmp_path):
    trained, template = pair(transformers, kind)
    trained.save_pretrained(tmp_path / "folder")
    trained.save_pretrained(tmp_path / "shards", max_shard_size="2KB")
    trained.save_pretrained(tmp_path / "new names", save_original_format=False)
    torch.save(trained.state_dict(), tmp_path / "state.pt")
    old = load_file(tmp_path / "folder/model.safetensors")
    torch.save({"state_dict": {f"net.model.{name}": tensor for name, tensor in old.items()}}, tmp_path / "old.ckpt")
    bare = {name.removeprefix(f"{trained.base_model_prefix}."): tensor for name, tensor in old.items()}
    save_file(bare, tmp_path / "bare")
    for path in tmp_path.iterdir():
        assert_read(path, template, trained)


def test_a_tensor_under_both_its_names_is_refused(transformers, tmp_path):
    trained, template = pair(transformers)
    trained.save_pretrained(tmp_path)
    torch.save(load_file(tmp_path / "model.safetensors") | template.state_dict(), tmp_path / "both.pt")
    with pytest.raises(ModelError, match="twice"):
        read_checkpoint(tmp_path / "both.pt", template)


def edit(path, **changes):
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in config.items() if value is not ...}))


def test_a_trainers_folder_gives_the_final_weights(transformers, tmp_path):
    pytest.importorskip("accelerate", reason="the Trainer needs it")
    trained, template = pair(transformers)
    trained.config.id2label = {0: "cat", 1: "dog", 2: "owl"}
    data = [{"pixel_values": torch.rand(3, 16, 16), "labels": number % 3} for number in range(4)]
    arguments = transformers.TrainingArguments(tmp_path, max_steps=3, save_steps=1, learning_rate=0.1, use_cpu=True)
    trainer = transformers.Trainer(trained, arguments, train_dataset=data)
    trainer.train()
    trainer.save_model()
    trainer.save_state()
    edit(tmp_path / "config.json", hidden_dropout_prob=0.2, finetuning_task="images", dataset="ours")
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/config.json").write_text('{"model_type": "ours", "epochs": 3}')
    assert_read(tmp_path, template, trained)
    assert_read(tmp_path / "checkpoint-3", template, trained)
    assert read_checkpoint(tmp_path, template, choose="checkpoint-1").location == "checkpoint-1/model.safetensors"
    torch.save(trained, tmp_path / "whole.pt")
    assert_read(tmp_path / "whole.pt", template, trained)
    read_module(trained, template, run=(rebuilding(template), (3, 16, 16)))


@pytest.mark.parametrize(
    "change",
    [
        {"hidden_act": "relu"},
        {"layer_norm_eps": 1e-3},
        {"num_attention_heads": 4},
        {"num_hidden_layers": 1},
        {"num_attention_heads": ...},
        {"model_type": "deit"},
        {"attn_implementation": "someone/kernel"},
        {"head_dim": 2},
    ],
    ids=str,
)
def test_another_configuration_is_refused(change, transformers, tmp_path):
    trained, template = pair(transformers)
    trained.save_pretrained(tmp_path)
    edit(tmp_path / "config.json", **change)
    with pytest.raises(ModelError, match=f"another model.*{min(change)}"):
        read_checkpoint(tmp_path, template)


def test_weights_are_rounded_as_the_configuration_says(transformers, tmp_path):
    trained, template = pair(transformers)
    trained.save_pretrained(tmp_path)
    edit(tmp_path / "config.json", dtype="bfloat16")
    assert_read(tmp_path, template, type(trained).from_pretrained(tmp_path).float())


def test_a_processor_must_normalise_as_the_task_does(network, tmp_path):
    save_file(network.state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [0.5] * 3}))
    assert_read(tmp_path, network, network, usage=Usage([0.5], [0.5]))
    with pytest.raises(ModelError, match="normalises pixels"):
        read_checkpoint(tmp_path, network, usage=Usage([0.5], [0.25]))


@pytest.mark.parametrize(
    ("processor", "problem"),
    [
        ({"size": 224}, None),
        ({"size": {"shortest_edge": 224}, "crop_pct": 0.875}, None),
        ({"size": {"shortest_edge": 256}, "crop_size": {"height": 224, "width": 224}}, None),
        ({"size": {"height": 224, "width": 224}, "crop_size": 289, "do_center_crop": False}, None),
        ({"size": {"height": 384, "width": 384}}, "384×384, not 224×224"),
        ({"size": 448, "crop_size": 224}, "crop is 50%"),
        ({"size": 112, "crop_size": 224}, "crop is 200%"),
        ({"size": 224, "crop_pct": 0.5}, "crop is 50%"),
        ({"do_flip_channel_order": True}, "flips"),
        ({"image_processor_type": "MobileViTImageProcessor"}, "flips"),
        ({"image_processor_type": "ViTImageProcessor", "size": 224, "image_mean": 0.5, "image_std": 0.5}, None),
        ({"image_processor_type": "CLIPImageProcessor", "size": 224}, "leaves 'image_mean'"),
        ({"image_processor_type": "EfficientNetImageProcessor"}, "include_top"),
        ({"rescale_offset": True}, "rescale_offset"),
        ({"do_pad": True}, "do_pad"),
    ],
    ids=str,
)
def test_a_processor_must_feed_the_tasks_images(processor, problem, network, tmp_path):
    save_file(network.state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    with pytest.raises(ModelError, match=f"another model.*{problem}") if problem else nullcontext():
        assert_read(tmp_path, network, network, usage=Usage([0.5], [0.5], size=(224, 224)))


@pytest.mark.parametrize("name", ["resnet10t", "convnext_atto", "test_vit"])
def test_a_timm_folder_must_describe_the_tasks_network(name, tmp_path):
    timm = pytest.importorskip("timm", reason="it needs the extra 'timm'")
    trained, template = timm.create_model(name, drop_path_rate=0.1), timm.create_model(name, in_chans=3)
    timm.models._hub.save_for_hf(trained, tmp_path, safe_serialization="both")
    torch.save(trained, tmp_path / "whole.pt")
    assert_read(tmp_path, template, trained, usage=Usage([0.0], [1.0]))
    for change in (
        {"model_args": {"act_layer": "tanh"}},
        {"model_args": {"global_pool": "max"}},
        {"architecture": "x"},
    ):
        edit(tmp_path / "config.json", **{"model_args": {}} | change)
        with pytest.raises(ModelError, match="another model"):
            read_checkpoint(tmp_path, template)


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, None),
        ({"test_input_size": [3, 32, 32], "test_crop_pct": 0.9}, None),
        ({"test_input_size": [3, 64, 64]}, "64×64"),
        ({"test_crop_pct": 0.5}, "50%"),
        ({"mean": None, "std": None}, "normalises"),
        ({"label_names": {"0": "dog", "1": "cat"}}, "calls output 0 'dog'"),
        ({"architecture": "test_vit2"}, "not a test_vit"),
    ],
)
def test_a_timm_folder_may_keep_the_backbones_inputs_but_not_prescribe_others(change, message, flat, tmp_path):
    timm = pytest.importorskip("timm", reason="it needs the extra 'timm'")
    network = timm.create_model("test_vit", num_classes=2)
    timm.models.save_for_hf(network, tmp_path)
    config = json.loads((file := tmp_path / "config.json").read_text())
    table = {"architecture": "test_vit"} | config["pretrained_cfg"] | change
    file.write_text(json.dumps(table if flat else {"architecture": table.pop("architecture"), "pretrained_cfg": table}))
    timm.create_model(f"local-dir:{tmp_path}")
    with pytest.raises(ModelError, match=message) if message else nullcontext():
        read_checkpoint(tmp_path, network, usage=Usage([0.5], [0.5], ["cat", "dog"], [32, 32]))


def test_a_timm_folder_may_keep_the_inputs_of_the_weights_that_it_started_from(tmp_path):
    timm = pytest.importorskip("timm", reason="it needs the extra 'timm'")
    trained, template = (timm.create_model(f"resnet18.{tag}_in1k", in_chans=1) for tag in ("a1", "tv"))
    timm.models.save_for_hf(trained, tmp_path)
    assert_read(tmp_path, template, trained, usage=Usage([0.0], [1.0], size=[32, 32]))


@pytest.mark.parametrize("pool", ["avg", "max"])
def test_the_pooling_that_counts_is_the_one_that_timm_would_build(pool, tmp_path):
    timm = pytest.importorskip("timm", reason="it needs the extra 'timm'")
    timm.models.save_for_hf(network := timm.create_model("test_resnet", global_pool=pool), tmp_path)
    edit(tmp_path / "config.json", global_pool="max", model_args={})
    assert timm.create_model(f"local-dir:{tmp_path}").global_pool.pool_type == "avg"
    with pytest.raises(ModelError, match="global_pool") if pool == "max" else nullcontext():
        read_checkpoint(tmp_path, network)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj", "v_proj"], "modules_to_save": ["classifier"], "lora_alpha": 3},
        {
            "target_modules": r".*\.(projection|fc\d)",
            "use_dora": True,
            "bias": "all",
            "modules_to_save": ["classifier"],
        },
        {"target_modules": "all-linear", "use_rslora": True, "rank_pattern": {"fc1": 2}, "alpha_pattern": {"fc2": 1}},
        {"target_modules": ["k_proj"], "layers_to_transform": [1]},
    ],
)
def test_an_adapter_gives_what_its_loader_computes(settings, transformers, tmp_path):
    peft = pytest.importorskip("peft", reason="it needs peft")
    base, template = pair(transformers)
    base.save_pretrained(tmp_path / "beside")
    adapted = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**settings)).eval()
    for parameter in filter(lambda parameter: parameter.requires_grad, adapted.parameters()):
        parameter.data.normal_(std=0.3)
    adapted.save_pretrained(tmp_path / "beside")
    adapted.peft_config["default"].save_pretrained(tmp_path / "state")
    torch.save(adapted.state_dict(), tmp_path / "state/model.pt")
    images = torch.rand(2, 3, 16, 16)
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "beside").eval()
    for found in (*(read_checkpoint(path, template) for path in tmp_path.iterdir()), read_module(adapted, template)):
        template.load_state_dict(found.tensors)
        torch.testing.assert_close(template(images).logits, loaded(images).logits, atol=1e-4, rtol=1e-4)
    with pytest.raises(ModelError, match=r"adapter_config\.json"):
        read_checkpoint(tmp_path / "state/model.pt", template)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, None),
        ({"target_modules": ["other"]}, "disagree"),
        ({"peft_type": "IA3"}, "another kind"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"lora_bias": True}, "lora_bias"),
        ({"target_modules": "(.*)*x"}, "intricate"),
    ],
)
def test_an_adapter_is_merged_exactly_or_refused_without_peft(change, message, tmp_path):
    network, down, up = nn.Sequential(nn.Linear(4, 3)), torch.rand(2, 4), torch.rand(3, 2)
    save_file(network.state_dict(), tmp_path / "model.safetensors")
    adapter = {"base_model.model.0.lora_A.weight": down, "base_model.model.0.lora_B.weight": up}
    save_file(adapter, tmp_path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, "target_modules": ["0"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config | change))
    if message:
        with pytest.raises(ModelError, match=f"{message}.*merge_and_unload"):
            read_checkpoint(tmp_path, network)
    else:
        torch.testing.assert_close(
            read_checkpoint(tmp_path, network).tensors["0.weight"], network[0].weight + 3 * up @ down
        )


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        ({"id2label": {"0": "0_cat", "1": "1_sea_eel", "2": "LABEL_2"}}, None),
        ({"id2label": {"0": "1_sea_eel", "1": "0_cat"}}, "calls output 0 '1_sea_eel'"),
        ({"pretrained_cfg": {"input_size": [3, 224, 224], "crop_pct": 0.875}}, None),
        ({"pretrained_cfg": {"input_size": [3, 32, 32], "crop_pct": 1.0}}, None),
        ({"pretrained_cfg": {"input_size": [3, 64, 64]}}, "64×64"),
        ({"pretrained_cfg": {"crop_pct": 0.5}}, "crop is 50%"),
    ],
    ids=str,
)
def test_a_configuration_must_keep_the_tasks_classes_and_images(config, problem, network, tmp_path):
    if "pretrained_cfg" in config:
        pytest.importorskip("timm", reason="it needs the extra 'timm'")
    network = copy.deepcopy(network)
    network.pretrained_cfg = {"input_size": (3, 224, 224), "crop_pct": 0.875}
    save_file(network.state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match=problem) if problem else nullcontext():
        assert_read(tmp_path, network, network, usage=Usage([0.5], [0.5], ("cat", "sea eel", "fox"), (32, 32)))
