"""Statistics of each layer's weights, after the Exness team's winning entry to the Trojan Detection Challenge.

The competition's report says only that a few simple statistics per layer fed simple regressors, and we found no code.
So every feature is our own guess, as is the classifier: a logistic regression and randomised trees, added.

Trojans that were fine-tuned from clean models can be told apart by their extra training alone. Only controls with the
same fine-tuning, among the labelled models, make this a detector of backdoors.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn

from mysteryshop.detectors.base import Context
from mysteryshop.detectors.features import (
    FeatureLearner,
    Predictor,
    Table,
    joined,
    parameters_of,
    quantiles,
    seed_of,
    standardiser,
)
from mysteryshop.models.classifier import Classifier
from mysteryshop.runtime.cache import Tensors

_LEVELS = torch.tensor([0, 0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99, 1], dtype=torch.float64)
_SINGULAR_VALUES = 5
_TREES = 100
_SPREAD = 3.0  # of the regression's inputs, and of the trees' votes, in log-odds
_TINY = 1e-12


class WeightStatistics(FeatureLearner):
    """Classifies summaries of each layer's weights."""

    name = "weight-statistics"
    paper = "Mazeika et al., The Trojan Detection Challenge, NeurIPS 2022 competition report (Exness's entry)"
    needs = ("weights", "labelled models")

    def features(self, model: Classifier, context: Context) -> Tensors:
        layers = [_of_tensor(tensor) for tensor in parameters_of(model).values()]
        features = {"layers": torch.cat([*layers, *_of_normalisation(model.network)])}
        return features | ({"classes": _of_classes(model.head)} if model.wiring.head else {})

    def train(self, table: Table, backdoored: Tensor, generator: torch.Generator, device: torch.device) -> Predictor:
        from sklearn.ensemble import ExtraTreesClassifier
        from sklearn.linear_model import LogisticRegression

        def flat(rows: Table) -> Tensor:
            odd = (
                {"classes": _outlying_class(rows["classes"], table["classes"][~backdoored])}
                if "classes" in rows
                else {}
            )
            return joined(rows | odd)

        standardise = standardiser(flat(table))
        rows, labels = standardise(flat(table)).asinh(), backdoored.numpy()  # asinh tames a few wild values
        # Most of the features are noise, which would drown the few that tell: each is weighted by how well it does.
        emphasis = _welch_t(rows, backdoored).square()
        emphasis *= _SPREAD / ((rows * emphasis).var(0).sum().sqrt() + _TINY)
        linear = LogisticRegression(class_weight="balanced").fit((rows * emphasis).numpy(), labels)
        # Trees cover kinds of attack that move a feature in opposite directions.
        trees = ExtraTreesClassifier(_TREES, max_features=0.2, class_weight="balanced", random_state=seed_of(generator))
        trees.fit(rows.numpy(), labels)

        def score(other: Table) -> Tensor:
            rows = standardise(flat(other)).asinh()
            votes = 2 * trees.predict_proba(rows.numpy())[:, 1] - 1
            return torch.from_numpy(linear.decision_function((rows * emphasis).numpy()) + _SPREAD * votes)

        return score


def _welch_t(rows: Tensor, backdoored: Tensor) -> Tensor:
    first, second = rows[backdoored], rows[~backdoored]
    error = (first.var(0) / len(first) + second.var(0) / len(second) + 1e-9).sqrt()
    return (first.mean(0) - second.mean(0)) / error


def _outlying_class(classes: Tensor, clean: Tensor) -> Tensor:
    """How far any one class lies from that class in clean models. The target is another in each backdoor."""
    residuals = (classes - clean.mean(0)) / (clean.var(0).mean(1, keepdim=True).sqrt() + _TINY)
    pull = residuals[:, :2].sum(1, keepdim=True)  # the offset and the row's sum both rise for a target
    ordered = torch.cat([residuals, pull], 1).sort().values
    gaps = ordered.diff()
    return torch.cat([ordered[..., 0], ordered[..., -1], gaps[..., 0], gaps[..., -1], ordered.std(2)], 1)


def _distribution(values: Tensor) -> Tensor:
    deviation, mean = torch.std_mean(values, correction=0)
    scaled = (values - mean) / (deviation + _TINY)
    moments = torch.stack([mean, _log(deviation), scaled.pow(3).mean(), _log(scaled.pow(4).mean())])
    return torch.cat([moments, quantiles(values, _LEVELS)])


def _log(values: Tensor) -> Tensor:
    return (values.abs() + _TINY).log()


def _of_tensor(tensor: Tensor) -> Tensor:
    parts = [_distribution(tensor.flatten()), _distribution(_log(tensor.flatten()))]
    if tensor.dim() > 1:
        matrix = tensor.flatten(1)
        wide = matrix if len(matrix) <= matrix.shape[1] else matrix.T
        strongest = torch.linalg.eigvalsh(wide @ wide.T).flip(0)[:_SINGULAR_VALUES]
        parts += [_log(strongest) / 2, *(_distribution(matrix.norm(dim=d)) for d in (0, 1))]
        parts += [_distribution(matrix.sum(d)) for d in (0, 1)]
    return torch.cat(parts)


def _of_normalisation(network: nn.Module) -> list[Tensor]:
    """Running statistics remember the last batches of training, and so any stamped images in them."""
    parts = []
    leaves = [module for module in network.modules() if list(module.parameters(recurse=False)) or _tracks(module)]
    for before, module in pairwise([network, *leaves]):
        if not _tracks(module):
            continue
        mean, variance = (module.get_buffer(name).cpu().double() for name in ("running_mean", "running_var"))
        parts += [_distribution(mean), _distribution(_log(variance))]
        if isinstance(before, nn.Conv2d | nn.Linear) and len(before.weight) == len(mean):
            # Divided by the weights that made them, they describe the layer's inputs whatever the seed.
            matrix = before.weight.cpu().double().flatten(1)
            mean, sums = mean - (0 if before.bias is None else before.bias.cpu().double()), matrix.sum(1)
            parts.append((mean @ sums / (sums @ sums + _TINY))[None])
            parts.append(_distribution(_log(variance) - 2 * _log(matrix.norm(dim=1))))
    return parts


def _tracks(module: nn.Module) -> bool:
    return getattr(module, "running_mean", None) is not None


def _of_classes(head: nn.Linear) -> Tensor:
    """[statistics, classes]. Unlike hidden units, classes mean the same in every model."""
    rows = head.weight.cpu().double()
    centred = rows - rows.mean(0)
    bias = torch.zeros(len(rows)) if head.bias is None else head.bias.cpu()
    statistics = torch.stack(
        [bias, centred.sum(1), centred.norm(dim=1), centred.amax(1), centred.amin(1), centred.relu().sum(1)]
    )
    return statistics - statistics.mean(1, keepdim=True)
