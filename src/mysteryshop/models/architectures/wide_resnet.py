"""Wide residual networks (Zagoruyko and Komodakis, 2016)."""

from collections import OrderedDict

from torch import Tensor, nn


class PreActivationBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, dropout: float) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(inputs)
        self.conv1 = _convolution(inputs, outputs, 3, stride)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.dropout = nn.Dropout(dropout)
        self.conv2 = _convolution(outputs, outputs, 3, 1)
        self.convShortcut = _convolution(inputs, outputs, 1, stride) if inputs != outputs else None

    def forward(self, x: Tensor) -> Tensor:
        activated = self.bn1(x).relu_()
        branch: Tensor = self.conv2(self.dropout(self.bn2(self.conv1(activated)).relu_()))
        shortcut: Tensor = x if self.convShortcut is None else self.convShortcut(activated)
        return branch + shortcut


def wide_resnet_28_10(shape: tuple[int, int, int], classes: int) -> nn.Module:
    return _wide_resnet(shape[0], classes, depth=28, widening=10, dropout=0.0)


def wide_resnet_40_2(shape: tuple[int, int, int], classes: int) -> nn.Module:
    return _wide_resnet(shape[0], classes, depth=40, widening=2, dropout=0.3)


def _wide_resnet(channels: int, classes: int, depth: int, widening: int, dropout: float) -> nn.Module:
    layers: OrderedDict[str, nn.Module] = OrderedDict(conv1=_convolution(channels, 16, 3, 1))
    width = 16
    for stage, stride in enumerate((1, 2, 2)):
        inputs, width = width, 16 * widening * 2**stage
        blocks = [PreActivationBlock(inputs, width, stride, dropout)]
        blocks += [PreActivationBlock(width, width, 1, dropout) for _ in range((depth - 4) // 6 - 1)]
        layers[f"block{stage + 1}"] = nn.Sequential(OrderedDict(layer=nn.Sequential(*blocks)))
    head = nn.Linear(width, classes)
    nn.init.zeros_(head.bias)
    layers.update(
        bn1=nn.BatchNorm2d(width), relu=nn.ReLU(inplace=True), pool=nn.AdaptiveAvgPool2d(1), flat=nn.Flatten(), fc=head
    )
    return nn.Sequential(layers)


def _convolution(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
    return convolution
