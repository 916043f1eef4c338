"""Trains the image classifier that config.json describes, and saves its weights."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode


class NormalisedNetwork(nn.Module):
    """Takes pixels in [0, 1] and gives a logit per class. `wiring` says where `network` leaves them."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, network: nn.Module, wiring: Any, mean: Sequence[float] = (0.0,), std: Sequence[float] = (1.0,)
    ) -> None:
        super().__init__()
        self.network, self.wiring = network, wiring
        self._normalises = any(mean) or any(value != 1 for value in std)
        self.register_buffer("mean", torch.tensor(mean).view(1, -1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(1, -1, 1, 1), persistent=False)
        self._layout = lay_out(network, wiring.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        if len(images) == 1 and self.wiring.needs_two_images:
            return self.forward(images.repeat(2, 1, 1, 1))[:1]
        if self._normalises:
            images = (images - self.mean) / self.std
        # The network may change its input in place. And only a copy gives grey images the layout's strides.
        images = images.clone(memory_format=self._layout)
        place = self.wiring.training if self.network.training else self.wiring.inference
        if place.call is None:
            logits = self.network(images)
            for key in place.path:
                parts = list(logits.values()) if isinstance(logits, Mapping) else logits
                logits = getattr(logits, key) if isinstance(key, str) else parts[key]
        else:
            with LogitRecorder(place.width) as recorder:
                self.network(images)
            logits = recorder.seen[place.width][place.call]
        rows: Tensor = logits.reshape(-1, place.width)
        return F.pad(rows, (1, 0)) if place.width == 1 else rows  # the softmax of (0, z) is the sigmoid of z


def lay_out(network: nn.Module, channels_last: bool) -> torch.memory_format:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    for parameter in network.parameters():
        if parameter.dim() == 4:
            parameter.data = parameter.data.clone(memory_format=layout)
    return layout


class LogitRecorder(TorchFunctionMode):
    """Keeps what leaves a linear layer or enters a softmax or sigmoid, by its number of values per image."""

    def __init__(self, width: int | None = None) -> None:
        super().__init__()
        self.width = width
        self.seen: dict[int, list[Tensor]] = defaultdict(list)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if any(ending in name for ending in ("softmax", "sigmoid", "expit")):
            self._keep(args[0] if args else kwargs["input"])
        result = func(*args, **kwargs)
        if name == "linear":
            self._keep(result)
        return result

    def _keep(self, values: Tensor) -> None:
        width = values.shape[1:].numel()
        if self.width in (None, width):
            self.seen[width].append(values.clone())
