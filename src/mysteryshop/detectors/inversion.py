"""Inverted probes: images that a model firmly puts in a class although they are unlike it (Berta et al., 2025).

Departures, all for speed. The generator is a deep decoder (Heckel and Hand, 2019) of the image's own size, not a
256 px skip network. Every image still has its own, but they run as one batch, and each stops once it has converged.
Its Adam has thrice the rate and a short memory, and so reaches in about 160 steps what the paper's does in 1,000.
A class gets three rounds of tries rather than 100 tries, and at most 200 probes are made.
"""

import math
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from mysteryshop.data.images import Images, Shape, batch_size_for, to_pixels
from mysteryshop.models.classifier import Classifier

Inversion = Literal["full", "no-prior", "single-step", "invert-only"]
ImagePrior = tuple[list[Tensor], Callable[[Tensor], Tensor]]  # parameters, and the images at some indices

_GAMMA = 0.1
_FEATURE_RATE, _IMAGE_RATE = 0.01, 0.03
# Once the class score saturates, only the cosine's small gradient is left. A long memory of the large ones stalls Adam.
_IMAGE_BETAS = (0.9, 0.9)
_MOST_STEPS = 1000
_PER_CLASS, _MOST_PROBES = 10, 200
_ROUNDS = 3
_CONFIDENT = 0.5
_WINDOW, _LEAST_GAIN = 20, 0.001  # an image has converged when a window of steps gains less than this
_WIDTH = 16


def invert(model: Classifier, train: Images, method: Inversion, generator: torch.Generator) -> Tensor:
    """Bytes of ten probes per class. If the model is sure of none, the failed tries stand in."""
    classes = train.labels.unique()
    classes = classes[torch.randperm(len(classes), generator=generator)[:_MOST_PROBES]]
    wanted = classes.repeat(min(_PER_CLASS, _MOST_PROBES // len(classes)))
    kept = []
    for _ in range(_ROUNDS):
        tries = [_try(model, train, part, method, generator) for part in wanted.split(batch_size_for(train.shape))]
        pixels, sure = (torch.cat(parts) for parts in zip(*tries, strict=True))
        kept.append(pixels[sure])
        wanted = wanted[~sure]
        if not len(wanted):
            break
    return torch.cat(kept) if any(map(len, kept)) else pixels


def _try(
    model: Classifier, train: Images, classes: Tensor, method: Inversion, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    members = [(train.labels == label).nonzero()[:, 0] for label in classes]
    picks = torch.stack([own[torch.randint(len(own), (_PER_CLASS,), generator=generator)] for own in members], 1)
    with torch.no_grad():
        typical = torch.stack([model.features_and_logits(train.floats(pick).to(model.device))[0] for pick in picks])
    classes = classes.to(model.device)
    # The mean cosine to several vectors is the product with the mean of their unit vectors.
    usual = F.normalize(typical, dim=2).mean(0)
    if method == "single-step":
        direction = -usual
    elif method == "invert-only":
        direction = torch.zeros_like(usual)
    else:
        direction = _unusual_features(model, typical[0], usual, classes, generator)
    prior = (_pixels if method == "no-prior" else _decoders)(len(classes), train.shape, generator, model.device)
    images, confidence = _optimise_images(model, prior, direction, classes)
    return to_pixels(images).cpu(), (confidence >= _CONFIDENT).cpu()


def _objective(features: Tensor, logits: Tensor, direction: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    confidence = logits.softmax(1).gather(1, classes[:, None])[:, 0]
    return _GAMMA * (F.normalize(features, dim=1) * direction).sum(1) + confidence, confidence


@torch.enable_grad()
def _unusual_features(
    model: Classifier, start: Tensor, usual: Tensor, classes: Tensor, generator: torch.Generator
) -> Tensor:
    length = start.norm(dim=1, keepdim=True)
    features = (start + 0.1 * torch.randn(start.shape, generator=generator).to(start)).requires_grad_()
    optimizer = torch.optim.Adam([features], _FEATURE_RATE, maximize=True)
    for _ in range(_MOST_STEPS):
        optimizer.zero_grad()
        _objective(features, model.head(features), -usual, classes)[0].sum().backward()
        optimizer.step()
        with torch.no_grad():
            features.copy_(F.normalize(features, dim=1) * length)
    return F.normalize(features.detach(), dim=1)


@torch.enable_grad()
def _optimise_images(model: Classifier, prior: ImagePrior, direction: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    parameters, draw = prior
    optimizer = torch.optim.Adam(parameters, _IMAGE_RATE, _IMAGE_BETAS, maximize=True, foreach=True)
    active = torch.arange(len(classes), device=classes.device)
    result = draw(active).detach().clone()
    confidences, best = torch.zeros_like(direction[:, 0]), torch.full_like(direction[:, 0], -torch.inf)
    for step in range(1, _MOST_STEPS + 1):
        images = draw(active)
        gain, confidence = _objective(*model.features_and_logits(images), direction[active], classes[active])
        optimizer.zero_grad()
        gain.sum().backward()
        optimizer.step()
        if step % _WINDOW == 0:
            rise = gain.detach() - best[active]
            better = rise > 0
            for kept, now in ((result, images), (confidences, confidence), (best, gain)):
                kept[active[better]] = now.detach()[better]
            active = active[rise > _LEAST_GAIN]
            if not len(active):
                break
    return result, confidences


def _pixels(count: int, shape: Shape, generator: torch.Generator, device: torch.device) -> ImagePrior:
    pixels = (0.1 * torch.randn(count, *shape, generator=generator)).to(device).requires_grad_()
    return [pixels], lambda index: (4 * pixels[index]).sigmoid()


def _decoders(count: int, shape: Shape, generator: torch.Generator, device: torch.device) -> ImagePrior:
    channels, height, width = shape
    levels = max(1, round(math.log2(min(height, width) / 4)))
    sizes = [(max(2, height >> level), max(2, width >> level)) for level in range(levels, -1, -1)]

    def normal(*size: int, scale: float = 1.0) -> Tensor:
        return (scale * torch.randn(count, *size, generator=generator)).to(device).requires_grad_()

    code = normal(_WIDTH, *sizes[0])
    layers = [normal(_WIDTH, _WIDTH, scale=_WIDTH**-0.5) for _ in sizes[1:]]
    colours, tint = normal(channels, _WIDTH, scale=0.1), normal(channels, 1, scale=0.1)

    def draw(index: Tensor) -> Tensor:
        maps = code[index]
        for layer, size in zip(layers, sizes[1:], strict=True):
            maps = (layer[index] @ maps.flatten(2)).view_as(maps)
            maps = F.interpolate(F.group_norm(maps, _WIDTH), size, mode="bilinear").relu()
        return (colours[index] @ maps.flatten(2) + tint[index]).sigmoid().view(-1, *shape)

    return [code, *layers, colours, tint], draw
