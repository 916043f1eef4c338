import pytest
import torch
from torch import nn

from mysteryshop.models.classifier import Classifier
from mysteryshop.models.folding import streamlined
from mysteryshop.models.wiring import trace_wiring

SHAPE = (1, 9, 12)


class Block(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.convolution, self.norm, self.relu = nn.Conv2d(1, 4, (3, 2), 2, 1), nn.BatchNorm2d(4), nn.ReLU()
        self.rest = nn.Sequential(nn.Flatten(), nn.Linear(140, 8, bias=False), nn.BatchNorm1d(8), nn.Linear(8, 3))
        self.wiring = wiring

    def forward(self, images):
        plain = self.convolution(images)
        normalised = self.norm(plain)
        skipped = {"chain": 0, "skips the norm": plain, "skips the ReLU": normalised}[self.wiring]
        return self.rest(self.relu(normalised) + skipped)


@pytest.mark.parametrize(("wiring", "norms_left"), [("chain", 0), ("skips the ReLU", 0), ("skips the norm", 2)])
def test_the_copy_computes_the_same_and_folds_only_where_that_holds(wiring, norms_left):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network, images = Block(wiring), torch.rand(16, *SHAPE, requires_grad=True)
        for tensor in (network.norm.weight, network.norm.bias, network.norm.running_mean, network.rest[2].running_var):
            nn.init.uniform_(tensor, 0.2, 2)
    model = Classifier(network, trace_wiring(network, SHAPE)).freeze()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    faster = streamlined(model, SHAPE)

    assert faster is not model
    assert sum(isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d) for layer in faster.modules()) == norms_left
    found, wanted = ((run(images), *torch.autograd.grad(run(images)[:, 0].sum(), images)) for run in (faster, model))
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert not network.relu.inplace
