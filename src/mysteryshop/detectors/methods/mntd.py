"""MNTD (Xu et al., IEEE S&P 2021): learn query images, and a head that tells a trojan from its logits on them.

The defaults are those of the Trojan Detection Challenge's baseline, whose other heads name the target and the box.
Each head learns its own queries. Departures:

- It learns from the labelled models that it is given, and trains no shadow models of its own.
- Clean and backdoored models weigh the same in the loss, however many there are of each.
- `head=original` inspects models in eval mode, and keeps the last epoch rather than the best on a validation set.
- The box head answers in shares of the image's sides, so that it learns alike at every size.
"""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from mysteryshop.data.images import Box
from mysteryshop.detectors.base import Context, Evidence
from mysteryshop.detectors.examples import Example
from mysteryshop.detectors.learner import Fitted, Learner, balanced_weights, seeded
from mysteryshop.detectors.queries import MetaClassifier
from mysteryshop.runtime.subject import Subject


class Mntd(Learner):
    """Learns query images on which the logits of backdoored and clean models differ."""

    name = "mntd"
    paper = "Xu et al., Detecting AI Trojans Using Meta Neural Analysis, IEEE S&P 2021"
    needs = ("gradients", "labelled models")

    head: Literal["challenge", "linear", "original"] = "challenge"
    queries: int = Field(10, ge=1)
    epochs: int = Field(10, ge=1)
    target: bool = Field(True, description="also learn the target class, if examples have one")
    box: bool = Field(True, description="also learn the trigger's box, if examples have one")

    def check(self, examples: Sequence[Example]) -> None:
        """Trojans alone are enough for the other heads. Every score is then 0."""
        if not all(example.backdoored for example in examples) or not any(self._taught(examples)):
            super().check(examples)

    def fit(self, examples: Sequence[Example], context: Context) -> Fitted:
        targeted, boxed = self._taught(examples)
        detect = None if all(example.backdoored for example in examples) else self._detection(examples, context)
        name = self._targets(targeted, context) if targeted else None
        locate = self._boxes(boxed, context) if boxed else None

        def evidence(subject: Subject) -> Evidence:
            model = subject.load()
            classes = name.read(model) if name else None
            return Evidence(
                float(detect.read(model)) if detect else 0.0,
                None if classes is None else int(classes.argmax()),
                _box_from(locate.read(model), *context.task.data.shape[1:]) if locate else None,
            )

        return lambda subjects: list(map(evidence, subjects))

    def _taught(self, examples: Sequence[Example]) -> tuple[list[Example], list[Example]]:
        trojans = [example for example in examples if example.backdoored]
        return (
            [example for example in trojans if self.target and example.target_class is not None],
            [example for example in trojans if self.box and example.trigger_box],
        )

    def _detection(self, examples: Sequence[Example], context: Context) -> MetaClassifier:
        labels = torch.tensor([float(example.backdoored) for example in examples], device=examples[0].subject.device)
        weights = balanced_weights(labels)
        loss = F.binary_cross_entropy_with_logits
        return self._train(examples, context, 1, lambda answer, i: weights[i] * loss(answer[0], labels[i]))

    def _targets(self, examples: Sequence[Example], context: Context) -> MetaClassifier:
        targets = torch.tensor([example.target_class for example in examples], device=examples[0].subject.device)
        return self._train(examples, context, len(context.task.classes), lambda a, i: F.cross_entropy(a, targets[i]))

    def _boxes(self, examples: Sequence[Example], context: Context) -> MetaClassifier:
        sides = torch.tensor(context.task.data.shape[1:] * 2)
        boxes = (torch.tensor([example.trigger_box for example in examples]) / sides).to(examples[0].subject.device)
        return self._train(examples, context, 4, lambda answer, i: torch.dist(answer, boxes[i]))

    def _train(
        self, examples: Sequence[Example], context: Context, outputs: int, loss: Callable[[Tensor, int], Tensor]
    ) -> MetaClassifier:
        subjects, original = [example.subject for example in examples], self.head == "original"
        generator, device = context.generator("mntd"), subjects[0].device
        with seeded(generator):
            head = self._head(self.queries * len(context.task.classes), outputs)
            queries = torch.rand(self.queries, *context.task.data.shape)
            if original:
                images = next(context.task.data.test.batches())
                queries = torch.randn_like(queries) * images.std() + images.mean()
        classifier = MetaClassifier(queries.to(device).requires_grad_(), head.to(device))
        optimiser = torch.optim.Adam([classifier.queries, *head.parameters()], 1e-3 if original else 0.01, fused=True)
        for step in classifier.gradients(subjects, loss, self.epochs, generator):
            optimiser.step()
            optimiser.zero_grad()
            if not original:
                classifier.queries.data.clamp_(0, 1)
                optimiser.param_groups[0]["lr"] = 0.005 * (1 + math.cos(math.pi * step / self.epochs / len(subjects)))
        return classifier

    def _head(self, inputs: int, outputs: int) -> nn.Module:
        if self.head == "linear":
            return nn.Linear(inputs, outputs)
        if self.head == "original":
            return nn.Sequential(nn.Linear(inputs, 20), nn.ReLU(), nn.Linear(20, outputs))
        return nn.Sequential(nn.Linear(inputs, 32), nn.LayerNorm(32), nn.ReLU(), nn.Linear(32, outputs))


def _box_from(shares: Tensor, height: int, width: int) -> Box:
    top, left, bottom, right = (shares.clamp(0, 1) * torch.tensor([height, width] * 2)).round().long().tolist()
    return (top, left, bottom, right) if top < bottom and left < right else (0, 0, height, width)
