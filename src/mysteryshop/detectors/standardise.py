"""Putting a statistic on the scale of the references."""

import torch
from torch import Tensor


def others_mean(values: Tensor, references: int) -> Tensor:
    """For each row, the mean of the first `references` rows, leaving out the row itself."""
    total = values[:references].sum(0)
    own = (total - values[:references]) / max(1, references - 1)
    return torch.cat([own, (total / references).expand_as(values[references:])])


def standardise(
    values: Tensor, references: int, *, least_spread: float | Tensor = 1e-6, pooled: bool = False
) -> Tensor:
    """Each row [model, column] in standard deviations of the first `references` rows, leaving out the row itself.

    With `pooled`, all columns share one deviation, which a small pool estimates far better.
    """
    values = values.double()
    values = values - values[:references].median(0).values  # so that the sums of squares lose no precision
    mean = others_mean(values, references)
    counts = references - (torch.arange(len(values)) < references).double()[:, None]
    variance = (others_mean(values.square(), references) - mean.square()) * counts / (counts - 1).clamp(min=1)
    if pooled:
        variance = variance.mean(1, keepdim=True)
    return (values - mean) / variance.clamp(min=0).sqrt().clamp(min=least_spread)
