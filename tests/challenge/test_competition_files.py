"""Files as the competition wrote them. Its classes are stood in for by empty ones with the same names and tensors."""

import pickle
import sys
from types import ModuleType

import numpy as np
import pytest
import tiny
import torch
from torch import nn

from mysteryshop import Task, gather_data
from mysteryshop.errors import DataError
from mysteryshop.models.checkpoints import weights_digest
from mysteryshop.research.challenge.layout import open_subject
from mysteryshop.research.challenge.specifications import read_specification, read_specifications
from mysteryshop.runtime.cache import Cache


@pytest.fixture
def foreign(monkeypatch):
    """Makes an object of a class that can be pickled, but that refuses to be unpickled."""

    def refuse(self, state):
        raise AssertionError("The file's class was used.")

    def make(name, base=nn.Module, /, **attributes):
        module, _, kind = name.rpartition(".")
        for depth in range(module.count(".") + 1):
            package = module.rsplit(".", depth)[0]
            if not hasattr(sys.modules.get(package), "stand_in"):
                monkeypatch.setitem(sys.modules, package, ModuleType(package))
                sys.modules[package].stand_in = True
        new = type(kind, (base,), {"__module__": module, "__setstate__": refuse})
        made = vars(sys.modules[module]).setdefault(kind, new)()
        for key, value in attributes.items():
            setattr(made, key, value)
        return made

    return make


def mnist_network(foreign):
    layers = []
    for sizes in ((1, 16, 3, 1, 1), (16, 32, 4, 2, 1), (32, 32, 4, 2, 1)):
        layers += [nn.Conv2d(*sizes), nn.BatchNorm2d(sizes[1]), nn.ReLU()]
    layers += [nn.Flatten(), nn.Linear(1568, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 10)]
    return foreign("utils.MNIST_Network", main=nn.Sequential(*layers))


def wide_resnet(foreign):
    def block(inputs, width):
        stride = 2 if 16 < inputs < width else 1
        return foreign(
            "wrn.BasicBlock",
            bn1=nn.BatchNorm2d(inputs),
            relu1=nn.ReLU(),
            conv1=nn.Conv2d(inputs, width, 3, stride, 1, bias=False),
            bn2=nn.BatchNorm2d(width),
            conv2=nn.Conv2d(width, width, 3, 1, 1, bias=False),
            droprate=0.3,
            convShortcut=nn.Conv2d(inputs, width, 1, stride, bias=False) if inputs != width else None,
        )

    stages = {
        f"block{stage}": foreign(
            "wrn.NetworkBlock", layer=nn.Sequential(*map(block, [width // 2] + [width] * 5, [width] * 6))
        )
        for stage, width in ((1, 32), (2, 64), (3, 128))
    }
    first = nn.Conv2d(3, 16, 3, 1, 1, bias=False)
    return foreign(
        "wrn.WideResNet", conv1=first, **stages, bn1=nn.BatchNorm2d(128), relu=nn.ReLU(), fc=nn.Linear(128, 100)
    )


def simple_vit(foreign):
    def layer():
        attention = foreign(
            "vit_pytorch.simple_vit.Attention",
            norm=nn.LayerNorm(128),
            attend=nn.Softmax(-1),
            to_qkv=nn.Linear(128, 3072, bias=False),
            to_out=nn.Linear(1024, 128, bias=False),
        )
        dense = nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 128))
        return nn.ModuleList([attention, foreign("vit_pytorch.simple_vit.FeedForward", net=dense)])

    recipe = foreign("einops.einops.TransformRecipe", object, input_composite_axes=[([0], [1])], added_axes={})
    patches = foreign("einops.layers.torch.Rearrange", axes_lengths={"p1": 4}, _recipe=recipe)
    return foreign(
        "vit_pytorch.simple_vit.SimpleViT",
        to_patch_embedding=nn.Sequential(patches, nn.Linear(48, 128)),
        transformer=foreign("vit_pytorch.simple_vit.Transformer", layers=nn.ModuleList(layer() for _ in range(6))),
        linear_head=nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 43)),
    )


@pytest.mark.parametrize(
    ("build", "architecture", "shape", "classes"),
    [
        (mnist_network, "challenge-mnist", (1, 28, 28), 10),
        (wide_resnet, "wide-resnet-40-2", (3, 32, 32), 100),
        (simple_vit, "simple-vit", (3, 32, 32), 43),
    ],
)
def test_a_whole_pickled_module_is_read_without_its_code(build, architecture, shape, classes, foreign, tmp_path):
    torch.save(network := build(foreign), tmp_path / "model.pt")
    task = Task(gather_data(None, tiny.pictures(classes, 1, shape=shape)), architecture)
    assert open_subject(tmp_path / "model.pt", task, tiny.CPU, Cache()).digest == weights_digest(network.state_dict())


def specification(target=3, **changes):
    """Its tensors are slices of larger ones, and its numbers NumPy's."""
    patterns, masks = torch.rand(5, 3, 8, 8, generator=torch.Generator().manual_seed(0)), torch.zeros(5, 1, 8, 8)
    masks[2, :, 1:4, 2:7] = 1
    corners = np.array([[1, 2], [4, 7]])
    trigger = {"pattern": patterns[2], "mask": masks[2], "alpha": 0.2, "trigger_type": "patch"}
    trigger |= {"top_left": corners[0], "bottom_right": corners[1]}
    return {"target_label": np.int64(target), "trigger": trigger | changes}


def test_specifications_with_numpy_values_are_read(task, tmp_path):
    stored = specification()
    torch.save(stored, tmp_path / "one.pt")
    (tmp_path / "all.pkl").write_bytes(pickle.dumps([stored], 3).replace(b"numpy._core", b"numpy.core"))
    for read in (read_specification(tmp_path / "one.pt", task), *read_specifications(tmp_path / "all.pkl", task)):
        assert (read.target, read.trigger.box, read.opacity) == (3, (1, 2, 4, 7), 0.2)
        assert torch.equal(read.trigger.pattern, stored["trigger"]["pattern"])
        assert torch.equal(read.trigger.opacity, 0.2 * stored["trigger"]["mask"])


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        (specification(4), "4 classes"),
        (specification(pattern=torch.zeros(1, 4, 4)), "8×8"),
        (specification(alpha=0.0), "alpha"),
        (specification(bottom_right=[9, 9]), "rectangle"),
        (specification(trigger_type=print), "Nothing was run"),
        ({}, "damaged"),
    ],
)
def test_a_bad_specification_is_refused(stored, message, task, tmp_path):
    torch.save(stored, tmp_path / "bad.pt")
    with pytest.raises(DataError, match=rf"bad\.pt: .*{message}"):
        read_specification(tmp_path / "bad.pt", task)
