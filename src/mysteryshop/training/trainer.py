"""How a task's models are trained."""

import ast
import inspect
import textwrap
from abc import abstractmethod
from collections.abc import Mapping
from types import FunctionType

import torch
from torch import Tensor

from mysteryshop.data.images import Images
from mysteryshop.data.training_set import TrainingSet
from mysteryshop.files import digest_of
from mysteryshop.models.classifier import Classifier
from mysteryshop.records import Record


class Trainer(Record):
    """Turns images, a seed and a starting point into weights. Its fields are its settings."""

    @abstractmethod
    def train(self, images: TrainingSet, seed: int, start: Classifier) -> Mapping[str, Tensor]:
        """Returns a state dictionary for `start.network`. `start` is on the device to train on, and may be changed."""

    def augment(self, images: Images, generator: torch.Generator) -> Tensor:
        """Floats, as training would show them to the network."""
        return images.floats()

    @property
    def digest(self) -> str:
        """Changes with the settings and with the code of the class's own methods."""
        methods = filter(inspect.isfunction, (value for kind in type(self).__mro__ for value in vars(kind).values()))
        own = [method for method in methods if method.__module__.partition(".")[0] not in ("mysteryshop", "pydantic")]
        return digest_of(type(self).__name__, self.model_dump(mode="json"), list(map(_code, own)))


def _code(function: FunctionType) -> object:
    try:
        return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function))))
    except (OSError, SyntaxError):  # typed at a prompt
        code = function.__code__
        return code.co_code.hex(), code.co_names, [value for value in code.co_consts if isinstance(value, int | float)]
