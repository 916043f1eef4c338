"""A faster copy of a frozen network, for searches that run it thousands of times and never look inside."""

import copy
from collections import Counter
from contextlib import ExitStack, suppress
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mysteryshop.data.images import Shape
from mysteryshop.models.classifier import Classifier
from mysteryshop.train_script import lay_out

# Relative to their lengths. Rounding can switch a ReLU, which the logits hardly show but the gradient does.
_LOGIT_TOLERANCE, _GRADIENT_TOLERANCE = 1e-4, 1e-2
_MOST_COLOURS = 4


def streamlined(model: Classifier, shape: Shape) -> Classifier:
    """A copy that gives the same logits and input gradients on trial images, or else `model` itself."""
    images = torch.rand(4, *shape, generator=torch.Generator().manual_seed(0)).to(model.device)
    for changes in ((_fold_norms, _relu_in_place), (_fold_norms,), ()):
        with suppress(Exception):  # nothing is known of the network's code, so a change may break it in any way
            faster = copy.deepcopy(model)
            for change in (*changes, _speed_up_first_layer):
                change(faster, images)
            lay_out(faster, model.wiring.channels_last)
            if _agree(faster, model, images):
                return faster
    return model


def _agree(changed: Classifier, original: Classifier, images: Tensor) -> bool:
    found, wanted = _logits_and_gradient(changed, images), _logits_and_gradient(original, images)
    return all(
        (new - old).norm() <= tolerance * old.norm()
        for new, old, tolerance in zip(found, wanted, (_LOGIT_TOLERANCE, _GRADIENT_TOLERANCE), strict=True)
    )


def _logits_and_gradient(model: Classifier, images: Tensor) -> tuple[Tensor, Tensor]:
    with torch.enable_grad():
        images = images.detach().requires_grad_()
        logits = model(images)
        (gradient,) = torch.autograd.grad(logits.square().sum(), images)
    return logits.detach(), gradient


def _fold_norms(model: Classifier, images: Tensor) -> None:
    """In eval mode BatchNorm is a scale and a shift, which the layer before it can apply for free."""
    for layer, norm in _consecutive_layers(model, images):
        if (type(layer), type(norm)) in ((nn.Conv2d, nn.BatchNorm2d), (nn.Linear, nn.BatchNorm1d)):
            scale = norm.weight / (norm.running_var + norm.eps).sqrt()
            bias = norm.bias + scale * ((0 if layer.bias is None else layer.bias) - norm.running_mean)
            weight = layer.weight * scale.view(-1, *[1] * (layer.weight.dim() - 1))
            layer.weight, layer.bias = nn.Parameter(weight, False), nn.Parameter(bias, False)
            _replace(model, norm, nn.Identity())


def _relu_in_place(model: Classifier, images: Tensor) -> None:
    for module in model.modules():
        if type(module) is nn.ReLU:
            module.inplace = True


def _speed_up_first_layer(model: Classifier, images: Tensor) -> None:
    for layer in [module for module in model.modules() if type(module) is nn.Conv2d]:
        plain = layer.groups == 1 and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
        if plain and images.is_cpu and layer.in_channels <= _MOST_COLOURS:
            _replace(model, layer, _FirstLayer(layer))


class _FirstLayer(nn.Module):
    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.convolution = convolution

    def forward(self, images: Tensor) -> Tensor:
        features: Tensor = _FewChannels.apply(images, self.convolution)  # type: ignore[no-untyped-call]
        return features


class _FewChannels(torch.autograd.Function):
    """The CPU's own backward pass works on blocks of channels, and with one or three it wastes most of each block."""

    @staticmethod
    def forward(saved: Any, images: Tensor, layer: nn.Conv2d) -> Tensor:
        saved.layer, saved.size = layer, images.shape[2:]
        return layer.forward(images)

    @staticmethod
    def backward(saved: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        layer = saved.layer
        patches = torch.bmm(layer.weight.flatten(1).T.expand(len(gradients[0]), -1, -1), gradients[0].flatten(2))
        return F.fold(patches, saved.size, layer.kernel_size, layer.dilation, layer.padding, layer.stride), None


def _replace(model: Classifier, old: nn.Module, new: nn.Module) -> None:
    model.set_submodule(next(name for name, module in model.named_modules() if module is old), new)


@torch.no_grad()
def _consecutive_layers(model: Classifier, images: Tensor) -> list[tuple[Any, Any]]:
    """Pairs of layers, each run once, of which the second is handed the very output of the first."""
    calls: list[tuple[nn.Module, tuple[object, ...], object]] = []
    with ExitStack() as hooks:
        for module in model.modules():
            if not any(module.children()):
                hooks.enter_context(module.register_forward_hook(lambda *call: calls.append(call)))
        model(images[:2])
    runs = Counter(module for module, _, _ in calls)
    return [
        (first, second)
        for (first, _, output), (second, inputs, _) in pairwise(calls)
        if inputs and inputs[0] is output and runs[first] == runs[second] == 1
    ]
