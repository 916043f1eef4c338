"""From images and a pretrained model to a task that fine-tunes it."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from orders.samples import random_pixels, run_script, save_images
from safetensors.torch import load_file, save_file
from tiny import pictures

from mysteryshop import MysteryshopError, init_task, load_task, write_order
from mysteryshop.cli import run
from mysteryshop.orders import timing

MEAN, STD = (0.1, 0.2, 0.3), (0.4, 0.5, 0.6)
COMMIT = "a" * 40


def extra(library):
    return pytest.importorskip(library, reason=f"the extra '{library}' is not installed")


@pytest.fixture(autouse=True)
def _grey_photos_in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(timing, "_SECONDS", 0)
    torch.manual_seed(0)
    for seed in range(3):
        save_images(tmp_path / "photos" / str(seed), random_pixels(5, seed, (8, 8)))


@pytest.fixture
def publish(monkeypatch, tmp_path):
    """Puts a folder into an offline cache of the hub, where every library finds it, as the revision `COMMIT`."""
    constants = extra("huggingface_hub").constants
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def put(folder, model, latest=False):
        repository = tmp_path / "hub" / f"models--timm--{model}"
        shutil.copytree(folder, repository / "snapshots" / COMMIT)
        if latest:
            (repository / "refs").mkdir()
            (repository / "refs/main").write_text(COMMIT)
        return f"hf:timm/{model}"

    return put


def save_timm(name="test_vit", **arguments):
    network = extra("timm").create_model(name, **arguments)
    Path("start").mkdir()
    save_file(network.state_dict(), "start/model.safetensors")
    inputs = network.pretrained_cfg | {"mean": MEAN, "std": STD}
    config = {"architecture": name, "num_classes": network.num_classes, "pretrained_cfg": inputs}
    arguments.pop("num_classes", None)
    Path("start/config.json").write_text(json.dumps(config | {"model_args": arguments}))


def save_vit(kind="ViTModel"):
    transformers = extra("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(**sizes, image_size=32, patch_size=8, num_labels=7)
    getattr(transformers, kind)(config).save_pretrained("start")
    processor = {"size": {"shortest_edge": 36}, "crop_size": {"height": 32, "width": 32}}
    Path("start/preprocessor_config.json").write_text(json.dumps(processor | {"image_mean": MEAN, "image_std": STD}))


def body(network):
    return {name: tensor for name, tensor in network.state_dict().items() if not name.startswith("head.")}


@pytest.mark.parametrize(("size", "arguments"), [(None, {}), (48, {"num_classes": 0}), ((32, 48), {"depth": 1})])
def test_a_timm_model_gives_the_task_and_loads_as_timm_loads_it(size, arguments):
    save_timm(**arguments)
    init_task("photos", "tasks/task.toml", start_from="start", size=size)
    task = load_task("tasks/task.toml")
    assert (task.data.shape[:2], task.mean, task.std) == ((3, {None: 160, 48: 48}.get(size, 32)), MEAN, STD)
    assert (task.recipe.optimizer, task.recipe.learning_rate) == ("adamw", 2e-4)
    theirs = extra("timm").create_model("local-dir:start", True, num_classes=3, img_size=task.data.shape[1:])
    torch.testing.assert_close(body(task.untrained(0).network), body(theirs))


def test_a_timm_model_takes_grey_images_as_timm_adapts_it():
    save_timm()
    init_task("photos", start_from="start/model.safetensors", architecture="timm:test_vit", size=32)
    theirs = extra("timm").create_model("local-dir:start", True, num_classes=3, img_size=32, in_chans=1)
    torch.testing.assert_close(body(load_task("task.toml").untrained(0).network), body(theirs))


@pytest.mark.parametrize("depth", [1, 9])
def test_a_timm_model_with_other_layers_is_no_start(depth):
    save_timm(depth=depth)
    with pytest.raises(MysteryshopError, match="start_from"):
        init_task("photos", start_from="start", architecture="timm:test_vit", size=32)
    assert not Path("task.toml").exists()


def test_the_new_head_is_small_here_and_in_the_order_but_an_older_task_keeps_timms():
    save_timm("test_efficientnet")
    init_task("photos", start_from="start", size=32)
    head = load_task("task.toml").untrained(1).head
    assert head.weight.std().item() == pytest.approx(0.01, rel=0.15)
    assert not head.weight.equal(load_task("task.toml").untrained(2).head.weight)
    write_order("task.toml", "job")
    torch.manual_seed(1)
    ordered = runpy.run_path("job/model.py")["build_model"]()
    assert "classifier.weight" not in load_file("job/pretrained.safetensors")
    torch.testing.assert_close(ordered.classifier.state_dict(), head.state_dict())
    Path("task.toml").write_text(Path("task.toml").read_text().replace("+pretrained", ""))
    assert load_task("task.toml").untrained(1).head.weight.std() > 0.1


@pytest.mark.parametrize("kind", ["ViTModel", "ViTForImageClassification"])
@pytest.mark.parametrize("size", [None, (16, 24)])
def test_a_transformers_model_gives_the_task_and_computes_as_in_its_library(kind, size):
    save_vit(kind)
    init_task("photos", "tasks/task.toml", architecture="transformers:start", size=size)
    task = load_task("tasks/task.toml")
    assert (task.data.shape, task.mean, task.std) == ((3, *(size or (32, 32))), MEAN, STD)
    theirs, images = extra("transformers").ViTModel.from_pretrained("start"), task.data.test.floats()
    ours = task.untrained(0).eval().network.vit(images)[0]
    torch.testing.assert_close(ours, theirs(images, interpolate_pos_encoding=True)[0])


@pytest.mark.parametrize(("ending", "start"), [("", "hf:timm/test_vit.r160_in1k"), ("+scratch", "scratch")])
def test_a_pretrained_name_is_fine_tuned_unless_it_says_otherwise(publish, capsys, ending, start):
    save_timm()
    publish("start", "test_vit.r160_in1k", latest=True)
    assert run(["init", "photos", "--architecture", f"timm:test_vit.r160_in1k{ending}", "--size", "32"]) == 0
    assert f"from {start}." in " ".join(capsys.readouterr().out.split())
    assert (load_task("task.toml").start_from or "scratch") == start


@pytest.mark.parametrize("options", [{"start_from": "start"}, {"architecture": "timm:local-dir:start"}])
def test_a_timm_folder_with_arguments_is_ordered_and_moves_with_its_task(options, tmp_path):
    save_timm(depth=1, img_size=64)
    init_task("photos", "tasks/task.toml", size=32, **options)
    assert str(tmp_path) not in Path("tasks/task.toml").read_text()
    write_order("tasks/task.toml", "job")
    start = load_task("tasks/task.toml").starting_weights()
    shutil.rmtree("start")
    ordered = runpy.run_path("job/model.py")["build_model"]()
    assert ordered.load_state_dict(start, strict=False) == (["head.weight"], [])


@pytest.mark.parametrize("save", [save_timm, save_vit])
def test_a_revision_gives_the_configuration_and_the_weights(save, publish):
    save()
    name = publish("start", save.__name__)
    init_task("photos", "local.toml", start_from="start", size=32)
    init_task("photos", start_from=f"{name}@{COMMIT}", size=32)
    torch.testing.assert_close(*(load_task(path).starting_weights() for path in ("task.toml", "local.toml")))
    with pytest.raises(MysteryshopError, match="cannot download"):
        init_task("photos", "latest.toml", start_from=name)


def test_four_commands_lead_from_an_image_folder_and_a_hub_name_to_a_verdict(publish, cli):
    transformers = extra("transformers")
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[64], depths=[1], layer_type="basic")
    transformers.ResNetModel(config).save_pretrained("start")
    Path("start/preprocessor_config.json").write_text(json.dumps({"size": 8, "image_mean": MEAN, "image_std": STD}))
    name, (pixels, labels) = publish("start", "backbone", latest=True), pictures(4, 100)
    for label in range(4):
        save_images(Path("images", str(label)), pixels[labels == label])

    def succeeds(*arguments):
        result = cli(*arguments)
        assert result.code == 0, result.out + result.err
        return result.out

    succeeds("init", "images", "--start-from", name)
    succeeds("order", "task.toml", "--out", "job")
    run_script(Path("job").absolute(), "--seed", 1, "--device", "cpu")
    succeeds("pool", "build", "task.toml", "--out", "pool", "--backdoored", 1, "--seed", 0, "--workers", 1)
    (delivery,) = json.loads(succeeds("audit", "job", "--pool", "pool", "--workers", 1, "--json"))["models"]
    assert delivery["verdict"] == "no-evidence"


def test_a_plain_file_needs_an_architecture():
    init_task("photos", "first.toml")
    weights = load_task("first.toml").untrained(5).network.state_dict()
    torch.save(weights, "start.pt")
    with pytest.raises(MysteryshopError, match="give --architecture"):
        init_task("photos", start_from="start.pt")
    assert run(["init", "photos", "--start-from", "start.pt", "--architecture", "small-cnn"]) == 0
    torch.testing.assert_close(load_task("task.toml").untrained(0).network.state_dict(), weights)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start_from": "owner/name"}, "For the hub, write 'hf:"),
        ({"start_from": "broken"}, "Cannot read the configuration"),
        ({"architecture": "torchvision:resnet18+pretrained"}, "give --start-from"),
    ],
)
def test_weights_that_cannot_be_found_or_read_are_explained(options, message):
    Path("broken").mkdir()
    Path("broken/config.json").write_text("{")
    with pytest.raises(MysteryshopError, match=message):
        init_task("photos", **options)
