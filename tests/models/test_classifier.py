import copy
from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from tiny import RECIPE, pictures, trained
from torch import nn
from torch.nn import functional as F

from mysteryshop import Task, gather_data, scan
from mysteryshop.errors import ModelError, TaskError, Unsupported
from mysteryshop.models.classifier import Classifier
from mysteryshop.models.wiring import trace_wiring

SHAPE = (3, 4, 6)
IMAGES = torch.rand(5, *SHAPE, generator=torch.Generator().manual_seed(1))


@dataclass(slots=True)
class Output:
    a: object
    b: object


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


def wrap(network, *normalisation, classes=None):
    return Classifier(copy.deepcopy(network), trace_wiring(network, SHAPE, classes), *normalisation).freeze()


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
    "features first": {"ending": lambda x: (x.repeat(1, 2), x)},
    "nested": {"ending": lambda x: {"loss": x.sum(), "rest": [None, (x.argmax(1), {7: x.softmax(1)})]}},
    "named tuple": {"ending": lambda x: namedtuple("Output", "aux main")(-x, x)},
    "dataclass": {"ending": lambda x: Output(x.repeat(1, 2), x)},
    "distribution": {"ending": lambda x: ("text", torch.distributions.Categorical(probs=x.softmax(1)))},
    "softmax by hand": {"ending": lambda x: x.exp() / x.exp().sum(1, keepdim=True)},
    "a later softmax": {"ending": lambda x: (x.softmax(1), (2 * x).softmax(1))},
    "squeeze": {"flatten": lambda x: x.flatten(1).squeeze()},
    "squeeze and softmax": {"flatten": lambda x: x.flatten(1).squeeze(), "ending": nn.Softmax(1)},
    "view": {"flatten": lambda x: x.view(len(x), -1)},
    "attention": {"flatten": lambda x: x.flatten(1).softmax(1)},
    "softmax over a vector": {"flatten": lambda x: x.flatten(1) * torch.arange(16.0).softmax(0)},
}


@pytest.mark.parametrize("options", NETWORKS.values(), ids=NETWORKS)
def test_logits_features_and_gradients_are_found(options):
    network = Net(**options)
    classifier = wrap(network, classes=3)
    images = IMAGES.clone().requires_grad_()
    features, logits = classifier.features_and_logits(images)
    expected = network.head(network.features(images))
    torch.testing.assert_close(features, network.features(images))
    torch.testing.assert_close(logits, expected)
    torch.testing.assert_close(*(torch.autograd.grad(scores[:, 0].sum(), images) for scores in (logits, expected)))
    assert (classifier.wiring.head, classifier.wiring.outputs) == ("head", 3)
    assert not classifier.head._forward_pre_hooks
    torch.testing.assert_close(classifier.features_and_logits(IMAGES[:1]), (features[:1], logits[:1]))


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


class Written(nn.Module):
    """For two classes of grey images, with `forward` as its user wrote it."""

    def __init__(self, forward, outputs):
        super().__init__()
        self.convolution, self.written = nn.Conv2d(1, 4, 3, 2, 1), forward
        self.aux, self.narrow, self.head = nn.Linear(64, outputs), nn.Linear(64, 2), nn.Linear(64, outputs)
        self.last, self.library = nn.Linear(2, 2), F  # a module cannot be copied

    def train(self, mode=True):
        super().train(mode)

    def features(self, images):
        maps = self.convolution(images).relu()
        return maps.view(len(maps), -1)

    def logits(self, images):
        return self.head(self.features(images))

    def forward(self, images):
        return self.written(self, images)


WRITTEN = {
    "view": (2, Written.logits),
    "in place": (2, lambda net, x: net.logits(x.mul_(2).div_(2))),
    "auxiliary head": (2, lambda net, x: (net.aux(net.features(x)), net.logits(x)) if net.training else net.logits(x)),
    "softmax unless training": (2, lambda net, x: net.logits(x) if net.training else net.logits(x).softmax(1)),
    "no_grad": (2, lambda net, x: net.head(torch.no_grad()(net.features)(x))),
    "detach": (2, lambda net, x: net.head(net.features(x).detach())),
    "one logit": (1, Written.logits),
    "one logit, squeezed": (1, lambda net, x: net.logits(x).squeeze()),
    "sigmoid": (1, lambda net, x: net.logits(x).sigmoid_()),
    "sigmoid, squeezed": (1, lambda net, x: torch.sigmoid(net.logits(x).squeeze())),
    "sigmoid by hand": (1, lambda net, x: 1 / (1 + (-net.logits(x)).exp())),
    "sigmoid beside features": (1, lambda net, x: {"z": net.features(x), "p": net.logits(x).sigmoid()[:, 0]}),
}


@pytest.mark.parametrize(("outputs", "forward"), WRITTEN.values(), ids=WRITTEN)
def test_code_that_works_in_plain_pytorch_trains_and_gives_gradients(outputs, forward):
    data = gather_data(*(pictures(2, 100, shape=(1, 8, 8), noise=0.05, seed=seed) for seed in (0, 1)))
    recipe = RECIPE.model_copy(update={"epochs": 5, "optimizer": "adam"})
    task = Task(data, lambda: Written(forward, outputs), recipe)
    model, images = task.with_weights(trained(task)), data.test.floats()
    assert (model.predict(images.split(199)).argmax(1) == data.test.labels).float().mean() > 0.95

    features, logits = model.features_and_logits(images.requires_grad_())
    expected = F.pad(model.network.logits(images.clone(memory_format=torch.contiguous_format)), (2 - outputs, 0))
    torch.testing.assert_close((logits, model.head(features)), (expected, expected))
    torch.testing.assert_close(*(torch.autograd.grad(scores[:, 1].sum(), images) for scores in (logits, expected)))


def test_a_scan_reads_a_sigmoid_as_its_logit(tmp_path):
    data = gather_data(*(pictures(2, 100, shape=(1, 8, 8), seed=seed) for seed in (0, 1)))
    tasks = [Task(data, lambda n=name: Written(WRITTEN[n][1], 1), RECIPE) for name in ("one logit", "sigmoid")]
    torch.save(trained(tasks[0]), tmp_path / "model.pt")
    first, second = (scan(tmp_path / "model.pt", task).models[0] for task in tasks)
    assert first.verdict == second.verdict != "error"
    assert first.score == pytest.approx(second.score, abs=0.05)


def test_features_as_wide_as_the_scores_are_told_from_them():
    network = Written(lambda net, x: (hidden := net.narrow(net.features(x)), net.last(hidden.relu())), 2)
    assert trace_wiring(network, (1, 8, 8), 2).head == "last"


def test_of_two_heads_the_first_counts_and_otherwise_it_is_an_error():
    def heads(net, images):
        return net.logits(images), net.aux(net.features(images))

    assert trace_wiring(Written(heads, 2), (1, 8, 8), 2).head == "head"
    with pytest.raises(TaskError, match="could be the class scores, at '1' and '2'"):
        trace_wiring(Written(lambda net, x: (net.features(x), *heads(net, x)), 2), (1, 8, 8), 2)
    with pytest.raises(TaskError, match="has 2 outputs, but the data has 5 classes"):
        trace_wiring(Written(heads, 2), (1, 8, 8), 5)


def test_lazy_layers_in_a_function_get_their_size():
    data = gather_data(*(pictures(2, 10, seed=seed) for seed in (0, 1)))
    task = Task(data, lambda: nn.Sequential(nn.Flatten(), nn.LazyLinear(2)), RECIPE)
    assert trained(task)["1.weight"].shape == (2, 192)
