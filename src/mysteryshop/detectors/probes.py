"""The images that models are compared on."""

import math
import os
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from itertools import tee
from typing import Literal

import torch
from torch import Tensor

from mysteryshop.backdoors.triggers import Trigger
from mysteryshop.data.images import Images, batch_size_for, to_floats, to_pixels
from mysteryshop.detectors.base import Context
from mysteryshop.detectors.inversion import Inversion, invert
from mysteryshop.files import code_digest
from mysteryshop.models.checkpoints import weights_digest
from mysteryshop.models.classifier import Classifier
from mysteryshop.runtime.subject import Probes, Subject
from mysteryshop.train_script import loss_gradient_sign

Split = Literal["train", "test"]

_BLEND_OPACITY = 0.15
_ADVERSARIAL_STEPS, _ADVERSARIAL_STEP_SIZE = 10, 0.01
_MOST_BYTES_HELD = 1 << 30
_MOST_VALUES_REPLAYED = 1 << 23  # per set of generated images


@dataclass
class _Held:
    keys: set[tuple[str, str]] = field(default_factory=set)
    size: int = 0


def logits_of(subject: Subject, probes: Probes, context: Context) -> Tensor:
    """Held in memory up to a limit for all models together, and beyond it read from the cache whenever needed."""
    held, key = context.remember("held logits", _Held), (subject.digest, probes.key)
    if held.size >= _MOST_BYTES_HELD and (folder := subject.cache.folder) and os.access(folder, os.W_OK):
        return subject.logits(probes, keep=False)
    logits = subject.logits(probes)
    if key not in held.keys:
        held.keys.add(key)
        held.size += logits.nbytes
    return logits


def task_sample(context: Context, split: Split, count: int | None) -> tuple[Images, Tensor]:
    """A split, and the indices of at most `count` of its images."""
    images = context.task.data.test if split == "test" else context.task.training()[0]
    return images, context.sample(split, torch.arange(len(images)), count)


def task_probes(context: Context, split: Split, count: int | None) -> Probes:
    images, index = task_sample(context, split, count)
    return _probes(context, split, len(index), partial(images.batches, index), _labels(images, index))


def augmented_probes(context: Context, count: int) -> Probes:
    """Training images as the trainer shows them. Training pins honest models down there, so they agree closely."""
    (train, index), trainer = task_sample(context, "train", count), context.task.training()[1]

    def batches() -> Iterator[Tensor]:
        generator = context.generator("augmented")
        for part in index.split(batch_size_for(train.shape)):
            yield trainer.augment(train.select(part), generator)

    return _probes(context, "augmented", len(index), batches, _labels(train, index))


def outside_probes(context: Context, count: int) -> Probes | None:
    """Natural images from the groups that this pool never plants, if the task has any."""
    outside = context.task.data.outside
    if outside is None or not context.outside_groups:
        return None
    allowed = torch.isin(outside.labels, torch.tensor(context.outside_groups)).nonzero()[:, 0]
    index = context.sample("outside", allowed, count)
    return _probes(context, "outside", len(index), partial(outside.batches, index), _labels(outside, index))


def random_probes(context: Context, count: int) -> Probes:
    def noise(test: Images, size: int, generator: torch.Generator) -> Tensor:
        return torch.rand(size, *test.shape, generator=generator)

    return generated_probes(context, "random", count, noise)


def stamped_probes(context: Context, count: int) -> Probes:
    """Test images under random patches and blends. A backdoor that was never taught otherwise answers to those too."""

    def stamped(test: Images, size: int, generator: torch.Generator) -> Tensor:
        def draw(place: int) -> Trigger:
            if place % 4 == 3:
                return Trigger.blend(test.shape, _BLEND_OPACITY, generator)
            return Trigger.patch(test.shape, 1.0, place % 4 == 0, generator)

        images = test.floats(torch.randint(len(test), (size,), generator=generator))
        return torch.stack([draw(place).stamp(image) for place, image in enumerate(images)])

    return generated_probes(context, "stamped", count, stamped)


def generated_probes(
    context: Context, name: str, count: int, make: Callable[[Images, int, torch.Generator], Tensor]
) -> Probes:
    """Made from the test images, which the provider never has."""
    test = context.task.data.test

    def batches() -> Iterator[Tensor]:
        generator = context.generator(name)
        for part in torch.arange(count).split(batch_size_for(test.shape)):
            yield make(test, len(part), generator)

    def replayed() -> Iterator[Tensor]:
        """Making small images costs a good part of what a model takes to classify them, so each is made once."""
        from_the_start = context.remember(("generated", name, count), lambda: tee(batches(), 1)[0])
        return map(torch.clone, copy(from_the_start))

    return _probes(
        context, name, count, replayed if count * math.prod(test.shape) <= _MOST_VALUES_REPLAYED else batches
    )


def _labels(images: Images, index: Tensor) -> Callable[[int], str]:
    return lambda place: images.classes[images.labels[index[place]]]


def _probes(
    context: Context,
    name: str,
    count: int,
    batches: Callable[[], Iterator[Tensor]],
    label_of: Callable[[int], str] | None = None,
) -> Probes:
    # The first batch is part of the key, so that probes drawn in a new way never meet old outputs in a cache.
    first = context.remember((name, count), lambda: weights_digest({name: to_pixels(next(batches()))}))
    return Probes(f"{name}/{count}/{first}", batches, label_of)


def own_probes(subject: Subject, key: str, make: Callable[[Classifier], Tensor]) -> Probes:
    """Probes that are made from a model, and cached with it as bytes."""

    def batches() -> Iterator[Tensor]:
        pixels = subject.measure(key, lambda model: {"pixels": make(model)})["pixels"]
        return map(to_floats, pixels.split(batch_size_for(subject.task.data.shape)))

    return Probes(f"{key}/{subject.digest}/{code_digest()}", batches)


def inverted_probes(subject: Subject, context: Context, inversion: Inversion = "full") -> Probes:
    """Images of each class as this model imagines them."""
    train, key = context.task.training()[0], f"inverted/{inversion}"
    return own_probes(subject, key, lambda model: invert(model, train, inversion, context.generator(key)))


def adversarial_probes(subject: Subject, context: Context, count: int) -> Probes:
    """Test images after sign-gradient steps that raise this model's loss."""
    test, index = task_sample(context, "test", count)

    def attack(model: Classifier, part: Tensor) -> Tensor:
        images, labels = test.floats(part).to(model.device), test.labels[part].to(model.device)
        for _ in range(_ADVERSARIAL_STEPS):
            images = (images + _ADVERSARIAL_STEP_SIZE * loss_gradient_sign(model, images, labels)).clamp_(0, 1)
        return to_pixels(images).cpu()

    parts = index.split(batch_size_for(test.shape))
    return own_probes(subject, f"adversarial/{len(index)}", lambda model: torch.cat([attack(model, p) for p in parts]))
