from pathlib import Path

import pytest
import torch
from torch import nn


@pytest.fixture
def network() -> nn.Module:
    """Tiny, with statistics that have moved from their defaults."""
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 3))
    network(torch.rand(8, 3, 4, 4))
    return network.eval()


@pytest.fixture
def weights(network: nn.Module) -> dict[str, torch.Tensor]:
    """Unlike the template's in every value, so that returning the template cannot pass a test."""
    return {name: tensor + 1 for name, tensor in network.state_dict().items()}


@pytest.fixture
def file(tmp_path: Path) -> Path:
    """With no suffix, since formats are told by content."""
    return tmp_path / "delivery"
