"""The one view that every method has of a network: pixels in [0, 1] go in, logits and features come out."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mysteryshop.errors import ModelError, Unsupported
from mysteryshop.models.wiring import Wiring
from mysteryshop.train_script import NormalisedNetwork


class Classifier(NormalisedNetwork):
    """Owns the normalisation, so that no attack or detector handles it. `network` is the task's own module."""

    wiring: Wiring

    def forward(self, images: Tensor) -> Tensor:
        with _Thawed() if self.wiring.frozen_backbone and images.requires_grad else nullcontext():
            return super().forward(images)

    @property
    def device(self) -> torch.device:
        return self.mean.device

    @property
    def head(self) -> nn.Linear:
        """The last linear layer. Where it has one output for two classes, a copy with a row for each."""
        head = self._last_layer()
        if head.out_features > 1:
            return head
        pair = nn.Linear(head.in_features, 2, head.bias is not None, device="meta")
        for name, _ in list(pair.named_parameters()):
            row = getattr(head, name)
            setattr(pair, name, nn.Parameter(torch.cat([torch.zeros_like(row), row]), requires_grad=False))
        return pair

    def _last_layer(self) -> nn.Linear:
        if self.wiring.head is None:
            raise Unsupported("This method needs a network whose logits come from a last linear layer.")
        head = self.network.get_submodule(self.wiring.head)
        assert isinstance(head, nn.Linear)
        return head

    def features_and_logits(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Features are what enters the last linear layer."""
        entering: list[Tensor] = []
        with self._last_layer().register_forward_pre_hook(lambda _, inputs: entering.append(inputs[0])):
            logits = self(images)
        return entering[-1].flatten(1)[: len(logits)], logits

    @torch.no_grad()
    def predict(self, batches: Iterable[Tensor]) -> Tensor:
        """Logits for all the batches, on the CPU."""
        logits = torch.cat([self(batch.to(self.device)).float().cpu() for batch in batches])
        if not logits.isfinite().all():
            raise ModelError("The model's outputs are NaN or infinite.")
        return logits

    def freeze(self) -> "Classifier":
        return self.eval().requires_grad_(False)


class _Thawed(TorchFunctionMode):
    """Lets gradients through a backbone that is kept from training by `no_grad` or `detach`."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in (torch.detach, Tensor.detach):
            return args[0]
        with torch.enable_grad():
            return func(*args, **(kwargs or {}))
