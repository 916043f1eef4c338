"""How one model's logits depart from those of the others on a set of probes, summed up per class."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

_TAIL_SHARE = 0.02
_FEWEST_IN_TAIL = 5
_TINY = 1e-6
_RIDGE = 0.1  # per image, in units of the honest variance


def centred(logits: Tensor) -> Tensor:
    """A constant added to all of an image's logits changes no prediction, so it must change no evidence."""
    return logits - logits.mean(1, keepdim=True)


def by_class(logits: Tensor) -> Tensor:
    """The same [image, class] table, stored class by class. With few classes, all that follows is then much faster."""
    return logits.T.contiguous().T


def sizes(logits: Tensor) -> Tensor:
    """Of each image's logits [image, 1], never quite zero."""
    return logits.square().sum(1, keepdim=True).sqrt().clamp(min=_TINY)


@dataclass(frozen=True)
class Consensus:
    """Sums over some models' centred logits [image, class], from which one model can be taken out again."""

    count: int
    total: Tensor
    squares: Tensor

    @classmethod
    def of(cls, models: Iterable[Tensor]) -> Self:
        remaining = (logits.to(torch.float64, copy=True) for logits in models)
        total = next(remaining)
        count, squares = 1, total.square()
        for logits in remaining:
            count += 1
            total += logits
            squares.addcmul_(logits, logits)
        return cls(count, total, squares)

    def without(self, logits: Tensor) -> Self:
        logits = logits.double()
        return type(self)(self.count - 1, self.total - logits, self.squares.addcmul(logits, logits, value=-1))

    def mean_and_spread(self) -> tuple[Tensor, Tensor]:
        """A few models give a noisy spread, so each is pooled with that of the image's other classes."""
        mean = self.total / self.count
        variance = (self.squares / self.count).addcmul_(mean, mean, value=-1).float().clamp_(min=0)
        return mean.float(), variance.add_(variance.mean(1, keepdim=True)).mul_(0.5).sqrt_().clamp_(min=_TINY)


@dataclass(frozen=True)
class Residuals:
    """A model's logits against the consensus, in units of how much honest models differ on that image."""

    logits: Tensor  # centred, and brought to the consensus' scale: training more or less mostly changes the scale
    usual: Tensor
    excess: Tensor

    @classmethod
    def of(cls, logits: Tensor, usual: Tensor, spread: Tensor) -> Self:
        logits = logits * (sizes(usual) / sizes(logits)).median()
        return cls(logits, usual, (logits - usual) / spread)

    @cached_property
    def _beyond_offset(self) -> Tensor:
        return self.excess - self.excess.mean(0)

    @cached_property
    def _probabilities(self) -> Tensor:
        return self.logits.T.softmax(0).T

    @cached_property
    def _usual_probabilities(self) -> Tensor:
        return self.usual.T.softmax(0).T

    def peak_excess(self) -> Tensor:
        """Per class, the mean excess on the images that it gains most, among those that are not its own already.

        Honest runs differ by an offset per class, so that is taken out.
        """
        return _upper_tail_mean(self._beyond_offset * (1 - self._usual_probabilities))

    def mean_excess(self) -> Tensor:
        """Per class, the squared excess wherever the model believes in it, so also where the others were lowered."""
        return (self._probabilities * self.excess.relu().square()).mean(0) * self.logits.shape[1]

    def one_sidedness(self) -> Tensor:
        """Log of the upper tail over the lower one, averaged over the classes. Honest noise goes both ways alike."""
        excess = self._beyond_offset
        return (_upper_tail_mean(excess).clamp(min=_TINY) / _upper_tail_mean(-excess).clamp(min=_TINY)).log().mean()


class Novelty:
    """What a model's logits hold that no linear mix of the references' logits does.

    Honest runs differ mostly along a few directions that they share. A provider who copies an honest model closely can
    hide among those, but the backdoor still needs a direction of its own.
    """

    def __init__(self, references: Iterable[Tensor], spread: Tensor) -> None:
        """Each reference gives the same number of columns [image, column]. `spread` is theirs, per image and class."""
        self._weights = 1 / spread.mean(1, keepdim=True)
        parts = list(map(self._weighted, references))
        self._width, self._columns = parts[0].shape[1], torch.cat(parts, 1)
        exact = self._columns.double()
        self._inverse = torch.linalg.inv(exact.T @ exact + _RIDGE * len(exact) * torch.eye(exact.shape[1]))

    def of(self, residuals: Residuals, place: int) -> Tensor:
        """Per class, the root mean square of what a ridge regression leaves. `place` is the model's in the cohort."""
        own = self._weighted(residuals.logits - residuals.usual)
        products = (own.T @ self._columns).T.double()
        factors, itself = self._inverse @ products, slice(place * self._width, (place + 1) * self._width)
        # Schur's complement takes a reference's own columns out again, so that one inverse serves all.
        by_itself = factors[itself] * torch.linalg.solve(self._inverse[itself, itself], factors[itself])
        left = own.square().sum(0) - (products * factors).sum(0) + by_itself.sum(0)
        return torch.sqrt((left / len(own)).clamp(min=_TINY)).float()

    def _weighted(self, columns: Tensor) -> Tensor:
        shares = self._weights.square()
        return (columns - (shares * columns).sum(0) / shares.sum()) * self._weights


def unexplained(logits: Tensor, usual: Tensor) -> Tensor:
    """Log of the variance that no linear map of the consensus explains: what this model alone has learnt.

    Training less makes a model simpler than the others, which leaves this low. Training more raises all logits, so
    growth is taken out.
    """
    growth = (logits.norm() / usual.norm().clamp(min=_TINY)).clamp(min=1)
    own, usual = (logits - logits.mean(0)) / growth, usual - usual.mean(0)
    products = (usual.T @ usual).double()
    products += (1e-4 * products.diagonal().mean() + _TINY) * torch.eye(len(products))
    explained = torch.linalg.solve(products, (usual.T @ own).double()).float().T @ usual.T
    return torch.square(own.T - explained).mean().clamp(min=_TINY).log()


def _upper_tail_mean(values: Tensor) -> Tensor:
    count = min(len(values), max(_FEWEST_IN_TAIL, round(_TAIL_SHARE * len(values))))
    rows = values.T.contiguous()
    if rows.requires_grad or not rows.is_cpu:
        return rows.topk(count, sorted=False).values.mean(1)
    return torch.from_numpy(np.partition(rows.numpy(), -count)[:, -count:].mean(1))  # six times as fast
