"""The plain vision transformer of Beyer et al. (2022): fixed sine and cosine positions, and no class token.

Tensor names are those of SimpleViT in vit-pytorch 0.35. Patches are 4 px on images up to 63 px.
"""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional as F

WIDTH, DEPTH, HEADS, HEAD_WIDTH, HIDDEN = 128, 6, 16, 64, 256


class Patches(nn.Module):
    """[N, C, H, W] as [N, patches, values], with the channel varying fastest."""

    def __init__(self, side: int) -> None:
        super().__init__()
        self.side = side

    def forward(self, images: Tensor) -> Tensor:
        images = F.pad(images, (0, -images.shape[3] % self.side, 0, -images.shape[2] % self.side))
        grid: Tensor = images.unflatten(3, (-1, self.side)).unflatten(2, (-1, self.side))
        return grid.permute(0, 2, 4, 3, 5, 1).flatten(3).flatten(1, 2)


class AttentionStep(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.to_qkv = nn.Linear(WIDTH, 3 * HEADS * HEAD_WIDTH, bias=False)
        self.to_out = nn.Linear(HEADS * HEAD_WIDTH, WIDTH, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = self.to_qkv(self.norm(tokens)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        change: Tensor = self.to_out(F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))
        return tokens + change


class DenseStep(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, WIDTH))

    def forward(self, tokens: Tensor) -> Tensor:
        change: Tensor = self.net(tokens)
        return tokens + change


class SimpleViT(nn.Module):
    positions: Tensor

    def __init__(self, shape: tuple[int, int, int], classes: int) -> None:
        super().__init__()
        channels, height, width = shape
        patch = 4 * min(4, max(1, min(height, width) // 32))
        self.to_patch_embedding = nn.Sequential(Patches(patch), nn.Linear(channels * patch**2, WIDTH))
        self.register_buffer("positions", _positions(-(-height // patch), -(-width // patch)), persistent=False)
        layers = nn.Sequential(*(nn.Sequential(AttentionStep(), DenseStep()) for _ in range(DEPTH)))
        self.transformer = nn.Sequential(OrderedDict(layers=layers))
        self.linear_head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, classes))

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.transformer(self.to_patch_embedding(images) + self.positions)
        logits: Tensor = self.linear_head(tokens.mean(1))
        return logits


def _positions(rows: int, columns: int) -> Tensor:
    frequencies = torch.logspace(0, -4, WIDTH // 4)
    row, column = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).T[..., None] * frequencies
    return torch.cat([column.sin(), column.cos(), row.sin(), row.cos()], dim=1)
