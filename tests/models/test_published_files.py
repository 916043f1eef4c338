"""Files that other people trained and published reach the accuracy stated for them."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pyarrow import parquet

from mysteryshop.models.architectures import build_network
from mysteryshop.models.checkpoints import read_checkpoint
from mysteryshop.models.classifier import Classifier
from mysteryshop.models.wiring import trace_wiring

SHARED = Path(__file__).parents[3] / "shared"
COUNT = 500

pytestmark = pytest.mark.skipif(
    not (SHARED / "checkpoints").is_dir(), reason="the published checkpoints are not in ../shared"
)


def cifar10():
    table = parquet.read_table(SHARED / "data/cifar10/test.parquet")[:COUNT]
    pixels = np.stack([Image.open(io.BytesIO(cell["bytes"])) for cell in table["img"].to_pylist()])
    return torch.tensor(pixels).permute(0, 3, 1, 2) / 255, torch.tensor(table["label"].to_pylist())


def mnist():
    with np.load(SHARED / "data/mnist.npz") as arrays:
        return torch.tensor(arrays["x_test"][:COUNT, None]) / 255, torch.tensor(arrays["y_test"][:COUNT])


@pytest.mark.parametrize(
    ("name", "data", "normalisation", "accuracy"),
    [
        ("i-bau/badnets_8_02_ckpt.pth", cifar10, (), 0.850),
        ("i-bau/trojan_wm_2_02_ckpt.pth", cifar10, (), 0.846),
        ("badnets-pytorch/badnet-MNIST.pth", mnist, ([0.5], [0.5]), 0.982),
        ("resnet-cifar10/resnet20-12fca82f.th", cifar10, ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]), 0.928),
    ],
)
def test_stated_accuracy(name, data, normalisation, accuracy):
    path = SHARED / "checkpoints" / name
    images, labels = data()
    shape = tuple(images.shape[1:])
    network = build_network("architecture.py:build", shape, 10, path.parent)
    network.load_state_dict(read_checkpoint(path, network).tensors, strict=True)
    logits = Classifier(network, trace_wiring(network, shape), *normalisation).freeze().predict(images.split(50))
    assert (logits.argmax(1) == labels).float().mean().item() == pytest.approx(accuracy, abs=0.0021)
