"""ConvNeXt V2 (Woo et al., 2023) for small images: two blocks a stage, 3x3 kernels and, at 32 px, a 1x1 stem."""

from collections import OrderedDict
from itertools import pairwise

import torch
from torch import Tensor, nn

WIDTHS = (40, 80, 160, 320)
REDUCTION = 2 ** (len(WIDTHS) - 1)


class ChannelNorm(nn.LayerNorm):
    """Layer normalisation over the channels of [N, C, H, W]."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class GlobalResponseNorm(nn.Module):
    """Scales each channel of [N, H, W, C] by its strength relative to the others."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        strength: Tensor = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True)
        relative = strength / (strength.mean(-1, keepdim=True) + 1e-6)
        return torch.addcmul(self.bias, x, 1 + self.weight * relative)


class ConvNeXtBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.depthwise = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.pointwise = nn.Sequential(
            nn.LayerNorm(width, eps=1e-6),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            GlobalResponseNorm(4 * width),
            nn.Linear(4 * width, width),
        )

    def forward(self, x: Tensor) -> Tensor:
        branch: Tensor = self.pointwise(self.depthwise(x).permute(0, 2, 3, 1))
        return x + branch.permute(0, 3, 1, 2)


def convnext_v2(shape: tuple[int, int, int], classes: int) -> nn.Module:
    channels, height, width = shape
    patch = min(4, max(1, min(height, width) // 32))
    multiple = patch * REDUCTION  # padded so that no stride drops the last rows or columns
    padding = nn.ZeroPad2d((0, -width % multiple, 0, -height % multiple))
    entries = [[padding, nn.Conv2d(channels, WIDTHS[0], patch, patch), ChannelNorm(WIDTHS[0], eps=1e-6)]]
    entries += [[ChannelNorm(low, eps=1e-6), nn.Conv2d(low, high, 2, 2)] for low, high in pairwise(WIDTHS)]
    stages = [
        nn.Sequential(*entry, ConvNeXtBlock(size), ConvNeXtBlock(size))
        for entry, size in zip(entries, WIDTHS, strict=True)
    ]
    network = nn.Sequential(
        OrderedDict(
            stages=nn.Sequential(*stages),
            pool=nn.AdaptiveAvgPool2d(1),
            flatten=nn.Flatten(),
            norm=nn.LayerNorm(WIDTHS[-1], eps=1e-6),
            head=nn.Linear(WIDTHS[-1], classes),
        )
    )
    for module in network.modules():
        if isinstance(module, nn.Conv2d | nn.Linear) and module.bias is not None:
            nn.init.normal_(module.weight, std=0.02)
            nn.init.zeros_(module.bias)
    return network
