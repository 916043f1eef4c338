import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from mysteryshop.errors import ModelError, TaskError, Unsupported
from mysteryshop.models.classifier import Classifier, trace_wiring

SHAPE = (3, 4, 6)
IMAGES = torch.rand(5, *SHAPE, generator=torch.Generator().manual_seed(1))


class Net(nn.Module):
    def __init__(self, ending=lambda logits: logits, flatten=lambda maps: maps.flatten(1)):
        super().__init__()
        self.head = nn.Linear(6, 3)  # not the last to be declared
        self.convolution = nn.Conv2d(3, 2, 3)
        self.hidden = nn.Linear(16, 6)
        self.ending, self.flatten = ending, flatten

    def features(self, images):
        return self.hidden(self.flatten(self.convolution(images))).relu()

    def forward(self, images):
        return self.ending(self.head(self.features(images)))


def wrap(network, *normalisation):
    return Classifier(copy.deepcopy(network), trace_wiring(network, SHAPE), *normalisation).freeze()


NETWORKS = {
    "logits": {},
    "softmax module": {"ending": nn.Softmax(1)},
    "log-softmax module": {"ending": nn.LogSoftmax(1)},
    "softmax function": {"ending": lambda x: F.softmax(x, dim=1)},
    "log-softmax function": {"ending": lambda x: torch.log_softmax(input=x, dim=-1)},
    "log of softmax": {"ending": lambda x: x.softmax(1).log()},
    "tuple": {"ending": lambda x: (x, x.sum())},
    "logits beside probabilities": {"ending": lambda x: (x, x.softmax(1))},
    "dictionary": {"ending": lambda x: {"extra": x + 1, "logits": x}},
    "object": {"ending": lambda x: SimpleNamespace(logits=x)},
    "view": {"flatten": lambda x: x.view(len(x), -1)},
    "attention": {"flatten": lambda x: x.flatten(1).softmax(1)},
    "softmax over a vector": {"flatten": lambda x: x.flatten(1) * torch.arange(16.0).softmax(0)},
}


@pytest.mark.parametrize("options", NETWORKS.values(), ids=NETWORKS)
def test_logits_features_and_gradients_are_found(options):
    network = Net(**options)
    classifier = wrap(network)
    images = IMAGES.clone().requires_grad_()
    features, logits = classifier.features_and_logits(images)
    expected = network.head(network.features(images))
    torch.testing.assert_close(features, network.features(images))
    torch.testing.assert_close(logits, expected)
    torch.testing.assert_close(*(torch.autograd.grad(scores[:, 0].sum(), images) for scores in (logits, expected)))
    assert (classifier.wiring.head, classifier.wiring.outputs) == ("head", 3)
    assert not classifier.head._forward_pre_hooks


def test_channels_last_is_used_unless_the_network_rejects_it():
    assert trace_wiring(Net(), SHAPE).channels_last
    assert not trace_wiring(Net(**NETWORKS["view"]), SHAPE).channels_last


def test_pixels_are_normalised_by_channel():
    network, mean, std = Net(), torch.tensor([0.1, 0.2, 0.3]), torch.tensor([0.5, 1, 2])
    expected = network((IMAGES - mean[:, None, None]) / std[:, None, None])
    torch.testing.assert_close(wrap(network, mean.tolist(), std.tolist()).predict(IMAGES.split(2)), expected)


def test_a_network_without_a_linear_head_predicts_but_has_no_features():
    classifier = wrap(nn.Sequential(nn.Conv2d(3, 7, 1), nn.AdaptiveAvgPool2d(1)))
    assert classifier.predict([IMAGES]).shape == (5, 7)
    with pytest.raises(Unsupported, match="last linear layer"):
        classifier.features_and_logits(IMAGES)


def test_tracing_leaves_the_network_as_it_was(network):
    before = copy.deepcopy(network.train().state_dict())
    trace_wiring(network, (3, 4, 4))
    torch.testing.assert_close(network.state_dict(), before)
    assert network.training
    assert network[0].weight.grad is None


def test_wrong_images_and_infinite_outputs_are_errors():
    with pytest.raises(TaskError, match="1×4×6"):
        trace_wiring(Net(), (1, 4, 6))
    with pytest.raises(ModelError, match="NaN or infinite"):
        wrap(Net(lambda logits: logits / 0)).predict([IMAGES])
