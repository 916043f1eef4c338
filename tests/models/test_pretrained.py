import copy
import sys

import pytest
import torch
from torch import nn

from mysteryshop.errors import TaskError
from mysteryshop.models.checkpoints import write_checkpoint
from mysteryshop.models.pretrained import load_pretrained, pretrained_digest


def test_matching_weights_are_loaded_whole(tmp_path, network, weights):
    write_checkpoint(tmp_path / "start/model.safetensors", weights)
    load_pretrained(network, "start", tmp_path)
    torch.testing.assert_close(dict(network.state_dict()), weights)


def test_a_head_for_other_classes_keeps_its_initialisation(file, network, weights):
    write_checkpoint(file, weights)
    network[4] = nn.Linear(16, 5)
    fresh = copy.deepcopy(network[4].state_dict(prefix="4."))
    load_pretrained(network, file.name, file.parent)
    torch.testing.assert_close(dict(network.state_dict()), weights | fresh)


def test_any_other_difference_is_an_error(file):
    write_checkpoint(file, nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 3)).state_dict())
    with pytest.raises(TaskError, match=r"start_from.*1\.weight is \[3, 4\], not \[3, 5\]"):
        load_pretrained(nn.Sequential(nn.Linear(2, 5), nn.Linear(5, 3)), file.name, file.parent)


@pytest.mark.parametrize("source", ["start", "start/model.safetensors"])
def test_the_digest_follows_content_and_not_place(source, tmp_path, network, weights):
    for folder, tensors in (("a", weights), ("b", weights), ("c", network.state_dict())):
        write_checkpoint(tmp_path / folder / "start/model.safetensors", tensors)
    (tmp_path / "b/start/.DS_Store").write_text("litter")
    a, b, c = (pretrained_digest(source, tmp_path / folder) for folder in "abc")
    assert a == b != c


def test_missing_sources_are_explained(tmp_path, network, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(TaskError, match=r"does not exist.*hf:OWNER/NAME"):
        load_pretrained(network, "owner/name", tmp_path)
    with pytest.raises(TaskError, match="needs the extra"):
        load_pretrained(network, "hf:owner/name", tmp_path)
