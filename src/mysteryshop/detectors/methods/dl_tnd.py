"""DL-TND (Wang et al., ECCV 2020): for a backdoor's target, universal and per-image changes take the same shortcut.

The search and its defaults are those of the authors' program. Departures:

- Its pattern starts black and hardly moves, because its rates are applied to pixels in 0-255. Such a pattern can do
  nothing on a dark background. Here it starts grey, and the rates apply to pixels in [0, 1].
- One backward pass serves both mask and pattern, and classes are searched side by side.
- The sparsity constant is bisected above 1, without the authors' first restart at 0.01: below 1, each step takes more
  from the mask than Adam adds.
- A class whose restarts all fail is scored by the best of them, and not by its untouched images.
- With many classes, each is tested against a sample of the others' images, not five of every class.
"""

from dataclasses import dataclass

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from mysteryshop.data.images import Images
from mysteryshop.detectors.base import Context, Evidence
from mysteryshop.detectors.standalone import Standalone
from mysteryshop.detectors.triggers.engine import group_size
from mysteryshop.detectors.triggers.gradients import logits_and_gradients, margins, require_gradients
from mysteryshop.detectors.triggers.stamps import Adam
from mysteryshop.errors import Unsupported
from mysteryshop.models.classifier import Classifier
from mysteryshop.models.folding import streamlined

_CONFIDENCE = 15.0
_BETAS = (0.9, 0.999)
_COMPLYING = 0.7
_SINGLE_RATE = 0.1
_NEARLY_SMALLEST = 1.1
_QUANTILE = 0.25


@dataclass(frozen=True)
class _Outcome:
    logits: Tensor  # [searches, images, K]
    size: Tensor
    succeeded: Tensor


class DlTnd(Standalone):
    """Scores how alike the logits are under one universal change and under changes made for each image."""

    name = "dl-tnd"
    paper = "Wang et al., Practical Detection of Trojan Neural Networks, ECCV 2020"
    needs = ("gradients",)

    threshold: float = Field(0.75, description="the cosine similarity above which the rule fires")
    own_images: int = Field(5, ge=1, description="of the class under test")
    other_images: int = Field(45, ge=1, description="of the other classes")
    restarts: int = Field(7, ge=1, description="of the universal search, to find its sparsest setting")
    steps: int = Field(101, ge=1, description="per search")
    rate: float = Field(0.01, gt=0, description="of the universal search")
    constant: float = Field(6.0, ge=1, description="the largest sparsity constant; a larger one allows a larger mask")

    def examine(self, model: Classifier, context: Context) -> Evidence:
        test, classes = context.task.data.test, model.wiring.outputs
        if len(test.labels.unique()) < 2:
            raise Unsupported("DL-TND needs test images from at least two classes.")
        model, order = streamlined(model, test.shape), _by_turns(test.labels, context.generator("dl-tnd"))
        groups = torch.arange(classes).split(group_size(test.shape, classes, self.own_images + self.other_images))
        found = [self._compare(model, test, order, targets) for targets in groups]
        similarity, size = (torch.cat(part) for part in zip(*found, strict=True))  # [classes, restarts]
        counts = (size == size.amin(1, keepdim=True)) | (size < _NEARLY_SMALLEST * size.min())
        scores = similarity.masked_fill(~counts, -1).amax(1)
        return Evidence(float(scores.max()), int(scores.argmax()), class_scores=scores.tolist())

    def _compare(self, model: Classifier, test: Images, order: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """For each target and restart, the similarity and the size of the universal mask: infinite if it failed."""
        index = torch.stack([self._images_for(target, test.labels, order) for target in targets.tolist()])
        images = test.floats(index.flatten()).contiguous().unflatten(0, index.shape).to(model.device)
        labels, targets, others = test.labels[index].to(model.device), targets.to(model.device), self.other_images
        alone = images[:, :others].flatten(0, 1)[:, None]
        goals = targets.repeat_interleave(others)[:, None]
        single = self._search(model, alone, goals, goals, _SINGLE_RATE, images.new_ones(len(goals)))
        low, high = images.new_ones(len(targets)), images.new_full((len(targets),), self.constant)
        similarities, sizes = [], []
        for _ in range(self.restarts):
            constant = (low + high) / 2
            universal = self._search(model, images, labels, targets[:, None], self.rate, constant)
            low, high = low.where(universal.succeeded, constant), constant.where(universal.succeeded, high)
            cosines = F.cosine_similarity(universal.logits[:, :others], single.logits.view(len(targets), others, -1), 2)
            similarities.append(cosines.quantile(_QUANTILE, dim=1))
            sizes.append(universal.size.masked_fill(~universal.succeeded, torch.inf))
        return torch.stack(similarities, 1), torch.stack(sizes, 1)

    def _images_for(self, target: int, labels: Tensor, order: Tensor) -> Tensor:
        """Images of other classes, and then its own. If there are too few, those of other classes repeat."""
        own, others = order[labels[order] == target][: self.own_images], order[labels[order] != target]
        return torch.cat([others[torch.arange(self.other_images + self.own_images - len(own)) % len(others)], own])

    def _search(
        self, model: Classifier, images: Tensor, labels: Tensor, targets: Tensor, rate: float, constant: Tensor
    ) -> _Outcome:
        """One change for each row of `images`. Those labelled as the target should get their label, others lose it."""
        goals = torch.stack([labels, torch.where(labels == targets, 1, -1)], 2).flatten(0, 1)
        adam = Adam.start(torch.stack([torch.zeros_like(images[:, 0]), torch.full_like(images[:, 0], 0.5)], 1))
        succeeded = torch.zeros_like(constant, dtype=torch.bool)
        for step in range(self.steps):
            mask, pattern = adam.values.split(1, dim=1)
            gap = pattern - images
            logits, gradients = logits_and_gradients(model, images.addcmul(mask, gap).flatten(0, 1), goals, _compliance)
            if step == 0:
                require_gradients(gradients)
            succeeded |= (_compliance(logits, goals) >= 0).view(labels.shape).float().mean(1) > _COMPLYING
            gradients = gradients.reshape(images.shape)
            adam = adam.ascend(
                torch.stack([gap.mul_(gradients).sum(1), gradients.sum(1) * mask[:, 0]], 1), rate, _BETAS
            )
            adam.values[:, 0] -= rate / constant[:, None, None, None]
            adam.values.clamp_(0, 1)
        return _Outcome(logits.view(*labels.shape, -1), adam.values[:, 0].sum((1, 2, 3)), succeeded)


def _compliance(logits: Tensor, goals: Tensor) -> Tensor:
    """`goals` has rows of a class and 1 if it should win, or −1 if it should lose."""
    return (goals[:, 1] * margins(logits, goals[:, 0])).clamp_max(_CONFIDENCE)


def _by_turns(labels: Tensor, generator: torch.Generator) -> Tensor:
    """A random order in which every class has its first image before any has its second, and so on."""
    order = torch.randperm(len(labels), generator=generator)
    in_classes, places = labels[order].sort(stable=True)
    turns = torch.empty_like(order)
    turns[places] = torch.arange(len(labels)) - torch.searchsorted(in_classes, in_classes)
    return order[turns.argsort(stable=True)]
