"""The images that a trainer is given: the task's, perhaps with poison among them."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from mysteryshop.data.images import Images, to_floats, trim

NO_CLASS = -1  # the true label of an image from outside the task


@dataclass(frozen=True, eq=False)
class Poison:
    """Images that an attacker has changed or added, and the truth about each."""

    index: Tensor  # places in the training set; added images follow the last clean one
    pixels: Tensor
    labels: Tensor
    true_labels: Tensor
    cover: Tensor  # true where an image keeps its label so that the backdoor does not answer to it


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """Indexing gives bytes [N, H, W, C], margin included. The clean images are never copied as a whole."""

    clean: Images
    extra: Images | None = None  # the task's `extra` images, which are never poisoned
    poison: Poison | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Tensor | slice) -> Tensor:
        rows = self._rows[index]
        pixels = self.clean.pixels[rows.clamp(min=0)]
        if self.poison:
            pixels[rows < 0] = self.poison.pixels[rows[rows < 0]]
        return pixels

    def floats(self, index: Tensor | slice = slice(None)) -> Tensor:
        """[N, C, H, W] in [0, 1], as a model takes them."""
        return to_floats(trim(self[index], self.clean.margin))

    @cached_property
    def labels(self) -> Tensor:
        return torch.cat([self.clean.labels, self.poison.labels])[self._rows] if self.poison else self.clean.labels

    @cached_property
    def _rows(self) -> Tensor:
        """Each image's row among the clean ones or, counted from the end, among the poison."""
        if not self.poison:
            return torch.arange(len(self.clean))
        rows = torch.arange(max(len(self.clean), int(self.poison.index.max()) + 1))
        return rows.index_put((self.poison.index,), torch.arange(-len(self.poison.index), 0))
