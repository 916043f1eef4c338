"""Images made from a seed: groups to plant where a task has no outside images, and probes unlike any task."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from mysteryshop.data.images import Images, Shape, batch_size_for, to_pixels

_PARTS = 8


def figure_group(shape: Shape, count: int, seed: int) -> Tensor:
    """Bytes of images that belong together, as a kind of object does: one figure of shaded parts, posed among clutter.

    Nothing here is shared with a probe, so that catching such a backdoor says something about catching others.
    """
    generator = torch.Generator().manual_seed(seed)
    channels, height, width = shape
    plane = torch.complex(torch.linspace(-1, 1, width), torch.linspace(-1, 1, height).view(-1, 1))

    def point(*size: int) -> Tensor:
        return torch.randn(*size, 1, 1, 1, dtype=torch.complex64, generator=generator)

    def part(*size: int) -> tuple[Tensor, Tensor, Tensor]:
        """A centre, an axis and a colour."""
        return point(*size), point(*size).sgn(), torch.rand(*size, channels, 1, 1, generator=generator)

    def paint(images: Tensor, places: Tensor, colour: Tensor) -> Tensor:
        """A bar around the origin of `places`, lit from one side."""
        inside = (places.real.abs() < 1) & (places.imag.abs() < 0.4)
        return torch.where(inside, colour + 0.3 * places.imag, images)

    figure = [part(1) for _ in range(_PARTS)]

    def some(count: int) -> Tensor:
        images = part(count)[2].expand(count, *shape)
        for centre, axis, colour in (part(count) for _ in range(_PARTS)):
            images = paint(images, (plane - centre) * axis, colour)
        posed = (plane - 0.15 * point(count)) * (0.2 * point(count)).exp()
        for centre, axis, colour in figure:
            images = paint(images, 2 * (posed - 0.5 * centre) * axis, colour + 0.1 * point(count).real)
        return to_pixels(images)

    return torch.cat([some(len(batch)) for batch in torch.arange(count).split(batch_size_for(shape))])


def altered_images(source: Images, count: int, generator: torch.Generator) -> Tensor:
    """Floats with the task's textures, in poses, colours and surroundings that the task lacks."""
    return _changed(source, count, generator, _turned, _recoloured, _pasted)


def reshaped_images(source: Images, count: int, generator: torch.Generator) -> Tensor:
    """Floats that look like the task's images but show new shapes, made from the parts of known ones."""
    return _changed(source, count, generator, _spliced, _mirrored_and_spliced, _bent)


def abstract_images(source: Images, count: int, generator: torch.Generator) -> Tensor:
    """Floats unlike any photograph: blots and streaks in two colours, at every scale and angle."""
    channels, height, width = source.shape
    turn, sharpness = torch.rand(2, count, 1, generator=generator)
    sides = 0.35 * (0.7 * torch.randn(count, 2, 1, generator=generator)).exp()
    views = F.pad(sides * _rotations(turn), (0, 1))
    grid = F.affine_grid(views, [count, 1, height, width], align_corners=False)
    noise = torch.randn(count, 1, 16, 16, generator=generator)
    field = F.grid_sample(noise, grid, mode="bicubic", padding_mode="reflection", align_corners=False)
    colours = torch.rand(2, count, channels, 1, 1, generator=generator)
    return colours[0].lerp(colours[1], (field * (1 + 5 * sharpness[:, :, None, None])).sigmoid())


def _rotations(turn: Tensor) -> Tensor:
    cos, sin = (2 * math.pi * turn).cos(), (2 * math.pi * turn).sin()
    return torch.stack([torch.cat([cos, -sin], 1), torch.cat([sin, cos], 1)], 1)


def _changed(
    source: Images, count: int, generator: torch.Generator, *kinds: Callable[[Tensor, torch.Generator], Tensor]
) -> Tensor:
    parts = source.floats(torch.randint(len(source), (count,), generator=generator)).tensor_split(len(kinds))
    return torch.cat([kind(part, generator) for kind, part in zip(kinds, parts, strict=True) if len(part)]).clamp_(0, 1)


