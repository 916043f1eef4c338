"""Linear weight classification (Huster et al., 2024): logistic regression on the most telling single weights.

Departures:

- Tensors are sorted by default, since a pool's models come from different seeds. `sort=false` is the base version.
- A larger tensor is reduced to `values` entries: evenly spaced quantiles if it is sorted, evenly spaced weights if not.
- The reference that is subtracted is the task's `start_from`. Without one, nothing is.
- Parameters are read, and buffers are not. Clean and backdoored models weigh the same in the loss.
- C is a setting, and is not tuned. The score is the log-odds.
"""

from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor

from mysteryshop.detectors.base import Context
from mysteryshop.detectors.features import FeatureLearner, Predictor, Table, joined, parameters_of, seed_of
from mysteryshop.models.classifier import Classifier
from mysteryshop.runtime.cache import Tensors

_TENSORS, _PER_TENSOR, _OVERALL, _SPLITS = 25, 40, 1000, 10


class LinearWeights(FeatureLearner):
    """Fits a linear classifier on selected weights."""

    name = "linear-weights"
    paper = "Huster et al., Solving Trojan Detection Competitions with Linear Weight Classification, 2024"
    needs = ("weights", "labelled models")

    subtract: bool = Field(True, description="the weights of the task's `start_from`")
    scale: Literal["tensor", "model", "none"] = "tensor"
    sort: bool = True
    values: int = Field(1024, ge=2, description="at most, from each tensor")
    select_tensors: bool = True
    c: float = Field(0.3, gt=0, description="the inverse strength of the L2 penalty")

    def features(self, model: Classifier, context: Context) -> Tensors:
        tensors = {name: tensor.flatten() for name, tensor in parameters_of(model).items()}
        if self.subtract and context.task.start_from:
            start = context.remember("starting weights", lambda: parameters_of(context.task.untrained(0)))
            tensors = {name: tensor - start[name].flatten() for name, tensor in tensors.items()}
        overall = torch.cat(list(tensors.values())).std() if self.scale == "model" else torch.ones(())
        features = {}
        for name, tensor in tensors.items():
            deviation = tensor.std(correction=0) if self.scale == "tensor" else overall
            places = torch.linspace(0, len(tensor) - 1, min(len(tensor), self.values), dtype=torch.float64).long()
            kept = (tensor.sort().values if self.sort else tensor)[places]
            features[name] = (kept / deviation if deviation > 0 else 0 * kept).float()
        return features

    def train(self, table: Table, backdoored: Tensor, generator: torch.Generator, device: torch.device) -> Predictor:
        if self.select_tensors:
            names = self._best_tensors(table, backdoored, generator)
            chosen = {name: _most_discriminative(table[name], backdoored, _PER_TENSOR) for name in names}

            def select(rows: Table) -> Tensor:
                return joined({name: rows[name][:, columns] for name, columns in chosen.items()})
        else:
            best = _most_discriminative(joined(table), backdoored, _OVERALL)

            def select(rows: Table) -> Tensor:
                return joined(rows)[:, best]

        regression = self._regression(select(table), backdoored)
        return lambda rows: torch.from_numpy(regression.decision_function(select(rows).numpy()))

    def _best_tensors(self, table: Table, backdoored: Tensor, generator: torch.Generator) -> list[str]:
        from sklearn.model_selection import StratifiedShuffleSplit

        if len(table) <= _TENSORS:
            return list(table)
        splitter = StratifiedShuffleSplit(_SPLITS, test_size=0.2, random_state=seed_of(generator))
        splits = list(splitter.split(backdoored.numpy(), backdoored.numpy()))

        def held_out_auroc(rows: Tensor) -> float:
            total = 0.0
            for train, test in splits:
                kept = rows[:, _most_discriminative(rows[train], backdoored[train], _PER_TENSOR)]
                scores = self._regression(kept[train], backdoored[train]).decision_function(kept[test].numpy())
                total += float(_rank_sums(torch.from_numpy(scores)[:, None], backdoored[test]))
            return total

        return sorted(table, key=lambda name: -held_out_auroc(table[name]))[:_TENSORS]

    def _regression(self, rows: Tensor, backdoored: Tensor) -> Any:
        from sklearn.linear_model import LogisticRegression

        regression = LogisticRegression(C=self.c, class_weight="balanced", max_iter=1000)
        return regression.fit(rows.numpy(), backdoored.numpy())


def _rank_sums(rows: Tensor, backdoored: Tensor) -> Tensor:
    """Each column's AUROC less one half, times the number of pairs: a rank sum."""
    from scipy.stats import rankdata

    ranks = torch.from_numpy(rankdata(rows.numpy(), axis=0))
    return (ranks[backdoored] - (len(rows) + 1) / 2).sum(0)


def _most_discriminative(rows: Tensor, backdoored: Tensor, count: int) -> Tensor:
    return _rank_sums(rows, backdoored).abs().argsort(descending=True, stable=True)[:count]
