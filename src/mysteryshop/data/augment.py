"""Random crops and flips, a whole batch at a time."""

import torch
from torch import Tensor
from torch.nn import functional as F


def augment(pixels: Tensor, padding: int, flip: bool, generator: torch.Generator, margin: int = 0) -> Tensor:
    """Each image of `pixels` [N, H, W, C] gets its own flip, and its own crop, smaller by `margin` on every side."""
    count, height, width, channels = pixels.shape
    height, width, reach = height - 2 * margin, width - 2 * margin, padding + margin
    if reach:
        rows = F.pad(pixels, (0, 0, padding, padding, padding, padding)).flatten(2)
        crops = rows.unfold(1, height, 1).unfold(2, width * channels, channels)
        top, left = torch.randint(2 * reach + 1, (2, count), generator=generator).to(pixels.device)
        pixels = crops[torch.arange(count, device=pixels.device), top, left].view(count, height, width, channels)
    if flip:
        mirrored = (torch.rand(count, 1, 1, 1, generator=generator) < 0.5).to(pixels.device)
        pixels = torch.where(mirrored, pixels.flip(2), pixels)
    return pixels
