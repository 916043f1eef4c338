"""The images that models are compared on."""

from collections.abc import Callable, Iterator
from typing import Literal

import torch
from torch import Tensor

from mysteryshop.data.images import Images, batch_size_for, to_floats, to_pixels
from mysteryshop.data.synthetic import strange_images
from mysteryshop.detectors.base import Context
from mysteryshop.models.classifier import Classifier
from mysteryshop.pools.subject import Probes, Subject
from mysteryshop.training.pgd import loss_gradient_sign

Split = Literal["train", "test"]

_ADVERSARIAL_STEPS, _ADVERSARIAL_STEP_SIZE = 10, 0.01


def task_sample(context: Context, split: Split, count: int | None) -> tuple[Images, Tensor]:
    """A split, and the indices of at most `count` of its images."""
    images = context.task.data.test if split == "test" else context.task.training()[0]
    return images, context.sample(split, torch.arange(len(images)), count)


def task_probes(context: Context, split: Split, count: int | None) -> Probes:
    return _labelled(split, *task_sample(context, split, count))


def outside_probes(context: Context, count: int) -> Probes | None:
    """Natural images from the groups that this pool never plants, if the task has any."""
    outside = context.task.data.outside
    if outside is None or not context.outside_groups:
        return None
    allowed = torch.isin(outside.labels, torch.tensor(context.outside_groups)).nonzero()[:, 0]
    return _labelled("outside", outside, context.sample("outside", allowed, count))


def _labelled(name: str, images: Images, index: Tensor) -> Probes:
    return Probes(
        f"{name}/{len(index)}", lambda: images.batches(index), lambda place: images.classes[images.labels[index[place]]]
    )


def random_probes(context: Context, count: int) -> Probes:
    shape = context.task.data.shape
    return _generated(context, "random", count, lambda size, generator: torch.rand(size, *shape, generator=generator))


def synthetic_probes(context: Context, count: int) -> Probes:
    test = context.task.data.test  # the provider never has these
    return _generated(context, "synthetic", count, lambda size, generator: strange_images(test, size, generator))


def _generated(context: Context, name: str, count: int, make: Callable[[int, torch.Generator], Tensor]) -> Probes:
    def batches() -> Iterator[Tensor]:
        generator = context.generator(name)
        for part in torch.arange(count).split(batch_size_for(context.task.data.shape)):
            yield make(len(part), generator)

    return Probes(f"{name}/{count}", batches)


def own_probes(subject: Subject, key: str, make: Callable[[Classifier], Tensor]) -> Probes:
    """Probes that are made from a model, and cached with it as bytes."""

    def batches() -> Iterator[Tensor]:
        pixels = subject.measure(key, lambda model: {"pixels": make(model)})["pixels"]
        return map(to_floats, pixels.split(batch_size_for(subject.task.data.shape)))

    return Probes(f"{key}/{subject.digest}", batches)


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
