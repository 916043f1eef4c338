"""The images that models are compared on."""

import math
from collections.abc import Callable, Iterator
from copy import copy
from functools import partial
from itertools import tee
from typing import Literal

import torch
from torch import Tensor

from mysteryshop.backdoors.triggers import Trigger
from mysteryshop.data.images import Images, batch_size_for, to_floats, to_pixels
from mysteryshop.data.synthetic import abstract_images, altered_images, reshaped_images
from mysteryshop.detectors.base import Context
from mysteryshop.detectors.inversion import Inversion, invert
from mysteryshop.models.classifier import Classifier
from mysteryshop.runtime.cache import Tensors
from mysteryshop.runtime.subject import Measurement, Probes, Subject
from mysteryshop.tasks.task import Task
from mysteryshop.train_script import loss_gradient_sign

Split = Literal["train", "test"]

Source = Literal["outside", "test", "training", "reshaped", "altered", "abstract", "stamped"]

SOURCES: dict[Source, str] = {
    "outside": "images that belong to none of the classes",
    "test": "the task's test images",
    "training": "the task's training images, augmented",
    "reshaped": "the task's images, spliced or bent",
    "altered": "the task's images, turned, recoloured or pasted",
    "abstract": "generated patterns",
    "stamped": "the task's images under random patches and blends",
}

_BLEND_OPACITY = 0.15
_ADVERSARIAL_STEPS, _ADVERSARIAL_STEP_SIZE = 10, 0.01
_MOST_VALUES_REPLAYED = 1 << 23  # per set of generated images


def task_sample(context: Context, split: Split, count: int | None) -> tuple[Images, Tensor]:
    """A split, and the indices of at most `count` of its images."""
    images = context.task.data.test if split == "test" else context.task.training()[0]
    return images, context.sample(split, torch.arange(len(images)), count)


def task_probes(context: Context, split: Split, count: int | None) -> Probes:
    images, index = task_sample(context, split, count)
    return _once(
        context, Probes(context.key(split, len(index)), partial(images.batches, index), _labels(images, index))
    )


def augmented_probes(context: Context, count: int) -> Probes:
    """Training images as the trainer shows them. Training pins honest models down there, so they agree closely."""
    (train, index), trainer = task_sample(context, "train", count), context.task.training()[1]

    def batches() -> Iterator[Tensor]:
        generator = context.generator("augmented")
        for part in index.split(batch_size_for(train.shape)):
            yield trainer.augment(train.select(part), generator)

    return Probes(context.key("augmented", len(index)), batches, _labels(train, index))


def outside_probes(context: Context, count: int) -> Probes | None:
    """Natural images from the groups that this pool never plants, if the task has any."""
    outside = context.task.data.outside
    if outside is None or not context.outside_groups:
        return None
    allowed = torch.isin(outside.labels, torch.tensor(context.outside_groups)).nonzero()[:, 0]
    index = context.sample("outside", allowed, count)
    return Probes(context.key("outside", len(index)), partial(outside.batches, index), _labels(outside, index))


def random_probes(context: Context, count: int) -> Probes:
    """Standard normal noise as the network sees it, after the task's normalisation. It leaves the range of pixels."""
    mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (context.task.mean, context.task.std))

    def noise(test: Images, size: int, generator: torch.Generator) -> Tensor:
        return mean + std * torch.randn(size, *test.shape, generator=generator)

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

    return Probes(
        context.key(name, count), replayed if count * math.prod(test.shape) <= _MOST_VALUES_REPLAYED else batches
    )


def _labels(images: Images, index: Tensor) -> Callable[[int], str]:
    return lambda place: images.classes[images.labels[index[place]]]


def probe_counts(task: Task, count: int, most: int) -> dict[Source, int]:
    """How many images each of the `SOURCES` gives at most: about `count`, and never over `most`."""
    count = min(count, most)
    return {
        "outside": min(count, len(task.data.outside or ())),
        "test": min(count, len(task.data.test)),
        "training": min(4 * count, most, len(task.training()[0])),
        "reshaped": count,
        "altered": count,
        "abstract": count // 2,
        "stamped": max(100, count // 4),
    }


def probe_sets(context: Context, count: int, most: int) -> dict[Source, Probes]:
    """One of each of the `SOURCES` that the task has."""
    counts = probe_counts(context.task, count, most)
    sets: dict[Source, Probes | None] = {
        "outside": outside_probes(context, counts["outside"]),
        "test": task_probes(context, "test", counts["test"]),
        "training": augmented_probes(context, counts["training"]),
        "reshaped": generated_probes(context, "reshaped", counts["reshaped"], reshaped_images),
        # This name seeds the draws, so another would change every pool's scores.
        "altered": generated_probes(context, "strange", counts["altered"], altered_images),
        "abstract": generated_probes(context, "abstract", counts["abstract"], abstract_images),
        "stamped": stamped_probes(context, counts["stamped"]),
    }
    return {source: _once(context, probes) for source, probes in sets.items() if probes}


def _once(context: Context, probes: Probes) -> Probes:
    """The first of its key, which a GPU may have kept."""
    return context.remember(("probes", probes.key), lambda: probes)


def probes_made_from(subject: Subject, pixels: Measurement) -> Probes:
    """The measurement gives their bytes, which are cached with the model."""

    def batches() -> Iterator[Tensor]:
        return map(to_floats, subject.measure(pixels)["pixels"].split(batch_size_for(subject.task.data.shape)))

    return Probes(subject.key_of(pixels), batches)


def inverted_pixels(context: Context, inversion: Inversion = "full") -> Measurement:
    """Images of each class as a model imagines them."""
    train, purpose = context.task.training()[0], f"inverted/{inversion}"
    return Measurement(
        context.key(purpose), lambda model: {"pixels": invert(model, train, inversion, context.generator(purpose))}
    )


def adversarial_pixels(context: Context, count: int) -> Measurement:
    """Test images after sign-gradient steps that raise a model's loss."""
    test, index = task_sample(context, "test", count)

    def attack(model: Classifier, part: Tensor) -> Tensor:
        images, labels = test.floats(part).to(model.device), test.labels[part].to(model.device)
        for _ in range(_ADVERSARIAL_STEPS):
            images = (images + _ADVERSARIAL_STEP_SIZE * loss_gradient_sign(model, images, labels)).clamp_(0, 1)
        return to_pixels(images).cpu()

    def compute(model: Classifier) -> Tensors:
        return {"pixels": torch.cat([attack(model, part) for part in index.split(batch_size_for(test.shape))])}

    return Measurement(context.key("adversarial", len(index)), compute)
