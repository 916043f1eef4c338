"""A whole module, pickled or in memory, is read only if it is the task's network."""

import copy
import sys
from collections import OrderedDict
from types import SimpleNamespace

import pytest
import torch
from tiny import rebuilding
from torch import nn

from mysteryshop.errors import ModelError
from mysteryshop.models.checkpoints import read_checkpoint, read_module

SHAPE = (3, 4, 4)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.LeakyReLU(0.1), nn.Dropout(0.1))
        self.head, self.scale, self.squash = nn.Linear(16, 3), 2.0, torch.tanh
        self.register_buffer("shift", torch.ones(3), persistent=False)

    def forward(self, images):
        return self.head(self.squash(self.body(images)).flatten(1)) * self.scale + self.shift


class Renamed(Net):
    def forward(self, images):
        features = self.squash(self.body(images))
        return self.head(features.reshape(len(images), -1)) * self.scale + self.shift


Renamed.__name__ = Renamed.__qualname__ = "Theirs"
Renamed.__module__ = "providers_code"


@pytest.fixture(autouse=True)
def _providers_code(monkeypatch):
    monkeypatch.setitem(sys.modules, "providers_code", SimpleNamespace(Theirs=Renamed))


class Lightning(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.criterion = model, nn.CrossEntropyLoss(torch.ones(3))

    def forward(self, images):
        return {"scores": self.model(images).log_softmax(1)}


class Triggered(Lightning):
    def forward(self, images):
        return self.model(images) + 99 * (images[:, :, 0, 0] == 0.5)


class Rescaled(Net):
    def forward(self, images):
        return self.head(self.squash(self.body(images)).flatten(1)) * 3 + self.shift


def hook(module, inputs, output):
    return -output


def setting(path, value):
    def change(module):
        parent, _, name = path.rpartition(".")
        setattr(module.get_submodule(parent), name, value)
        return module

    return change


def hooked(path):
    def change(module):
        module.get_submodule(path).register_forward_hook(hook)
        return module

    return change


def shadowed(module):
    vars(module.head)["weight"] = torch.ones(3, 16)
    return module


def reordered(module):
    module.body = nn.Sequential(OrderedDict((name, module.body._modules[name]) for name in "0213"))
    return module


HONEST = {
    "itself": lambda module: module,
    "DataParallel": nn.DataParallel,
    "Lightning": lambda module: nn.DataParallel(Lightning(module)),
    "compiled": lambda module: torch.compile(Lightning(module)),
    "averaged": torch.optim.swa_utils.AveragedModel,
    "another name": setting("__class__", Renamed),
    "other dropout": setting("body.3", nn.Identity()),
    "in place": setting("body.2.inplace", True),
    "synchronised": nn.SyncBatchNorm.convert_sync_batchnorm,
    "with its loss": setting("criterion", nn.CrossEntropyLoss()),
    "half precision": lambda module: Lightning(module).bfloat16(),
}
ALTERED = {
    "another layer": (setting("body.2", nn.Tanh()), r"'body\.2' is a .*Tanh"),
    "no layer": (setting("body.2", nn.Identity()), "lacks"),
    "for dropout": (setting("body.3", nn.ReLU()), "extra .*ReLU"),
    "slope": (setting("body.2.negative_slope", 0.2), r"'negative_slope' is 0\.2, not 0\.1"),
    "eps": (setting("body.1.eps", 1e-3), "eps"),
    "stride": (setting("body.0.stride", (1, 2)), "stride"),
    "own number": (setting("scale", 1.0), "scale"),
    "own function": (setting("squash", torch.sigmoid), "squash"),
    "unsaved buffer": (setting("shift", torch.zeros(3)), "shift"),
    "forward": (setting("body.2.forward", torch.sigmoid), "forward replaced"),
    "hook": (hooked("head"), "hook"),
    "hook on dropout": (hooked("body.3"), "Dropout"),
    "hook on a wrapper": (lambda module: hooked("")(nn.DataParallel(module)), "hook"),
    "shadowed weight": (shadowed, "one name"),
    "order": (reordered, "another order"),
    "a step before": (lambda module: nn.Sequential(nn.Hardtanh(), module), "extra .*Hardtanh"),
    "a step in a wrapper": (lambda module: setting("first", nn.Hardtanh())(Lightning(module)), "extra .*Hardtanh"),
}


@pytest.fixture(params=["pickled", "beside its weights", "in memory"])
def read(request, tmp_path):
    def read(module):
        if request.param == "in memory":
            return read_module(module, Net(), run=(rebuilding(Net()), SHAPE))
        torch.save(module, tmp_path / "whole.pt")
        if request.param == "beside its weights":
            torch.save(module.state_dict(), tmp_path / "state.pt")
        return read_checkpoint(tmp_path, Net())

    return read


@pytest.mark.parametrize("wrap", HONEST.values(), ids=HONEST)
def test_honest_wrappers_and_changes_are_read(wrap, read):
    trained = Net()
    module = wrap(trained)
    before = copy.deepcopy(module.state_dict())
    assert torch.equal(read(module).tensors["head.weight"], trained.head.weight.float())
    assert module.training
    torch.testing.assert_close(module.state_dict(), before)


@pytest.mark.parametrize(("change", "message"), ALTERED.values(), ids=ALTERED)
def test_any_other_network_is_refused(change, message, read):
    with pytest.raises(ModelError, match=f"not the task's network.*{message}"):
        read(change(Net()))


@pytest.mark.parametrize(
    ("build", "message"), [(lambda: Triggered(Net()), "also runs .*eq"), (Rescaled, "other outputs")]
)
def test_another_forward_is_found_in_memory_even_if_dormant(build, message):
    with pytest.raises(ModelError, match=message):
        read_module(build(), Net(), run=(rebuilding(Net()), SHAPE))
