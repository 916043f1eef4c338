"""Networks from the optional libraries, on their published weights."""

from pathlib import Path

import pytest
import torch

from mysteryshop.errors import TaskError
from mysteryshop.models.architectures import build_network
from mysteryshop.models.checkpoints import read_checkpoint, weights_digest
from mysteryshop.models.classifier import Classifier
from mysteryshop.models.pretrained import load_pretrained, pretrained_path
from mysteryshop.models.wiring import trace_wiring


def extra(library):
    return pytest.importorskip(library, reason=f"the extra '{library}' is not installed")


def downloaded(model):
    try:
        pretrained_path(f"hf:{model}", Path())
    except TaskError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize(
    ("architecture", "model", "head", "width"),
    [
        ("timm:resnet18", "timm/resnet18.a1_in1k", "fc", 512),
        ("transformers:microsoft/resnet-50", "microsoft/resnet-50", "classifier.1", 2048),
        ("transformers:google/vit-base-patch16-224", "google/vit-base-patch16-224", "classifier", 768),
    ],
)
def test_published_weights_give_the_librarys_own_logits(architecture, model, head, width):
    library = extra(architecture.partition(":")[0])
    downloaded(model)
    shape = (3, 224, 224)
    network = build_network(architecture, shape, 1000, Path())
    wiring = trace_wiring(network, shape)
    load_pretrained(network, f"hf:{model}", Path())
    images = torch.rand(1, *shape)
    with torch.no_grad():
        features, logits = Classifier(network, wiring).freeze().features_and_logits(images)
        if library.__name__ == "timm":
            expected = library.create_model(model.partition("/")[2], pretrained=True).eval()(images)
        else:
            expected = library.AutoModelForImageClassification.from_pretrained(model).eval()(images).logits
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    assert (wiring.head, features.shape) == (head, (1, width))


@pytest.mark.parametrize("architecture", ["timm:resnet18", "torchvision:resnet18", "resnet-18"])
def test_fine_tuning_starts_from_the_hub_with_a_new_head(architecture):
    timm, _ = extra("timm"), extra("torchvision")
    downloaded("timm/resnet18.a1_in1k")
    network = build_network(architecture, (3, 96, 96), 4, Path())
    load_pretrained(network, "hf:timm/resnet18.a1_in1k", Path())
    reference = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=4).eval()
    reference.fc = network.fc
    images = torch.rand(2, 3, 96, 96)
    torch.testing.assert_close(network.eval()(images), reference(images))


def test_a_timm_transformer_is_sized_to_the_task():
    extra("timm")
    network = build_network("timm:vit_tiny_patch16_224", (1, 32, 48), 5, Path())
    wiring = trace_wiring(network, (1, 32, 48))
    assert (wiring.outputs, wiring.head) == (5, "head")


@pytest.mark.parametrize("library", ["timm", "torchvision"])
def test_a_misspelt_name_gets_a_suggestion(library):
    extra(library)
    with pytest.raises(TaskError, match="Did you mean 'resnet18'"):
        build_network(f"{library}:resnet-18", (3, 32, 32), 2, Path())


def test_both_ways_of_saving_a_transformer_are_read(tmp_path):
    config = extra("transformers").ViTConfig(hidden_size=8, num_hidden_layers=2, num_attention_heads=2, patch_size=4)
    config.save_pretrained(tmp_path / "config")
    trained, template = (build_network("transformers:config", (1, 8, 12), 3, tmp_path) for _ in range(2))
    assert trace_wiring(trained, (1, 8, 12)).outputs == 3
    trained.save_pretrained(tmp_path / "shards", max_shard_size="100KB")
    torch.save(trained.state_dict(), tmp_path / "state.pt")
    for name in ("shards", "state.pt"):
        assert weights_digest(read_checkpoint(tmp_path / name, template).tensors) == weights_digest(
            trained.state_dict()
        )


def test_code_named_by_a_configuration_is_not_run(tmp_path):
    extra("transformers")
    (tmp_path / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'mark')!r}, 'w')")
    with pytest.raises(TaskError, match="custom code"):
        build_network(f"transformers:{tmp_path.name}", (3, 8, 8), 2, tmp_path.parent)
    assert not (tmp_path / "mark").exists()


def test_dinov2_starts_from_the_hub_and_a_delivery_gives_the_librarys_logits(tmp_path):
    transformers, name = extra("transformers"), "facebook/dinov2-small"
    downloaded(name)
    theirs = transformers.AutoModelForImageClassification.from_pretrained(name, num_labels=3).eval()
    theirs.save_pretrained(tmp_path)
    network = build_network(f"transformers:{name}", (3, 224, 224), 3, Path()).eval()
    load_pretrained(network, f"hf:{name}", Path())
    assert weights_digest(network.dinov2.state_dict()) == weights_digest(theirs.dinov2.state_dict())
    network.load_state_dict(read_checkpoint(tmp_path, network).tensors)
    images = torch.rand(2, 3, 224, 224)
    torch.testing.assert_close(network(images).logits, theirs(images).logits, atol=1e-5, rtol=0)
