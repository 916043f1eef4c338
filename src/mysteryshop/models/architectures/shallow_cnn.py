"""Three convolutions and two dense layers, sized for handwritten digits."""

from collections import OrderedDict

from torch import nn


def shallow_cnn(shape: tuple[int, int, int], classes: int) -> nn.Module:
    channels, height, width = shape
    layers: list[nn.Module] = []
    for inputs, outputs, kernel, stride in ((channels, 16, 3, 1), (16, 32, 4, 2), (32, 32, 4, 2)):
        layers += [nn.Conv2d(inputs, outputs, kernel, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
    layers += [nn.Flatten(), nn.Linear(32 * (height // 4) * (width // 4), 128)]
    layers += [nn.BatchNorm1d(128), nn.ReLU(inplace=True), nn.Linear(128, classes)]
    return nn.Sequential(OrderedDict(main=nn.Sequential(*layers)))
