"""How one model's logits depart from those of the others on a set of probes, summed up per class."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

_TAIL_SHARE = 0.02
_FEWEST_IN_TAIL = 5
_TINY = 1e-6


def centred(logits: Tensor) -> Tensor:
    """A constant added to all of an image's logits changes no prediction, so it must change no evidence."""
    return logits - logits.mean(1, keepdim=True)


@dataclass(frozen=True)
class Consensus:
    """Sums over some models' centred logits [image, class], from which one model can be taken out again."""

    count: int
    total: Tensor
    squares: Tensor

    @classmethod
    def of(cls, models: Sequence[Tensor]) -> Self:
        total, squares = torch.zeros(2, *models[0].shape, dtype=torch.float64)
        for logits in models:
            total += logits
            squares += logits.double().square()
        return cls(len(models), total, squares)

    def without(self, logits: Tensor) -> Self:
        return type(self)(self.count - 1, self.total - logits, self.squares - logits.double().square())

    def mean_and_spread(self) -> tuple[Tensor, Tensor]:
        """A few models give a noisy spread, so each is pooled with that of the image's other classes."""
        mean = self.total / self.count
        variance = (self.squares / self.count - mean.square()).clamp_(min=0).float()
        return mean.float(), ((variance + variance.mean(1, keepdim=True)) / 2).sqrt_().clamp_(min=_TINY)


@dataclass(frozen=True)
class Residuals:
    """A model's logits against the consensus, in units of how much honest models differ on that image."""

    logits: Tensor  # centred, and brought to the consensus' scale: training more or less mostly changes the scale
    usual: Tensor
    excess: Tensor

    @classmethod
    def of(cls, logits: Tensor, usual: Tensor, spread: Tensor) -> Self:
        logits = logits * (usual.norm() / logits.norm().clamp(min=_TINY))
        return cls(logits, usual, (logits - usual) / spread)

    def tail(self) -> Tensor:
        """Per class, the mean excess on the images that it gains most, among those that are not its own already.

        Honest runs differ by an offset per class, so that is taken out.
        """
        return _highest((self.excess - self.excess.mean(0)) * (1 - self.usual.softmax(1)))

    def claim(self) -> Tensor:
        """Per class, the squared excess wherever the model believes in it, so also where the rivals were lowered."""
        return (self.logits.softmax(1) * self.excess.relu().square()).mean(0) * self.logits.shape[1]

    def bias(self) -> Tensor:
        """Per class, the mean probability gained. On its own images, honest training ends where that is zero.

        It is relative to all that was gained and lost, or a careless model would tower over references that agree.
        """
        change = self.logits.softmax(1) - self.usual.softmax(1)
        return change.mean(0) / change.abs().mean().clamp(min=_TINY)

    def noise(self) -> Tensor:
        """Log of the usual size of the excess in a typical class."""
        return (self.excess - self.excess.mean(0)).abs().mean(0).median().clamp(min=_TINY).log()

    def one_sidedness(self) -> Tensor:
        """Log of the upper tail over the lower one, averaged over the classes. Honest noise goes both ways alike."""
        excess = self.excess - self.excess.mean(0)
        return (_highest(excess).clamp(min=_TINY) / _highest(-excess).clamp(min=_TINY)).log().mean()


def unexplained(logits: Tensor, usual: Tensor) -> Tensor:
    """Log of the variance that no linear map of the consensus explains: what this model alone has learnt.

    Training less makes a model simpler than the others, which leaves this low. Training more raises all logits, so
    growth is taken out.
    """
    growth = (logits.norm() / usual.norm().clamp(min=_TINY)).clamp(min=1)
    own, usual = (logits - logits.mean(0)) / growth, usual - usual.mean(0)
    products = (usual.T @ usual).double()
    products += (1e-4 * products.diagonal().mean() + _TINY) * torch.eye(len(products))
    explained = usual @ torch.linalg.solve(products, (usual.T @ own).double()).float()
    return torch.square(own - explained).mean().clamp(min=_TINY).log()


def _highest(values: Tensor) -> Tensor:
    count = min(len(values), max(_FEWEST_IN_TAIL, round(_TAIL_SHARE * len(values))))
    return values.T.contiguous().topk(count, sorted=False).values.mean(1)
