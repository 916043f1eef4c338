"""A fine-tuned network is the one that its library builds around published weights."""

import re
import runpy
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from tiny import RECIPE, edit, pictures

from mysteryshop import Task, build_pool, gather_data, write_order
from mysteryshop.errors import TaskError
from mysteryshop.files import digest_of
from mysteryshop.models.architectures import build_network
from mysteryshop.models.architectures.libraries import settled_name
from mysteryshop.models.checkpoints import read_checkpoint
from mysteryshop.training.command import Command


def extra(library):
    return pytest.importorskip(library, reason=f"the extra '{library}' is not installed")


def task_of(name, side, folder, recipe=RECIPE, **fields):
    data = gather_data(*(pictures(3, 2, shape=(3, side, side), seed=seed) for seed in (0, 1)))
    (folder / "task.toml").touch()
    return Task(data, name, recipe, path=folder / "task.toml", **fields)


def settings_of(network):
    simple = bool | int | float | str | tuple
    layers = network.named_modules()
    return {name: {k: v for k, v in vars(layer).items() if isinstance(v, simple)} for name, layer in layers}


def ordered_network(task, folder):
    write_order(task, folder / "job")
    return runpy.run_path(str(folder / "job" / "model.py"))["build_model"]()


@pytest.mark.filterwarnings("ignore")
def test_every_torchvision_classifier_is_built_as_its_pretrained_constructor_does(monkeypatch):
    models = extra("torchvision").models
    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", lambda *_, **__: {})
    monkeypatch.setattr(torch.nn.Module, "load_state_dict", lambda *_, **__: None)
    monkeypatch.setattr(torch.nn.Module, "register_parameter", on_meta(torch.nn.Module.register_parameter))
    for name in models.list_models(models):
        weights = models.get_model_weights(name).DEFAULT
        shape = (3, weights.meta["min_size"][0], weights.meta["min_size"][0])
        ours = settled_name(f"torchvision:{name}", fine_tuned=True, trained_here=True)
        built = build_network(ours, shape, 1000, Path())
        assert settings_of(built) == settings_of(models.get_model(name, weights=weights)), name


def on_meta(register):
    return lambda layer, name, value: register(layer, name, None if value is None else type(value)(value.to("meta")))


def test_the_one_timm_model_that_depends_on_being_pretrained_is_built_so(monkeypatch):
    timm = extra("timm")
    sources = "".join(path.read_text() for path in Path(timm.__file__).parent.glob("models/[!_]*.py"))
    assert len(re.findall(r"if (?:not )?pretrained:", sources)) == 1
    monkeypatch.setattr("timm.models._builder.load_pretrained", lambda *_, **__: None)
    ours = settled_name("timm:fbnetc_100.rmsp_in1k", fine_tuned=True, trained_here=True)
    theirs = timm.create_model("fbnetc_100.rmsp_in1k", pretrained=True, num_classes=3)
    assert settings_of(build_network(ours, (3, 64, 64), 3, Path())) == settings_of(theirs)


def test_a_fine_tuned_googlenet_is_the_librarys_here_and_in_the_order_and_no_older_pool_matches(tmp_path):
    theirs = extra("torchvision").models.GoogLeNet(3, aux_logits=False, transform_input=True, init_weights=False).eval()
    torch.save(theirs.state_dict(), tmp_path / "start.pt")
    task = task_of("torchvision:googlenet", 32, tmp_path, start_from="start.pt")
    assert settings_of(task.untrained(0).eval().network) == settings_of(theirs)
    assert settings_of(ordered_network(task, tmp_path).eval()) == settings_of(theirs)
    assert task.identity["architecture"] != digest_of("torchvision:googlenet")


def test_googlenet_starts_from_a_file_with_auxiliary_heads_as_published(tmp_path):
    published = extra("torchvision").models.GoogLeNet(init_weights=False)
    torch.save(published.state_dict(), tmp_path / "start.pth")
    network = task_of("torchvision:googlenet", 32, tmp_path, start_from="start.pth").untrained(0).network
    assert network.conv1.conv.weight.equal(published.conv1.conv.weight)


