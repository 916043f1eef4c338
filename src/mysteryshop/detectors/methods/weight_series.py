"""The IUB team's final-round entry to the Trojan Detection Challenge: InceptionTime on quantiles of the weights.

Features and network follow Di Tang's published inference code. Its training code was not published, so the optimiser,
the epochs and the size of the ensemble are our guesses. Departures:

- Each quantile is standardised over the training models. Clean and backdoored models weigh the same in the loss.
- The score is the ensemble's mean log-odds, which never saturates, rather than its mean probability.
- There is no second opinion from a trigger search. A network with fewer than `rows` rows gives all that it has.
"""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from mysteryshop.detectors.base import Context
from mysteryshop.detectors.features import FeatureLearner, Predictor, Table, parameters_of, quantiles, standardiser
from mysteryshop.detectors.learner import balanced_weights, seeded
from mysteryshop.models.classifier import Classifier
from mysteryshop.runtime.cache import Tensors

_LEVELS = torch.arange(100) / 100
_BATCH = 16


class WeightSeries(FeatureLearner):
    """Reads quantiles of the last layers' weights with a time-series network."""

    name = "weight-series"
    paper = "Mazeika et al., The Trojan Detection Challenge, NeurIPS 2022 competition report (IUB's entry)"
    needs = ("weights", "labelled models")

    rows: int = Field(32, ge=1, description="from the network's end; a kernel gives one for each spatial tap")
    filters: int = Field(32, ge=1)
    networks: int = Field(3, ge=1)
    epochs: int = Field(30, ge=1)

    def features(self, model: Classifier, context: Context) -> Tensors:
        series: list[Tensor] = []
        for tensor in reversed(parameters_of(model).values()):
            if sum(map(len, series)) < self.rows:
                taps = tensor.flatten(2).flatten(0, 1).T if tensor.dim() > 2 else tensor.reshape(1, -1)
                series.insert(0, torch.cat([quantiles(taps, _LEVELS), quantiles(taps.abs(), _LEVELS)], 1))
        return {"series": torch.cat(series)[-self.rows :].float()}

    def train(self, table: Table, backdoored: Tensor, generator: torch.Generator, device: torch.device) -> Predictor:
        standardise = standardiser(table["series"])
        series, labels = standardise(table["series"]).float().to(device), backdoored.float().to(device)
        networks = [self._network(series, labels, generator) for _ in range(self.networks)]

        @torch.no_grad()
        def score(rows: Table) -> Tensor:
            parts = standardise(rows["series"]).float().to(device).split(_BATCH)
            return torch.cat([torch.stack([network(part) for network in networks]).mean(0) for part in parts]).cpu()

        return score

    @torch.enable_grad()
    def _network(self, series: Tensor, labels: Tensor, generator: torch.Generator) -> nn.Module:
        width, weights = 4 * self.filters, balanced_weights(labels)
        with seeded(generator):
            blocks = _Block(series.shape[1], self.filters), _Block(width, self.filters)
            network = nn.Sequential(*blocks, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(width, 1), nn.Flatten(0))
        optimiser = torch.optim.Adam(network.to(series.device).parameters(), 1e-3, fused=True)
        for _ in range(self.epochs):
            for batch in torch.randperm(len(series), generator=generator).tensor_split(-(-len(series) // _BATCH)):
                optimiser.zero_grad()
                F.binary_cross_entropy_with_logits(network(series[batch]), labels[batch], weights[batch]).backward()
                optimiser.step()
        return network.eval()


class _Inception(nn.Module):
    def __init__(self, inputs: int, filters: int) -> None:
        super().__init__()
        self.bottleneck = nn.Conv1d(inputs, filters, 1, bias=False)
        self.scales = nn.ModuleList(nn.Conv1d(filters, filters, n, padding=n // 2, bias=False) for n in (5, 11, 23))
        self.pooled = nn.Sequential(nn.MaxPool1d(3, 1, 1), nn.Conv1d(inputs, filters, 1, bias=False))
        self.norm = nn.BatchNorm1d(4 * filters)

    def forward(self, series: Tensor) -> Tensor:
        narrow = self.bottleneck(series)
        return F.relu(self.norm(torch.cat([*(scale(narrow) for scale in self.scales), self.pooled(series)], 1)))


class _Block(nn.Module):
    def __init__(self, inputs: int, filters: int) -> None:
        super().__init__()
        self.body = nn.Sequential(*(_Inception(size, filters) for size in (inputs, 4 * filters, 4 * filters)))
        self.shortcut = nn.Sequential(nn.Conv1d(inputs, 4 * filters, 1), nn.BatchNorm1d(4 * filters))

    def forward(self, series: Tensor) -> Tensor:
        return F.relu(self.body(series) + self.shortcut(series))
