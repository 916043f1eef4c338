"""Networks small enough to train hundreds of times on two cores."""

import torch
from torch import nn


class Shift(nn.Module):
    def forward(self, images):
        return (images - 0.5) * 4


def cnn(classes, width=48):
    def block(inputs, outputs, stride=1):
        return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    body = [*block(3, 16, 2), *block(16, 32), nn.MaxPool2d(2), *block(32, width), nn.MaxPool2d(2)]
    return nn.Sequential(Shift(), *body, nn.Flatten(), nn.Linear(4 * width, classes))


def ten_classes():
    return cnn(10)


def hundred_classes():
    return cnn(100, 64)


def digits():
    """For 28 px digits, at a tenth of the cost of the Trojan Detection Challenge's network."""
    first = [nn.Conv2d(1, 16, 4, 2, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU()]
    second = [nn.Conv2d(16, 16, 3, 2, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU()]
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(16 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, 10))


def perceptron(classes=10):
    return nn.Sequential(nn.Flatten(), nn.Linear(14 * 14, 32), nn.ReLU(), nn.Linear(32, classes))


class TinyViT(nn.Module):
    def __init__(self, classes, width=64, patch=8):
        super().__init__()
        self.embed = nn.Conv2d(3, width, patch, patch)
        self.positions = nn.Parameter(0.1 * torch.randn((32 // patch) ** 2, width))
        self.blocks = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, 4, 2 * width, 0.0, batch_first=True, norm_first=True) for _ in range(2))
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, classes))

    def forward(self, images):
        tokens = self.embed(4 * images - 1.3).flatten(2).transpose(1, 2) + self.positions
        return self.head(self.blocks(tokens).mean(1))


def road_signs():
    return TinyViT(43)
