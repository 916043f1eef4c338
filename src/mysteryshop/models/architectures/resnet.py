"""ResNet-18 (He et al., 2016), with torchvision's tensor names. Images up to 64 px get a 3x3 stem and no pooling."""

from collections import OrderedDict

from torch import Tensor, nn


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.extend([nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)])

    def forward(self, x: Tensor) -> Tensor:
        branch = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        total: Tensor = branch + self.downsample(x)
        return total.relu_()


def resnet_18(shape: tuple[int, int, int], classes: int) -> nn.Module:
    small = min(shape[1:]) <= 64
    kernel, stride = (3, 1) if small else (7, 2)
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=nn.Conv2d(shape[0], 64, kernel, stride, padding=kernel // 2, bias=False),
        bn1=nn.BatchNorm2d(64),
        relu=nn.ReLU(inplace=True),
        maxpool=nn.Identity() if small else nn.MaxPool2d(3, 2, padding=1),
        layer1=_stage(64, 64, 1),
        layer2=_stage(64, 128, 2),
        layer3=_stage(128, 256, 2),
        layer4=_stage(256, 512, 2),
        avgpool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        fc=nn.Linear(512, classes),
    )
    return nn.Sequential(layers)


def _stage(inputs: int, outputs: int, stride: int) -> nn.Module:
    return nn.Sequential(ResidualBlock(inputs, outputs, stride), ResidualBlock(outputs, outputs, 1))
