"""How much of a model can be reached, and the model of which only the outputs can."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor, nn

from mysteryshop.errors import ModelError
from mysteryshop.models.classifier import Classifier
from mysteryshop.models.wiring import Wiring

ScoreFunction = Callable[[Tensor], Any]  # from images [N, C, H, W] in [0, 1] to logits or probabilities [N, classes]

_ROUNDING = 0.005  # of a probability with two decimals


class Access(IntEnum):
    """Each level includes those before it. The weights also give the inner layers."""

    OUTPUTS = 1
    GRADIENTS = 2
    WEIGHTS = 3


class BlackBox(Classifier):
    def __init__(self, function: ScoreFunction, wiring: Wiring) -> None:
        super().__init__(nn.Identity(), wiring)
        self.function = function
        self._gives_probabilities: bool | None = None  # the first batch decides, so that all are read alike

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        try:
            scores = torch.as_tensor(self.function(images.clone(memory_format=torch.contiguous_format)))
        except Exception as error:
            raise ModelError(f"It gave no scores. {type(error).__name__}: {error}") from error
        wanted = [len(images), self.wiring.outputs]
        if list(scores.shape) != wanted:
            raise ModelError(f"It gave scores of shape {list(scores.shape)}, not {wanted}.")
        scores = scores.double()
        if self._gives_probabilities is None:
            slack = _ROUNDING * self.wiring.outputs
            self._gives_probabilities = bool((scores >= 0).all() and ((scores.sum(1) - 1).abs() <= slack).all())
        if not self._gives_probabilities:
            return scores.float()
        if not scores.all():
            raise ModelError("Its probabilities are rounded to 0, which loses the logits. It must give those.")
        return scores.log().float()
