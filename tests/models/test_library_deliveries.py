"""What transformers, peft and timm save gives the weights that their own loaders compute with."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from mysteryshop.errors import ModelError
from mysteryshop.models.checkpoints import read_checkpoint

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
