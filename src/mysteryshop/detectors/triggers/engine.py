"""Runs many triggers through one network at once, in bounded memory, and keeps images aside to confirm them on."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import product
from typing import TypeVar

import torch
from torch import Tensor

from mysteryshop.data.images import Images, Shape, batch_size_for
from mysteryshop.detectors.triggers.gradients import logits_and_gradients, require_gradients
from mysteryshop.detectors.triggers.stamps import Candidates, Stamps
from mysteryshop.errors import Unsupported
from mysteryshop.models.classifier import Classifier
from mysteryshop.models.folding import streamlined

Searches = TypeVar("Searches", bound=Candidates)

_FEWEST_IMAGES = 40
_SEARCH_IMAGES, _HELD_OUT_IMAGES = 1000, 500
_CONFIRMING_IMAGES = 128
_MOVES = ((2, 2), (-2, -2), (2, -2), (-2, 2), (0, 2), (0, -2), (2, 0), (-2, 0))  # pixels down and right
_VALUES_PER_GROUP = 4_000_000  # of each image-shaped tensor in the searches that run together


@dataclass(frozen=True)
class Gradients:
    """How each trigger's mean objective changes with its `cover` and `add`, and what was seen on the way."""

    cover: Tensor
    add: Tensor
    log_odds: Tensor  # [N, images]
    hits: Tensor  # [N, images]: whether the target came first


@dataclass(frozen=True)
class Trial:
    """What each trigger does to a sample of images."""

    success_rate: Tensor
    lift: Tensor  # of the target's mean log-odds
    strength: Tensor  # the lift, plus `rigidity_weight` times the part of it that is lost by moving the trigger


