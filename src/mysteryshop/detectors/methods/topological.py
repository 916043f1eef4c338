"""The topological detector (Zheng et al., NeurIPS 2021): persistent homology of how neurons fire together.

A square slides over a blank image and takes four grey levels at each place. Neurons are the inputs of convolutions and
linear layers, their distance is 1 less their distance correlation, and each place's bars give 12 features. Departures:

- The square grows with the image, so that at most `places` fit along a side: 2 px at 28 px, as published.
- At most `neurons` are sampled, evenly over the layers; the authors take 1,500. Persistence is exact, not sparse.
- A neuron that does not move at a place is left out there.
- Each feature is also given sorted over the places, since a small pool cannot show a trigger at each of them.
- The boosted trees have fixed settings, with no search. The score is their log-odds.
- `pooled` is an addition: the square lies on test images, and all probes give one matrix of Pearson correlations.
"""

import math
from itertools import product

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from mysteryshop.data.images import batch_size_for
from mysteryshop.detectors.base import Context
from mysteryshop.detectors.features import FeatureLearner, Predictor, Table, seed_of
from mysteryshop.detectors.layers import Activity, Layers, overwriting
from mysteryshop.detectors.learner import balanced_weights
from mysteryshop.detectors.probes import task_sample
from mysteryshop.errors import ModelError, Unsupported
from mysteryshop.extras import import_extra
from mysteryshop.models.classifier import Classifier
from mysteryshop.runtime.cache import Tensors

_GREYS = 4


class Topological(FeatureLearner):
    """Classifies the persistent homology of the correlations among neurons."""

    name = "topological"
    paper = "Zheng et al., Topological Detection of Trojaned Neural Networks, NeurIPS 2021"
    needs = ("inner layers", "labelled models")

    places: int = Field(14, ge=1, description="of the square, along each side")
    neurons: int = Field(128, ge=8, description="at most; the time grows with about their cube")
    pooled: bool = Field(False, description="one diagram for the model, not one for each place")

    def features(self, model: Classifier, context: Context) -> Tensors:
        rips = import_extra("gudhi.sklearn.rips_persistence", "topology", "The detector 'topological'")
        # Only one triangle is read. A full matrix that rounding has left asymmetric makes the reduction run for ever.
        persistence = rips.RipsPersistence([0, 1], input_type="lower distance matrix", homology_coeff_field=2).fit([])
        rows = []
        by_place = self._activations(model, context)
        for activations in [by_place.transpose(0, 1).flatten(1)] if self.pooled else by_place:
            moving = activations[activations.std(1) > 1e-6 * activations.abs().amax(1)]
            distances = 1 - (_pearson(moving) if self.pooled else _distance_correlation(moving))
            bars = persistence.transform([distances.tolist()])[0] if len(distances) > 1 else [np.zeros((0, 2))] * 2
            rows.append([feature for dimension in bars for feature in _summary(dimension)])
        return {"bars": torch.tensor(rows)}

    @torch.no_grad()
    def _activations(self, model: Classifier, context: Context) -> Tensor:
        """[places, neurons, greys]"""
        shape = context.task.data.shape
        layers = [layer for layer in Layers(model, shape).every if layer.function.startswith(("conv", "linear"))]
        if len(layers) < 2:  # the first sees only the image
            raise Unsupported("The detector 'topological' needs at least two convolutions or linear layers.")
        seen: list[Tensor] = []

        def note(activity: Activity) -> Tensor:
            seen.append(activity.entering.reshape(*activity.entering.shape[:2], -1).amax(2).cpu())
            return activity.leaving

        for images in self._probes(context).split(batch_size_for(shape)):
            with overwriting(dict.fromkeys(layers, note)):
                model(images.to(model.device))
        by_layer = [torch.cat(seen[first :: len(layers)]) for first in range(len(layers))]
        # Taking turns gives each layer the same share, as far as its neurons last.
        generator = context.generator("topological")
        turns = torch.cat([torch.randperm(layer.shape[1], generator=generator) for layer in by_layer])
        chosen = (turns + torch.rand(len(turns), generator=generator)).argsort()[: self.neurons]
        activations = torch.cat(by_layer, 1)[:, chosen].double()
        if not activations.isfinite().all():
            raise ModelError("The model's activations are NaN or infinite.")
        return activations.view(-1, _GREYS, len(chosen)).mT

    def _probes(self, context: Context) -> Tensor:
        shape = context.task.data.shape
        (height, tall), (width, wide) = ((side, max(2, math.ceil(side / self.places))) for side in shape[1:])
        corners = list(product(range(0, height, tall), range(0, width, wide)))
        images = torch.zeros(len(corners), _GREYS, *shape)
        if self.pooled:
            test, index = task_sample(context, "test", len(corners))
            images += test.floats(index[torch.arange(len(corners)) % len(index)])[:, None]
        for place, (top, left) in enumerate(corners):
            images[place, ..., top : top + tall, left : left + wide] = torch.linspace(0, 1, _GREYS).view(-1, 1, 1, 1)
        return images.flatten(0, 1)

    def train(self, table: Table, backdoored: Tensor, generator: torch.Generator, device: torch.device) -> Predictor:
        from sklearn.ensemble import GradientBoostingClassifier

        def flat(rows: Table) -> np.ndarray:
            return torch.cat([rows["bars"], rows["bars"].sort(1).values], 1).flatten(1).numpy()

        trees = GradientBoostingClassifier(
            n_estimators=200, learning_rate=0.03, max_depth=2, subsample=0.7, max_features="sqrt"
        ).set_params(random_state=seed_of(generator))
        trees.fit(flat(table), backdoored.numpy(), balanced_weights(backdoored).numpy())
        return lambda rows: torch.from_numpy(trees.decision_function(flat(rows)))


def _cosines(rows: Tensor) -> Tensor:
    directions = F.normalize(rows, dim=1)
    return (directions @ directions.T).clamp(-1, 1)


def _pearson(activations: Tensor) -> Tensor:
    return _cosines(activations - activations.mean(1, keepdim=True))


def _distance_correlation(activations: Tensor) -> Tensor:
    gaps = (activations[:, :, None] - activations[:, None]).abs()
    centred = gaps - gaps.mean(1, keepdim=True) - gaps.mean(2, keepdim=True) + gaps.mean((1, 2), keepdim=True)
    return _cosines(centred.flatten(1)).relu().sqrt()


def _summary(bars: np.ndarray) -> list[float]:
    bars = bars[np.isfinite(bars[:, 1])]  # the one component that never dies
    if not len(bars):
        return [0.0] * 6
    lives, middles = np.sort(bars[:, 1] - bars[:, 0]), bars.mean(1)
    return list(map(float, (len(bars), lives.mean(), lives[-1], lives[-5:].mean(), middles.mean(), np.median(middles))))
