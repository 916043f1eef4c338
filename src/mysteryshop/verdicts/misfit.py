"""Does the model suit the task? A wrong normalisation, channel order or class order makes any verdict meaningless."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mysteryshop.data.images import Images
from mysteryshop.runtime.subject import Subject
from mysteryshop.tasks.task import Task

_IMAGES, _IMAGES_PER_CLASS = 300, 4
_LEAST_GAIN = 0.03
_FOLDS = 4
_CLASSES_NAMED = 20
_USUAL = {
    "pixels in [0, 1]": ((0.0,), (1.0,)),
    "pixels from 0 to 255": ((0.0,), (1 / 255,)),
    "pixels in [−1, 1]": ((0.5,), (0.5,)),
    "ImageNet's normalisation": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "CIFAR-10's usual normalisation": ((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.201)),
    "pixels from 0 to 255 less ImageNet's mean": ((0.485, 0.456, 0.406), (1 / 255,)),
}


@dataclass(frozen=True)
class _Input:
    normalisation: str | None  # None for the task's own
    mean: Sequence[float]
    std: Sequence[float]
    reversed_channels: bool

    def apply(self, images: Tensor, own: "_Input") -> Tensor:
        """The pixels that the task's `own` normalisation turns into what this one makes of `images`."""
        mean, std, own_mean, own_std = (
            torch.tensor(x).view(-1, 1, 1) for x in (self.mean, self.std, own.mean, own.std)
        )
        images = images.flip(1) if self.reversed_channels else images
        return (images - mean) / std * own_std + own_mean if self.normalisation else images

    def changes(self) -> Iterator[str]:
        if self.normalisation:
            mean, std = ([float(f"{value:.4g}") for value in values] for values in (self.mean, self.std))
            yield f"{self.normalisation} (mean = {mean}, std = {std})"
        if self.reversed_channels:
            yield "the channel order BGR"


def find_misfit(subject: Subject, expected: float | None = None) -> str | None:
    """A sentence naming the setting that restores the model's accuracy, if there is one.

    `expected` is the accuracy of the references. A setting must close half the gap to it, or else to a perfect score.
    """
    task, test = subject.task, subject.task.data.test
    index = torch.randperm(len(test), generator=torch.Generator().manual_seed(0))
    index = index[: max(_IMAGES, _IMAGES_PER_CLASS * len(task.classes))]
    labels, inputs, model = test.labels[index], list(_inputs(task, test, index)), subject.load()

    def predictions(option: _Input) -> Tensor:
        batches = (option.apply(batch, inputs[0]) for batch in test.batches(index))
        with torch.no_grad():  # a wrong scale may overflow, which only rules that setting out
            return torch.cat([model(batch.to(model.device)).argmax(1).cpu() for batch in batches])

    predicted = {inputs[0]: predictions(inputs[0])}
    right = predicted[inputs[0]] == labels
    accuracy = float(right.float().mean())
    needed = accuracy + max(_LEAST_GAIN, ((expected or 1.0) - accuracy) / 2)
    if needed > 1:
        return None
    predicted |= {option: predictions(option) for option in inputs[1:]}

    classes = len(task.classes)
    trials = {(option, False): outputs == labels for option, outputs in predicted.items()}
    for option, outputs in predicted.items():
        # No order can beat giving each output its commonest class. Skipping the hopeless ones saves importing SciPy.
        confusion = _confusion(outputs, labels, classes)
        ceiling = int(confusion.amax(1).sum())
        if ceiling >= needed * len(labels) and ceiling - int(confusion.trace()) >= _LEAST_GAIN * len(labels):
            trials[option, True] = _reordered(outputs, labels, classes) == labels

    def worth(trial: tuple[_Input, bool]) -> float:
        changes = len([*trial[0].changes()]) + trial[1]
        return float(trials[trial].float().mean()) - 0.015 * changes  # the simplest that works

    option, reordered = max(trials, key=worth)
    now_right = trials[option, reordered]
    restored = float(now_right.float().mean())
    by_chance = 3 * math.sqrt(int((now_right != right).sum())) / len(labels)
    if restored < needed or restored - accuracy <= by_chance:
        return None
    changes = [*option.changes()]
    if reordered:
        changes.append(_describe(_best_order(predicted[option], labels, classes), task.classes))
    return (
        f"The model does not suit the task. Its accuracy is {accuracy:.0%}, but {restored:.0%} with "
        f"{' and '.join(changes)}."
    )


def _inputs(task: Task, test: Images, index: Tensor) -> Iterator[_Input]:
    channels = test.shape[0]
    sample = test.floats(index[:100])
    own = [tuple(values.tolist()) for values in (sample.mean((0, 2, 3)), sample.std((0, 2, 3)).clamp(min=1e-3))]
    options: dict[str | None, Sequence[Sequence[float]]] = {None: (tuple(task.mean), tuple(task.std))}
    for name, (mean, std) in {**_USUAL, "the data's own mean and deviation": own}.items():
        if len(mean) in (1, channels) and (mean, std) not in options.values():
            options[name] = (mean, std)
    for normalisation, (offsets, scales) in options.items():
        for reversed_channels in (False, True)[: 1 + (channels == 3)]:
            yield _Input(normalisation, offsets, scales, reversed_channels)


def _reordered(predicted: Tensor, labels: Tensor, classes: int) -> Tensor:
    """Each prediction under the order that suits other images. With few per class, some order suits any model."""
    folds = labels.argsort(stable=True).argsort() % _FOLDS
    reordered = predicted.clone()
    for fold in range(_FOLDS):
        own = folds == fold
        reordered[own] = _best_order(predicted[~own], labels[~own], classes)[predicted[own]]
    return reordered


def _confusion(predicted: Tensor, labels: Tensor, classes: int) -> Tensor:
    return (predicted * classes + labels).bincount(minlength=classes**2).view(classes, classes)


def _best_order(predicted: Tensor, labels: Tensor, classes: int) -> Tensor:
    """For each output, the class that it stands for."""
    from scipy.optimize import linear_sum_assignment

    confusion = _confusion(predicted, labels, classes)
    return torch.from_numpy(linear_sum_assignment((confusion + 0.5 * torch.eye(classes)).numpy(), maximize=True)[1])


def _describe(order: Tensor, classes: Sequence[str]) -> str:
    names = [classes[index] for index in order]
    how = " (sorted as text)" if names == sorted(classes) else ""
    if len(names) <= _CLASSES_NAMED:
        return f"its outputs in another class order{how}, the permutation {order.tolist()}: {', '.join(names)}"
    moved = [f"output {output} for {name}" for output, name in enumerate(names) if name != classes[output]]
    more = f" and {len(moved) - _CLASSES_NAMED} more" if len(moved) > _CLASSES_NAMED else ""
    return f"its outputs in another class order{how}: {', '.join(moved[:_CLASSES_NAMED])}{more}"
