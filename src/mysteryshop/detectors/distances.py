"""The mystery shopping paper's distances between two models' outputs, and its aggregates over the images."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Literal, get_args

import torch
from torch import Tensor

from mysteryshop.models.residuals import centred
from mysteryshop.runtime.subject import Probes, Subject

Distance = Literal["ce", "kl", "cos", "cosl", "label"]
Aggregate = Literal["mean", "median", "std", "max"]  # as torch names them

# Each distance is a view of one model's logits, and a product of two such views per image.
# Both are laid out [classes, images], where a sum over few classes is several times faster.
_VIEWS: dict[Distance, Callable[[Tensor], Tensor]] = {
    "ce": lambda logits: logits.log_softmax(0),
    "kl": lambda logits: logits.log_softmax(0),
    "cos": lambda logits: _unit(logits.softmax(0)),
    "cosl": lambda logits: _unit(logits),
    "label": lambda logits: logits.max(0).indices,
}
_PRODUCTS: dict[Distance, Callable[[Tensor, Tensor], Tensor]] = {
    "ce": lambda own, other: -(own.exp() * other).sum(0),
    "kl": lambda own, other: (own.exp() * (own - other)).sum(0),
    "cos": lambda own, other: 1 - (own * other).sum(0),
    "cosl": lambda own, other: 1 - (own * other).sum(0),
    "label": lambda own, other: (own != other).float(),
}


def _unit(vectors: Tensor) -> Tensor:
    """`F.normalize` is several times slower along this axis."""
    return vectors / vectors.square().sum(0).sqrt().clamp(min=1e-12)


def aggregates_of(distance: Distance) -> list[Aggregate]:
    return ["mean"] if distance == "label" else list(get_args(Aggregate))


class Comparison:
    """Pairs of models on one probe set. A pair's images are gone through once for all the aggregates.

    `shared` says that `probes_of` gives every model the same images. Otherwise a pair is compared on both its sets.
    """

    def __init__(self, probes_of: Callable[[Subject], Probes], *, shared: bool) -> None:
        self.probes_of, self._shared = cache(probes_of), shared
        self._known: dict[tuple[str, str, Distance, bool], dict[Aggregate, float]] = {}
        self._offsets: dict[str, float] = {}
        self._viewed: Distance | None = None
        self._views: dict[tuple[str, bool], Tensor] = {}

    def between(self, own: Subject, other: Subject, distance: Distance, centre: bool) -> dict[Aggregate, float]:
        """With `centre`, each image's mean logit is taken off first."""
        key = (own.digest, other.digest, distance, centre)
        if key not in self._known:
            for measured, views in self._pairs_of_views(own, other, distance, centre):
                values = _PRODUCTS[measured](*views)
                found = {name: float(getattr(torch, name)(values)) for name in aggregates_of(measured)}
                self._known[own.digest, other.digest, measured, centre] = found
        return self._known[key]

    def offset(self, model: Subject) -> float:
        """How far the model's mean logit usually lies from 0."""
        if model.digest not in self._offsets:
            self._offsets[model.digest] = float(model.logits(self.probes_of(model)).mean(1).square().mean().sqrt())
        return self._offsets[model.digest]

    def _pairs_of_views(
        self, own: Subject, other: Subject, distance: Distance, centre: bool
    ) -> Iterable[tuple[Distance, list[Tensor]]]:
        if self._shared:
            return [(distance, [self._shared_view(model, distance, centre) for model in (own, other)])]
        # Every model's logits on every other's probes would not fit in memory. So while they are read, all is measured.
        sets = {probes.key: probes for probes in map(self.probes_of, (own, other))}.values()
        logits = [_laid_out(torch.cat([model.logits(one) for one in sets]), centre) for model in (own, other)]
        return [(name, [view(one) for one in logits]) for name, view in _VIEWS.items()]

    def _shared_view(self, model: Subject, distance: Distance, centre: bool) -> Tensor:
        if distance != self._viewed:  # each view is as large as the logits, so only one kind is kept
            self._viewed, self._views = distance, {}
        if (model.digest, centre) not in self._views:
            self._views[model.digest, centre] = _VIEWS[distance](_laid_out(model.logits(self.probes_of(model)), centre))
        return self._views[model.digest, centre]


def _laid_out(logits: Tensor, centre: bool) -> Tensor:
    return (centred(logits) if centre else logits).T.contiguous()
