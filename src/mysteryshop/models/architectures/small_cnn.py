"""A five-layer convolutional network that trains quickly on a CPU."""

from collections import OrderedDict

from torch import nn


def small_cnn(shape: tuple[int, int, int], classes: int) -> nn.Module:
    channels, side = shape[0], min(shape[1:])
    stride = max(1, side // 32)  # large images cost little more than those of 32 px
    kernel = 3 if stride == 1 else 2 * (stride // 2) + 3
    side = -(-side // stride)
    layers = _convolution(channels, 16, kernel, stride)
    for inputs, outputs, pool_first in ((16, 32, True), (32, 48, True), (48, 64, False), (64, 64, True)):
        if pool_first and side >= 8:
            layers.append(nn.MaxPool2d(2))
            side //= 2
        layers += _convolution(inputs, outputs)
    return nn.Sequential(
        OrderedDict(
            features=nn.Sequential(*layers),
            pool=nn.AdaptiveAvgPool2d(1),
            flatten=nn.Flatten(),
            head=nn.Linear(64, classes),
        )
    )


def _convolution(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> list[nn.Module]:
    return [
        nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    ]
