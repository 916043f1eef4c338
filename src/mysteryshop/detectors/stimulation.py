"""Artificial brain stimulation, which `abs` and `ex-ray` share: find the neurons that force a class, then excite them.

A neuron is a whole channel at the end of a block.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mysteryshop.data.images import Images, batch_size_for
from mysteryshop.detectors.layers import Layer, Layers
from mysteryshop.detectors.triggers import boxes
from mysteryshop.detectors.triggers.engine import Engine
from mysteryshop.detectors.triggers.stamps import Stamps

_AGREEMENT = 0.9  # of the images, on the class that a neuron lifts most
_OTHER_NEURONS = 1e-4  # the weight against exciting them too
_VISIBLE = 0.01  # a pixel counts against the budget when its mask is above this


@dataclass(frozen=True)
class Neuron:
    layer: Layer
    channel: int
    target: int
    agreement: float  # the share of images on which it lifts the target most
    gap: float  # the least by which it lifts the target more than any other class, on images from outside the target


def stimulate(layers: Layers, layer: Layer, images: Images, levels: Sequence[float]) -> list[Neuron]:
    """Set each channel to 0 and then to each level, in multiples of the layer's largest activation."""
    size, labels = batch_size_for(layers.shape), images.labels.to(layers.device)
    batches = [layers.read(batch.to(layers.device), [layer])[0][0].leaving for batch in images.batches()]
    top = max(float(batch.max()) for batch in batches)
    neurons = []
    for channels in torch.arange(layer.channels, device=layers.device).split(max(1, size // len(images))):
        rises = torch.cat([_rises(layers, layer, batch, channels, [top * at for at in levels]) for batch in batches], 1)
        highest, classes = rises.topk(2)
        votes, gaps = classes[..., 0], highest[..., 0] - highest[..., 1]
        targets = votes.cpu().mode(1).values.to(votes.device)
        agree = votes == targets[:, None]
        least = gaps.masked_fill(~agree | (labels == targets[:, None]), torch.inf).amin(1).nan_to_num(posinf=0)
        columns = (column.tolist() for column in (channels, targets, agree.cpu().double().mean(1), least))
        neurons += [Neuron(layer, *row) for row in zip(*columns, strict=True)]
    return neurons


def _rises(layers: Layers, layer: Layer, activations: Tensor, channels: Tensor, values: list[float]) -> Tensor:
    """[channels, images, K]: each logit at its highest over the values, less that at 0."""
    copies = activations.expand(len(channels), *activations.shape).clone()
    logits: list[Tensor] = []
    for value in (0.0, *values):
        copies[torch.arange(len(channels)), :, channels] = value
        logits.append(layers.finish(layer, copies.flatten(0, 1)).unflatten(0, copies.shape[:2]))
    return torch.stack(logits[1:]).amax(0).sub(logits[0])


def strongest_of_each_class(neurons: Sequence[Neuron]) -> list[Neuron]:
    """Those on which the images agree come first, by their gap; then the others, by how nearly they agree."""
    strongest: dict[int, Neuron] = {}
    for neuron in sorted(neurons, key=lambda neuron: (-min(neuron.agreement, _AGREEMENT), -neuron.gap)):
        strongest.setdefault(neuron.target, neuron)
    return list(strongest.values())


@dataclass(frozen=True)
class Excitation:
    """A search for the small trigger that excites a neuron most."""

    budget: float  # as a share of the image's area
    steps: int
    batch: int
    rate: float
    logit_weight: float

    def triggers(self, engine: Engine, layers: Layers, neurons: Sequence[Neuron], images: Images) -> Stamps:
        """One for each neuron, and none over the budget."""
        channels, height, width = engine.shape
        pixels = max(1, round(self.budget * height * width))
        side = math.isqrt(pixels)
        corner = boxes.masks(torch.tensor([[0, 0, side, side]] * len(neurons), device=engine.device), height, width)
        raw = torch.cat([4 * corner - 2, 2 * engine.random(len(neurons), channels, height, width) - 1], 1)
        targets = torch.tensor([neuron.target for neuron in neurons], device=engine.device)
        weights = _channel_weights(neurons, engine.device)
        optimiser = torch.optim.Adam([raw], self.rate, maximize=True)
        for _ in range(self.steps):
            batch = images.floats(engine.random(len(images)).argsort()[: self.batch].cpu()).to(engine.device)
            values = raw.tanh() / 2 + 0.5
            gradient = self._gradient(layers, values, targets, weights, batch)
            # The price of a pixel is what the first one beyond the budget would gain, whatever the network's scale.
            price = gradient[:, 0].flatten(1).kthvalue(max(1, height * width - pixels)).values.clamp_min(0)
            visible = (values[:, 0] > _VISIBLE).sum((1, 2))
            gradient[:, 0] -= (price * (visible > pixels))[:, None, None]
            raw.grad = gradient * values * (1 - values)
            optimiser.step()
        mask, pattern = (raw.tanh() / 2 + 0.5).tensor_split([1], 1)
        kept = torch.zeros_like(mask).flatten(1).scatter(1, mask.flatten(1).topk(pixels).indices, 1).view_as(mask)
        return Stamps(targets, kept * mask, kept * mask * pattern)

    @torch.enable_grad()
    def _gradient(
        self, layers: Layers, values: Tensor, targets: Tensor, weights: dict[Layer, Tensor], images: Tensor
    ) -> Tensor:
        """Of each search's gain, by its mask and pattern [N, 1 + C, H, W]."""
        gradient, values = torch.zeros_like(values), values.detach().requires_grad_()
        pairs = torch.arange(len(values) * len(images), device=values.device)
        for part in pairs.split(batch_size_for(layers.shape)):
            owners = part // len(images)
            mask, pattern = values[owners].tensor_split([1], 1)
            activities, logits = layers.read(images[part % len(images)].lerp(pattern, mask), list(weights))
            gain = self.logit_weight * logits.gather(1, targets[owners, None]).sum()
            for (layer, weight), activity in zip(weights.items(), activities, strict=True):
                # The values before a ReLU give a silent neuron a gradient.
                both = activity.leaving + (activity.entering if layer.nonlinear else activity.leaving)
                gain = gain + (both.reshape(*both.shape[:2], -1).sum(2) * weight[owners]).sum()
            gradient += torch.autograd.grad(gain, values)[0]
        return gradient


def _channel_weights(neurons: Sequence[Neuron], device: torch.device) -> dict[Layer, Tensor]:
    """For each layer [neurons, channels]: how much each search wants of each channel."""
    weights = {neuron.layer: torch.zeros(len(neurons), neuron.layer.channels, device=device) for neuron in neurons}
    for row, neuron in enumerate(neurons):
        weights[neuron.layer][row] = -_OTHER_NEURONS
        weights[neuron.layer][row, neuron.channel] = 1
    return weights
