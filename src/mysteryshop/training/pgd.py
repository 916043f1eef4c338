"""Untargeted L∞ projected gradient descent (Madry et al., 2018)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mysteryshop.training.recipe import Adversarial


def loss_gradient_sign(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    with torch.enable_grad():
        images = images.detach().requires_grad_()
        return torch.autograd.grad(F.cross_entropy(model(images), labels, reduction="sum"), images)[0].sign()


def perturb(model: nn.Module, images: Tensor, labels: Tensor, settings: Adversarial) -> Tensor:
    low, high = (images - settings.epsilon).clamp_(min=0), (images + settings.epsilon).clamp_(max=1)
    moved = (images + torch.empty_like(images).uniform_(-settings.epsilon, settings.epsilon)).clamp_(low, high)
    for _ in range(settings.steps):
        moved = (moved + settings.step_size * loss_gradient_sign(model, moved, labels)).clamp_(low, high)
    return moved
