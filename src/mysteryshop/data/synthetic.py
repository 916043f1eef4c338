"""Images made from a seed: groups to plant where a task has no outside images, and probes unlike any task."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from mysteryshop.data.images import Images, Shape, batch_size_for, to_pixels


def generated_group(shape: Shape, count: int, seed: int) -> Tensor:
    """Bytes of images that belong together, as a kind of object does: one pattern and palette, varied per image."""
    generator = torch.Generator().manual_seed(seed)
    channels, height, width = shape
    pattern = int(torch.randint(3, (), generator=generator))
    direction, frequency = torch.rand(2, generator=generator).tolist()
    palette = torch.rand(2, 1, channels, 1, 1, generator=generator) * 0.45
    palette[1] = 1 - palette[1]
    palette = torch.where(torch.rand(channels, 1, 1, generator=generator) < 0.5, palette, palette.flip(0))
    rows, columns = torch.linspace(-1, 1, height).view(-1, 1), torch.linspace(-1, 1, width)

    def some(count: int) -> Tensor:
        turn, stretch, down, right = torch.randn(4, count, 1, 1, 1, generator=generator)
        angle = math.pi * direction + 0.25 * turn
        along = (rows + 0.3 * down) * angle.cos() + (columns + 0.3 * right) * angle.sin()
        across = (columns + 0.3 * right) * angle.cos() - (rows + 0.3 * down) * angle.sin()
        rate = math.pi * (1 + 3 * frequency) * (0.15 * stretch).exp()
        stripes, checks, rings = (rate * along).sin(), (rate * across).sin(), (rate * along.hypot(across)).sin()
        wave = (stripes, stripes * checks, rings)[pattern]
        first, second = palette + 0.1 * torch.randn(2, count, channels, 1, 1, generator=generator)
        grain = 0.04 * torch.randn(count, *shape, generator=generator)
        return to_pixels(first + (second - first) * (3 * wave).sigmoid() + grain)

    return torch.cat([some(len(part)) for part in torch.arange(count).split(batch_size_for(shape))])


def strange_images(source: Images, count: int, generator: torch.Generator) -> Tensor:
    """Floats far from the task, in equal shares of each kind."""
    kinds: tuple[Callable[[Tensor, torch.Generator], Tensor], ...] = (_recoloured, _blobs)
    images = source.floats(torch.randint(len(source), (count,), generator=generator))
    parts = images.tensor_split(len(kinds))
    return torch.cat([kind(part, generator) for kind, part in zip(kinds, parts, strict=True)]).clamp_(0, 1)


def _recoloured(images: Tensor, generator: torch.Generator) -> Tensor:
    order = torch.rand(*images.shape[:2], 1, 1, generator=generator).argsort(1).expand_as(images)
    return images.flip(2).gather(1, order) * (0.5 + torch.rand(*images.shape[:2], 1, 1, generator=generator))


def _blobs(images: Tensor, generator: torch.Generator) -> Tensor:
    noise = [
        torch.rand(len(part), images.shape[1], side, side, generator=generator)
        for side, part in zip((2, 3, 5, 8), images.tensor_split(4), strict=True)
    ]
    return torch.cat([F.interpolate(part, images.shape[2:], mode="bicubic") for part in noise])
