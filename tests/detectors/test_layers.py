from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from mysteryshop.detectors.layers import Layers, overwriting
from mysteryshop.errors import Unsupported
from mysteryshop.models.architectures import build_network
from mysteryshop.models.classifier import Classifier
from mysteryshop.models.wiring import trace_wiring

SHAPE = (1, 8, 12)
IMAGES = torch.rand(3, *SHAPE, generator=torch.Generator().manual_seed(1))


class Awkward(nn.Module):
    """One in-place ReLU called twice, an in-place sum, a functional ReLU, a softmax, and perhaps a noted batch size."""

    def __init__(self, notes_size=False):
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1)
        self.relu, self.dense, self.head = nn.ReLU(inplace=True), nn.Linear(384, 6), nn.Linear(6, 3)
        self.notes_size = notes_size

    def forward(self, images):
        x = self.relu(self.first(images))
        total = self.second(x).tanh().clone()
        total += x
        x = self.relu(total).reshape(len(images) if self.notes_size else -1, 384)
        return self.head(F.relu(self.dense(x))).softmax(1)


def opened(make):
    torch.manual_seed(0)
    network = make()
    model = Classifier(network, trace_wiring(network, SHAPE)).freeze()
    return model, Layers(model, SHAPE)


@pytest.mark.parametrize(
    ("name", "count", "channels"),
    [
        ("small-cnn", 5, 64),
        ("resnet-18", 9, 512),
        ("convnext-v2", 8, 320),
        ("small-vit", 24, 192),
        ("simple-vit", 12, 128),
    ],
)
def test_built_in_networks_split_after_each_block(name, count, channels):
    model, layers = opened(lambda: build_network(name, SHAPE, 3, Path()))
    blocks = layers.blocks()
    assert (len(blocks), blocks[-1].channels) == (count, channels)
    chosen = [blocks[0], *blocks[-2:]]
    activities, logits = layers.read(IMAGES, chosen)
    torch.testing.assert_close(logits, model(IMAGES))
    for layer, activity in zip(chosen, activities, strict=True):
        assert activity.leaving.shape == (3, *layer.shape)
        torch.testing.assert_close(layers.finish(layer, activity.leaving), logits)


def test_activity_is_safe_from_in_place_changes_and_calls_are_told_apart():
    model, layers = opened(Awkward)
    assert [(layer.function, layer.call) for layer in layers.blocks()] == [("relu", 0), ("relu", 1), ("relu", 2)]
    convolution = next(layer for layer in layers.every if layer.function == "conv2d")
    (before, first, second), _ = layers.read(IMAGES, [convolution, *layers.blocks()[:2]])
    expected = model.network.first(IMAGES)
    assert expected.min() < 0
    torch.testing.assert_close([before.leaving, first.entering, first.leaving], [expected, expected, expected.relu()])
    torch.testing.assert_close(second.entering, model.network.second(first.leaving).tanh() + first.leaving)

    layers.finish(convolution, before.leaving)
    torch.testing.assert_close(before.leaving, expected)


@pytest.mark.parametrize(("notes_size", "prefix_images"), [(False, 2), (True, 30)])
def test_the_suffix_passes_gradients_and_skips_the_prefix_where_it_can(notes_size, prefix_images):
    model, layers = opened(lambda: Awkward(notes_size))
    network, layer, sizes = model.network, layers.blocks()[1], []
    network.first.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    activations = torch.rand(30, *layer.shape, requires_grad=True)
    logits, expected = layers.finish(layer, activations), network.head(network.dense(activations.flatten(1)).relu())
    torch.testing.assert_close(logits, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), activations) for each in (logits, expected)))
    assert sizes[-1] == prefix_images


def test_a_layer_inside_a_block_can_be_overwritten_but_is_no_place_to_split():
    model, layers = opened(Awkward)
    (branch,) = [layer for layer in layers.every if layer.function == "tanh"]
    with overwriting({branch: lambda activity: activity.leaving * 0}):
        logits = model(IMAGES)
    network = model.network
    torch.testing.assert_close(logits, network.head(network.dense(network.first(IMAGES).relu().flatten(1)).relu()))
    with pytest.raises(Unsupported, match="cannot be split"):
        layers.finish(branch, torch.zeros(3, *branch.shape))


def test_a_failed_change_leaves_the_model_as_it_was():
    model, layers = opened(Awkward)
    expected = model(IMAGES)
    with pytest.raises(ZeroDivisionError), overwriting({layers.blocks()[0]: lambda _: 1 / 0}):
        model(IMAGES)
    assert not torch.overrides.has_torch_function([IMAGES])
    assert model(IMAGES).equal(expected)


def test_a_linear_model_has_no_blocks():
    _, layers = opened(lambda: nn.Sequential(nn.Flatten(), nn.Linear(96, 3)))
    with pytest.raises(Unsupported, match="inner layers"):
        layers.blocks()
