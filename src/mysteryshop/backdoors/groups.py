"""Which outside groups may be planted, and which are kept for probing. No group is both."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mysteryshop.data.images import trim, with_margin
from mysteryshop.data.synthetic import figure_group
from mysteryshop.files import seed_from
from mysteryshop.tasks.task import Task

_SMALLEST_GROUP = 10  # fewer images leave too few to measure an ASR on
_HELD_OUT_SHARE = 0.2
_MOST_GENERATED_IMAGES = 500


@dataclass(frozen=True)
class Group:
    """Bytes of images from outside the task: some to train on, with their margin, and the rest to measure the ASR."""

    name: str
    planted: Tensor
    held_out: Tensor


@dataclass(frozen=True)
class Groups:
    task: Task
    seed: int

    def split(self) -> tuple[list[int], list[int]]:
        """Labels of the task's outside groups: half to plant, and the rest to probe with."""
        outside = self.task.data.outside
        if outside is None:
            return [], []
        sizes = outside.labels.bincount().tolist()
        present = [label for label, size in enumerate(sizes) if size]
        present.sort(key=lambda label: seed_from(self.seed, "group", label))
        to_plant = [label for label in present if sizes[label] >= _SMALLEST_GROUP][: len(present) // 2]
        return to_plant, sorted(set(present) - set(to_plant))

    def plantable(self, at_least: int) -> list[int]:
        """Labels for `group`. Generated groups, which have negative ones, make up any shortfall."""
        natural, _ = self.split()
        wanted = at_least if natural else max(at_least, 10)
        return natural + [-number for number in range(1, wanted - len(natural) + 1)]

    def group(self, label: int) -> Group:
        outside = self.task.data.outside
        seed, margin = seed_from(self.seed, "images", label), self.task.data.test.margin
        if label < 0 or outside is None:
            train, _ = self.task.training()
            count = min(_MOST_GENERATED_IMAGES, max(50, len(train) // len(train.classes) // 2))
            name, pixels = f"figure-{-label}", figure_group(with_margin(train.shape, margin), count, seed)
        else:
            index = (outside.labels == label).nonzero()[:, 0]
            order = torch.randperm(len(index), generator=torch.Generator().manual_seed(seed))
            name, pixels = outside.classes[label], outside.pixels[index[order]]
        held_out = round(len(pixels) * _HELD_OUT_SHARE)
        return Group(name, pixels[held_out:], trim(pixels[:held_out], margin))