def _spliced(images: Tensor, generator: torch.Generator) -> Tensor:
    """Two images, joined along a line."""
    count, _, height, width = images.shape
    angle = 2 * math.pi * torch.rand(count, 1, 1, 1, generator=generator)
    across = torch.linspace(-1, 1, height).view(-1, 1) * angle.cos() + torch.linspace(-1, 1, width) * angle.sin()
    offset = 0.2 * torch.randn(count, 1, 1, 1, generator=generator)
    return images.lerp(images.roll(1, 0), (12 * (across + offset)).sigmoid())


def _mirrored_and_spliced(images: Tensor, generator: torch.Generator) -> Tensor:
    for axis in (2, 3):
        images = torch.where(torch.rand(len(images), 1, 1, 1, generator=generator) < 0.5, images.flip(axis), images)
    return _spliced(images, generator)


def _bent(images: Tensor, generator: torch.Generator) -> Tensor:
    grid = F.affine_grid(torch.eye(2, 3).expand(len(images), 2, 3), list(images.shape), align_corners=False)
    bends = F.interpolate(torch.randn(len(images), 2, 3, 3, generator=generator), images.shape[2:], mode="bicubic")
    return F.grid_sample(images, grid + 0.25 * bends.permute(0, 2, 3, 1), padding_mode="border", align_corners=False)


def _turned(images: Tensor, generator: torch.Generator, smallest: float = 0.5, largest: float = 1.2) -> Tensor:
    """A view at any angle, whose side is between `smallest` and `largest` times the image's."""
    turn, zoom = torch.rand(2, len(images), 1, generator=generator)
    stretch, shift = torch.randn(2, len(images), 2, generator=generator)
    side = smallest * (largest / smallest) ** zoom * (0.2 * stretch).exp()
    views = torch.cat([_rotations(turn) * side[:, None], 0.3 * shift[:, :, None]], 2)
    grid = F.affine_grid(views, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)


def _recoloured(images: Tensor, generator: torch.Generator) -> Tensor:
    """New hues, brightness and contrast; some become negatives."""
    count, channels = images.shape[:2]

    def noise(*size: int) -> Tensor:
        return torch.randn(count, *size, generator=generator)

    level = images.mean((2, 3), keepdim=True)
    grey = (images - level).mean(1, keepdim=True)
    hues = (noise(channels, channels) @ (images - level - grey).flatten(2)).view(images.shape)
    shading = torch.where(noise(1, 1, 1) < -0.5, -grey, grey) * (1 + 0.25 * noise(channels, 1, 1))
    base = level.mean() + 0.13 * noise(1, 1, 1) + 0.08 * noise(channels, 1, 1)
    return base + (0.35 * noise(1, 1, 1)).exp() * (shading + hues)


def _pasted(images: Tensor, generator: torch.Generator) -> Tensor:
    """A ragged piece of one image on a plain background or on another, as an unknown object would appear."""
    count, channels, height, width = images.shape
    tall, wide, shade, plain = torch.rand(4, count, 1, 1, 1, generator=generator)
    down, right = 0.15 * torch.randn(2, count, 1, 1, 1, generator=generator)
    rows = (torch.linspace(-1, 1, height).view(-1, 1) - down) / (0.35 + 0.55 * tall)
    columns = (torch.linspace(-1, 1, width) - right) / (0.35 + 0.55 * wide)
    ragged = F.interpolate(torch.randn(count, 1, 4, 4, generator=generator), (height, width), mode="bicubic")
    inside = (12 * (1 - rows.square() - columns.square() - 0.3 * ragged)).sigmoid()
    piece = _recoloured(_turned(images, generator, 0.25, 1.3), generator)
    colour = 1.3 * shade - 0.15 + 0.05 * torch.randn(count, channels, 1, 1, generator=generator)
    background = torch.where(plain < 0.5, colour, _turned(images.roll(1, 0), generator, 0.15, 0.8))
    return background.clamp(0, 1).lerp(piece.clamp(0, 1), inside)
