from collections import OrderedDict

from torch import nn


def _convolution(inputs, outputs, kernel=3, stride=1):
    return [
        nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    ]


def small_cnn(shape, classes):
    channels, side = (shape[0], min(shape[1:]))
    stride = max(1, side // 32)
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


def build_model():
    return small_cnn((3, 8, 8), 4)