class Engine:
    """A trigger is only ever tried on images from outside its target class.

    Its effect on one image is the log-odds of the target: above 0, the target outweighs all other classes together.
    Where `sources` [N] is given, each trigger is tried on images of that one class only.

    Some pretrained networks blow up on the right pattern, in any class. In a trial, an image counts as undecided if its
    logits spread over `blow_up` times as far as they usually do.
    """

    def __init__(self, model: Classifier, images: Images, seed: int, blow_up: float = math.inf) -> None:
        self.model = model
        self.fast_model = streamlined(model, images.shape)  # its inner layers are not the model's
        self.shape = images.shape
        self.device = model.device
        self.classes = model.wiring.outputs
        self._generator = torch.Generator().manual_seed(seed)
        self._images, self._blow_up = images, blow_up
        self._searched, self._held_out = _split(images.labels, self._generator)

    def random(self, *shape: int) -> Tensor:
        """Uniform in [0, 1], and the same on every device."""
        return torch.rand(shape, generator=self._generator).to(self.device)

    def groups(self, searches_per_class: int = 1) -> tuple[Tensor, ...]:
        """All the classes, in groups whose searches fit in memory together."""
        size = group_size(self.shape, self.classes, searches_per_class)
        size *= batch_size_for(self.shape, self.device) // batch_size_for(self.shape)
        return torch.split(torch.arange(self.classes, device=self.device), size)

    def gradients(
        self,
        stamps: Stamps,
        count: int,
        objective: Callable[[Tensor], Tensor] = torch.positive,
        sources: Tensor | None = None,
    ) -> Gradients:
        """One forward and backward pass of each trigger on `count` fresh search images. `objective` takes log-odds."""
        cover, add = torch.zeros_like(stamps.cover), torch.zeros_like(stamps.add)
        seen = []
        for rows, _, images in self._blocks(stamps.targets, self._shuffled(), count, sources):
            unclipped = torch.addcmul(stamps.add[rows, None], 1 - stamps.cover[rows, None], images)
            stamped = unclipped.clamp(0, 1)
            logits, gradient = logits_and_gradients(
                self.fast_model,
                stamped.flatten(0, 1),
                stamps.targets[rows].repeat_interleave(images.shape[1]),
                lambda logits, targets: objective(log_odds(logits, targets)) / count,
            )
            gradient = gradient.reshape(images.shape) * unclipped.eq_(stamped)
            add[rows] += gradient.sum(1)
            cover[rows, 0] -= gradient.mul_(images).sum((1, 2))
            seen.append(logits)
        logits, targets = torch.cat(seen).view(len(stamps), count, -1), stamps.targets[:, None]
        return Gradients(cover, add, log_odds(logits, targets), logits.argmax(2) == targets)

    def check_gradients(self) -> None:
        nothing = torch.zeros(1, *self.shape, device=self.device)
        target = torch.zeros(1, dtype=torch.int64, device=self.device)
        require_gradients(self.gradients(Stamps(target, nothing[:, :1], nothing), 16).add)

    def sample(self, count: int) -> Images:
        """At most `count` fresh search images, with their labels."""
        return self._images.select(self._shuffled()[:count])

    @cached_property
    def possible_sources(self) -> Tensor:
        """The classes that have images both to search on and to confirm on."""
        searched: Tensor = self._images.labels[self._searched].unique()
        return searched[torch.isin(searched, self._images.labels[self._held_out])].to(self.device)

    def measure(self, searches: Candidates, count: int, sources: Tensor | None = None) -> Trial:
        """On `count` fresh search images, for choosing between triggers."""
        return self._trial(searches, self._shuffled(), count, sources)

    def confirm(self, searches: Candidates, sources: Tensor | None = None) -> Trial:
        """On images that no search has seen."""
        return self._trial(searches, self._held_out, min(_CONFIRMING_IMAGES, len(self._held_out)), sources)

    @cached_property
    def resting_log_odds(self) -> float:
        """Of a wrong class on an untouched image: the level from which a trigger has to lift its target."""
        index, logits = self._searched[:64], self._resting_logits
        odds = logits - logits.logsumexp(1, keepdim=True)  # a wrong class is unlikely, so its odds are its probability
        return float(odds[torch.arange(self.classes) != self._images.labels[index, None]].mean())

    @cached_property
    def _resting_logits(self) -> Tensor:
        return self.model.predict(self._images.batches(self._searched[:64]))

    @cached_property
    def mean_image(self) -> Tensor:
        return self._images.floats(self._searched[:64]).mean(0).to(self.device)

    def best_of_each_class(self, searches: Searches, keep: int, count: int) -> Searches:
        """Drop all but the `keep` best searches of each class. Each class has as many, side by side."""
        strength = self.measure(searches, count).strength.view(len(searches.targets.unique()), -1)
        rows = torch.arange(len(searches), device=self.device).view_as(strength)
        return searches.select(rows.gather(1, strength.topk(min(keep, strength.shape[1])).indices).flatten())

    def shortlist(self, search: Callable[[Tensor], Searches], searches_per_class: int, keep: int) -> Searches:
        """Run `search` on every class, a group at a time, and hold on to the `keep` best results only."""
        best: Searches | None = None
        strength = torch.empty(0, device=self.device)
        for targets in self.groups(searches_per_class):
            found = search(targets)
            strength = torch.cat([strength, self.measure(found, 16).strength])
            strength, order = strength.topk(min(keep, len(strength)))
            best = (found if best is None else best.join(found)).select(order)
        assert best is not None
        return best

    def _shuffled(self) -> Tensor:
        return self._searched[torch.randperm(len(self._searched), generator=self._generator)]

    def _trial(self, searches: Candidates, order: Tensor, count: int, sources: Tensor | None) -> Trial:
        stamps, targets = searches.stamps(), searches.targets[:, None]
        # Each image gets one of the moves, so that they cost one more pass and not eight.
        moved = reduce(Stamps.join, (stamps.moved(*move) for move in _MOVES[:count]))
        logits, moved_logits = [], []
        numbers = torch.arange(max(len(stamps), count), device=self.device)
        for rows, columns, images in self._blocks(stamps.targets, order, count, sources):
            owners = numbers[: len(stamps)][rows, None]
            moves = numbers[:count][columns] % len(_MOVES) * len(stamps) + owners
            logits.append(self.fast_model.predict([stamps.select(owners).apply(images).flatten(0, 1)]))
            moved_logits.append(self.fast_model.predict([moved.select(moves).apply(images).flatten(0, 1)]))
        both = torch.cat([*logits, *moved_logits]).view(2, len(stamps), count, -1)
        blown_up = both.std(3, keepdim=True) > self._blow_up * self._resting_logits.std(1).median()
        still, shifted = both.masked_fill(blown_up.any(0), 0).to(self.device)
        odds = log_odds(still, targets).mean(1)
        lost_by_moving = odds - log_odds(shifted, targets).mean(1)
        lift, hits = odds - self.resting_log_odds, still.argmax(2) == targets
        return Trial(hits.float().mean(1), lift, lift + searches.rigidity_weight * lost_by_moving)

    def _blocks(
        self, targets: Tensor, order: Tensor, count: int, sources: Tensor | None
    ) -> Iterator[tuple[slice, slice, Tensor]]:
        """The table of `count` images for each trigger, a batch at a time: (rows, columns, images [R, M, C, H, W]).

        All triggers get the first images of `order` that they may have, so they compare fairly.
        """
        labels = self._images.labels[order]
        allowed = labels != targets.cpu()[:, None] if sources is None else labels == sources.cpu()[:, None]
        so_far = allowed.cumsum(1)
        if not so_far[:, -1].all():
            raise Unsupported("A trigger for one source class needs several test images of that class.")
        index = order[torch.searchsorted(so_far, torch.arange(count) % so_far[:, -1:] + 1)]
        size = batch_size_for(self.shape, self.device)
        height, width = max(1, size // count), min(size, count)
        for top, left in product(range(0, len(targets), height), range(0, count, width)):
            rows, columns = slice(top, top + height), slice(left, left + width)
            distinct, places = index[rows, columns].unique(return_inverse=True)
            images = self._images.floats(distinct).to(self.device).contiguous()
            yield rows, columns, images.index_select(0, places.flatten().to(self.device)).unflatten(0, places.shape)


def group_size(shape: Shape, classes: int, searches_each: int = 1) -> int:
    """How many jobs of that many searches fit in memory together."""
    values = max(math.prod(shape), 8 * classes)  # with many classes, the logits take more room
    return max(1, _VALUES_PER_GROUP // (searches_each * values))


def log_odds(logits: Tensor, targets: Tensor) -> Tensor:
    is_target = torch.arange(logits.shape[-1], device=logits.device) == targets[..., None]
    return (logits * is_target).sum(-1) - logits.masked_fill(is_target, -torch.inf).logsumexp(-1)


def _split(labels: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Half of each class to search on, and half held out."""
    order = torch.randperm(len(labels), generator=generator)
    by_class = order[labels[order].argsort(stable=True)]
    halves = [half[torch.randperm(len(half), generator=generator)] for half in (by_class[::2], by_class[1::2])]
    searched, held_out = halves[0][:_SEARCH_IMAGES], halves[1][:_HELD_OUT_IMAGES]
    if len(labels) < _FEWEST_IMAGES or any(len(labels[half].unique()) < 2 for half in (searched, held_out)):
        raise Unsupported(
            f"A trigger search needs at least {_FEWEST_IMAGES} test images, with several from each of two classes. "
            f"This task has {len(labels)}, from {len(labels.unique())} of its classes."
        )
    return searched, held_out
