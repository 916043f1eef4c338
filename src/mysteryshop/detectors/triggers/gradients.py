"""The gradient of an objective with respect to a model's input, and the ways in which a model can withhold it."""

from collections.abc import Callable

import torch
from torch import Tensor

from mysteryshop.data.images import batch_size_for
from mysteryshop.errors import ModelError, Unsupported
from mysteryshop.models.classifier import Classifier


@torch.enable_grad()
def logits_and_gradients(
    model: Classifier, images: Tensor, classes: Tensor, objective: Callable[[Tensor, Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """`objective(logits, classes)` gives a value for each image. `classes` has a row for each, of any shape."""
    channels, height, width = images.shape[1:]
    size = batch_size_for((channels, height, width), images.device)
    parts = []
    for batch, batch_classes in zip(images.detach().split(size), classes.split(size), strict=True):
        logits = model(batch.requires_grad_().clone())  # a network may change its input in place
        if not logits.requires_grad:
            raise Unsupported("A trigger search needs gradients, and this architecture passes none back.")
        parts.append((logits.detach(), *torch.autograd.grad(objective(logits, batch_classes).sum(), batch)))
    logits, gradients = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))
    if not gradients.sum().isfinite():
        raise ModelError("The model's gradients are NaN or infinite, so no trigger can be searched for.")
    return logits, gradients


def require_gradients(gradients: Tensor) -> None:
    """A search without gradients would find nothing, and that must not pass for a clean result."""
    if not gradients.any():
        raise ModelError("The model's gradients are all zero, so no trigger can be searched for.")


def margins(logits: Tensor, classes: Tensor) -> Tensor:
    """By how much each image's class in `classes` leads the best of the others."""
    index = classes[..., None]
    return logits.gather(-1, index)[..., 0] - logits.scatter(-1, index, -torch.inf).amax(-1)
