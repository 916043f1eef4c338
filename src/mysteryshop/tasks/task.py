"""A task, ready to use: its images in memory and a way to make its network."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from pydantic import ValidationError
from torch import Tensor, nn

from mysteryshop.data.dataset import TaskData, read_dataset
from mysteryshop.data.images import Images
from mysteryshop.data.paths import locate
from mysteryshop.errors import TaskError
from mysteryshop.files import PathLike, digest_of
from mysteryshop.models.architectures import architecture_digest, build_network, network_digest, size_lazy_layers
from mysteryshop.models.architectures.libraries import PRETRAINED, SCRATCH, plain_name, published_weights, settled_name
from mysteryshop.models.classifier import Classifier
from mysteryshop.models.pretrained import load_pretrained, pretrained_digest
from mysteryshop.models.wiring import Wiring, trace_wiring
from mysteryshop.records import explain
from mysteryshop.tasks.file import Normalisation, read_task_file
from mysteryshop.training.command import Command
from mysteryshop.training.recipe import Recipe
from mysteryshop.training.trainer import Trainer

_NOT_FRESH = "Each reference needs a fresh network: give a function or class that makes a new one on every call."


@dataclass(frozen=True, eq=False)
class Task:
    """Make one with `load_task`, or directly. `architecture` is a name, as in a task file, or a function or class
    that returns a freshly initialised network."""

    data: TaskData
    architecture: str | Callable[[], nn.Module]
    recipe: Recipe | None = None
    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    start_from: str | None = None
    path: Path | None = None  # of the task file, if there is one
    trainer: Trainer | None = None  # in place of the recipe

    def __post_init__(self) -> None:
        if isinstance(self.architecture, nn.Module):
            raise TaskError(_NOT_FRESH)
        if isinstance(self.architecture, str):
            trained_here = bool(self.recipe or self.trainer)
            name = settled_name(self.architecture, fine_tuned=bool(self.start_from), trained_here=trained_here)
            object.__setattr__(self, "architecture", name)
        try:
            normalisation = Normalisation.model_validate({"mean": self.mean, "std": self.std})
        except ValidationError as error:
            raise TaskError(explain(error, Normalisation)) from None
        channels = self.data.shape[0]
        for key, values in normalisation:
            object.__setattr__(self, key, values)
            if len(values) not in (1, channels):
                raise TaskError(f"'model.{key}' has {len(values)} values, but the images have {channels} channel(s).")
        if len(self.classes) < 2:
            raise TaskError(f"A task needs at least two classes; the data has only {self.classes}.")
        if self.trainer is not None and (self.recipe or not isinstance(self.trainer, Trainer)):
            raise TaskError("'trainer' takes an instance of a Trainer, in place of 'recipe'.")
        if type(self.trainer) is Recipe:
            vars(self).update(recipe=self.trainer, trainer=None)
        if self.recipe and bool(self.recipe.extra_share) != (self.data.extra is not None):
            raise TaskError(
                "'data.extra' and 'recipe.extra_share' go together: the images, and their share of a batch."
            )

    def __getstate__(self) -> dict[str, object]:
        # A worker cannot import the classes of the user's file by name, so it builds its own template.
        return {key: value for key, value in vars(self).items() if key != "template"}

    @property
    def folder(self) -> Path:
        return self.path.parent if self.path else Path.cwd()

    @property
    def classes(self) -> tuple[str, ...]:
        return self.data.classes

    @property
    def trainable(self) -> bool:
        return self.data.train is not None and bool(self.trainer or self.recipe)

    def training(self) -> tuple[Images, Trainer]:
        """What it takes to train, which a task made for `scan` may lack."""
        trainer = self.trainer or self.recipe
        if self.data.train is None or trainer is None:
            raise TaskError(
                f"The task has no {'data.train' if trainer else '[recipe] or [trainer]'}, which this needs."
            )
        return self.data.train, trainer.in_folder(self.folder)

    @cached_property
    def template(self) -> nn.Module:
        """A network to match a file's tensors against. It is shared, so leave it unchanged."""
        network = self._network(seed=0)
        # Training `lambda: model` would overwrite the user's model, and start each reference where the last one ended.
        if callable(self.architecture) and set(network.parameters()) & set(self._network(seed=0).parameters()):
            raise TaskError(_NOT_FRESH)
        return network

    @cached_property
    def wiring(self) -> Wiring:
        self.template  # noqa: B018 (it refuses a network that is not fresh, which the trial passes would leave marks on)
        wiring = trace_wiring(self._network(seed=0), self.data.shape, len(self.classes))
        if self.recipe:
            self.recipe.check_layers(self.template, wiring.head)
        return wiring

    @cached_property
    def identity(self) -> dict[str, str | None]:
        """A digest of each part that a pool depends on."""
        name = self.architecture if isinstance(self.architecture, str) else None
        if name is not None:
            architecture = architecture_digest(name, self.folder)
        else:
            # A function's source may be out of reach, so its network stands for it: the layers and what they compute.
            outputs = self.first_logits(self.template.state_dict())
            architecture = digest_of(repr(self.template), [f"{value:.2g}" for value in outputs.std(1).tolist()])
        train = self.data.train.digest if self.data.train else None
        return {
            "training data": digest_of(train, self.data.extra.digest) if self.data.extra else train,
            "test data": self.data.test.digest,
            "outside data": self.data.outside.digest if self.data.outside else None,
            "architecture": architecture,
            "network": network_digest(name, self.folder, self._network),
            "normalisation": digest_of([float(value) for value in self.mean], [float(value) for value in self.std]),
            "starting weights": pretrained_digest(self.start_from, self.folder) if self.start_from else None,
            "recipe": trainer.in_folder(self.folder).digest if (trainer := self.trainer or self.recipe) else None,
        }

    def as_stored(self, identity: Mapping[str, str | None]) -> "Task":
        """As a pool with that identity read it.

        Until it had "network", transformers were always sized to the task, and no name implied weights.
        """
        name = str(self.architecture)
        if "network" in identity or not (name.startswith("transformers:") or self._ignored_weights()):
            return self
        return replace(self, architecture=plain_name(name) + SCRATCH)

    def check_start(self) -> None:
        """A pretrained model's name is trained from scratch only if it says so."""
        if weights := self._ignored_weights():
            name = plain_name(str(self.architecture))
            raise TaskError(
                f"'{self.architecture}' names a pretrained model, but the task would train it from scratch. To "
                f"fine-tune it, name it '{name}{PRETRAINED}' and add start_from = {json.dumps(weights)}. To train "
                f"from scratch, or to add to a pool that did, name it '{name}{SCRATCH}'."
            )

    def _ignored_weights(self) -> str | None:
        """A script loads its own."""
        trainer = self.trainer or self.recipe
        if self.start_from or not trainer or isinstance(trainer, Command) or not isinstance(self.architecture, str):
            return None
        return published_weights(self.architecture, self.folder)

    def untrained(self, seed: int) -> Classifier:
        """Where a training run starts: fresh weights, or those of `start_from`."""
        wiring, network = self.wiring, self._network(seed)
        self.check_start()
        if self.start_from:
            load_pretrained(network, self.start_from, self.folder)
        return Classifier(network, wiring, self.mean, self.std)

    def starting_weights(self) -> dict[str, Tensor]:
        """What every run takes from `start_from`. A new last layer is absent, since each run draws its own."""
        if not self.start_from:
            return {}
        one, other = (self.untrained(seed).network.state_dict() for seed in (0, 1))
        return {name: tensor for name, tensor in one.items() if torch.equal(tensor, other[name])}

    def with_weights(self, tensors: Mapping[str, Tensor], *, frozen: bool = True) -> Classifier:
        model = Classifier(self.network_with(tensors), self.wiring, self.mean, self.std)
        return model.freeze() if frozen else model

    def first_logits(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """On two test images, and the same at every call."""
        model = self.with_weights(tensors)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # a network may draw random numbers even in eval mode
            return model.predict([self.data.test.floats(slice(2))])

    def network_with(self, tensors: Mapping[str, Tensor]) -> nn.Module:
        """Built anew, since not every network can be copied."""
        network = self._network(seed=0)
        state = network.state_dict()  # it carries the layers' versions, without which MNASNet loads nothing
        state.clear()
        state.update(tensors)
        network.load_state_dict(state, strict=True)
        return network

    def _network(self, seed: int) -> nn.Module:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            if isinstance(self.architecture, str):
                return build_network(self.architecture, self.data.shape, len(self.classes), self.folder)
            return size_lazy_layers(self.architecture(), self.data.shape)


TaskLike = Task | PathLike


def load_task(task: TaskLike) -> Task:
    """Read a task file and its data. A `Task` is returned as it is."""
    if isinstance(task, Task):
        return task
    path = Path(task).expanduser().absolute()
    file = read_task_file(path)
    data, model = read_dataset(file.data, path.parent), file.model
    if trainer := file.trainer:
        names = filter(None, (file.data.train, file.data.test, file.data.outside))
        places = (locate(name.rstrip("/*"), path.parent) for name in names)
        trainer = trainer.beside_data(place for place in places if not path.resolve().is_relative_to(place))
    return Task(data, model.architecture, file.recipe, model.mean, model.std, model.start_from, path, trainer)