def test_a_network_that_checks_its_layers_versions_takes_plain_tensors(tmp_path):
    extra("torchvision")
    task = task_of("torchvision:mnasnet0_5", 32, tmp_path)
    assert task.with_weights(dict(task.template.state_dict()))(task.data.test.floats()).shape == (6, 3)


def test_from_scratch_the_digest_stays_and_a_task_that_says_neither_is_asked(tmp_path):
    assert task_of("torchvision:googlenet", 8, tmp_path).identity["architecture"] == digest_of("torchvision:googlenet")
    with pytest.raises(TaskError, match=r"inception_v3\+pretrained.*inception_v3\+scratch"):
        task_of("torchvision:inception_v3", 8, tmp_path, recipe=None)


@pytest.fixture
def backbone(tmp_path):
    transformers = extra("transformers")
    config = transformers.Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, image_size=70)
    transformers.Dinov2Model(config).save_pretrained(tmp_path / "dino")
    return transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "dino", num_labels=3).eval()


def test_a_network_that_takes_any_size_keeps_its_configurations(backbone, tmp_path):
    task = task_of("transformers:dino", 28, tmp_path, start_from="dino")
    backbone.save_pretrained(tmp_path / "delivery")
    model = task.with_weights(read_checkpoint(tmp_path / "delivery", task.template).tensors)
    images = task.data.test.floats()
    torch.testing.assert_close(model(images), backbone(images).logits)
    torch.testing.assert_close(task.untrained(0).network.dinov2.state_dict(), backbone.dinov2.state_dict())
    assert not task.untrained(0).head.weight.equal(task.untrained(1).head.weight)
    assert ordered_network(task, tmp_path).config.image_size == 70


def test_an_older_pool_keeps_the_network_that_was_sized_to_the_task(backbone, tmp_path):
    task = task_of("transformers:dino", 28, tmp_path)
    stored = {part: digest for part, digest in task.identity.items() if part != "network"}
    assert task.as_stored(task.identity) is task
    assert task.as_stored(stored).template.config.image_size == 28
    assert task.as_stored(stored).identity.items() > stored.items()


@pytest.mark.parametrize(
    ("name", "start"), [("timm:test_resnet.r160_in1k", "hf:timm/test_resnet.r160_in1k"), ("transformers:dino", "dino")]
)
def test_a_pretrained_name_is_trained_from_scratch_only_if_it_says_so_or_a_pool_did(name, start, backbone, tmp_path):
    extra(name.partition(":")[0])
    task = task_of(name, 28, tmp_path)
    for begin in (build_pool, write_order):
        with pytest.raises(TaskError, match=rf'start_from = ".*{start}".*{name}\+scratch'):
            begin(task, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    stored = {part: digest for part, digest in task.identity.items() if part != "network"}
    for meant in (task.as_stored(stored), replace(task, architecture=f"{name}+scratch")):
        assert meant.identity.items() > stored.items()
        meant.untrained(0)
    replace(task, recipe=None, trainer=Command(command="python train.py {data} {seed} {out}")).untrained(0)


def test_grey_images_for_a_colour_backbone_are_sent_to_the_setting(backbone, tmp_path):
    grey = gather_data(*(pictures(3, 2, shape=(1, 28, 28), seed=seed) for seed in (0, 1)))
    with pytest.raises(TaskError, match=r"set 'data\.channels' to 3"):
        replace(task_of("transformers:dino", 28, tmp_path, start_from="dino"), data=grey).untrained(0)


def test_a_backbone_with_fewer_layers_is_no_start(backbone, tmp_path):
    type(backbone.config)(hidden_size=8, num_hidden_layers=2, num_attention_heads=2, image_size=70).save_pretrained(
        tmp_path / "deep"
    )
    with pytest.raises(TaskError, match=r"start_from.*Missing"):
        task_of("transformers:deep", 28, tmp_path, start_from="dino").untrained(0)


def test_a_local_configuration_is_part_of_the_identity(backbone, tmp_path):
    task = task_of("transformers:dino", 28, tmp_path)
    before = task.identity
    edit(tmp_path / "dino/config.json", '"transformers_version": "', '"transformers_version": "1')
    assert replace(task).identity == before
    edit(tmp_path / "dino/config.json", '"drop_path_rate": 0.0', '"drop_path_rate": 0.1')
    assert replace(task).identity["network"] != before["network"]
