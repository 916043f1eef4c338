"""The built-in trainer, which runs `train_script`.

An order carries that file as it is. So it imports nothing from this package, and no word in it may hint at an audit.
"""

from collections.abc import Mapping
from typing import Annotated, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from mysteryshop.data.images import Images
from mysteryshop.data.training_set import TrainingSet
from mysteryshop.errors import TaskError, suggest
from mysteryshop.extras import import_extra
from mysteryshop.files import digest_of
from mysteryshop.models.classifier import Classifier
from mysteryshop.records import Record
from mysteryshop.train_script import Feed, is_within, lora_targets, prepare, seed_training
from mysteryshop.training.trainer import Trainer

Count = Annotated[int, Field(ge=1)]


class Adversarial(Record):
    """L∞ PGD training, in units of [0, 1] pixels."""

    epsilon: float = Field(gt=0)
    steps: Count = 3
    step_size: float = Field(2 / 255, gt=0)

    @model_validator(mode="after")
    def _check_units(self) -> Self:
        for key, value in (("epsilon", self.epsilon), ("step_size", self.step_size)):
            if value >= 1:
                raise ValueError(f"'{key}' is in units of [0, 1] pixels: for {value:g}/255, write {value / 255:.5f}.")
        return self


class Recipe(Trainer):
    epochs: Count
    batch_size: Count
    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    learning_rate: float = Field(gt=0)
    momentum: float = Field(0.0, ge=0, lt=1)
    nesterov: bool = False
    weight_decay: float = Field(0.0, ge=0)
    decay_norms_and_biases: bool = True
    label_smoothing: float = Field(0.0, ge=0, lt=1)
    clip_gradients: float = Field(0.0, ge=0)
    train_only: tuple[str, ...] = ()
    lora_rank: int = Field(0, ge=0)
    lora_layers: tuple[str, ...] = Field(("*",), min_length=1)
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    warmup: float = Field(0.0, ge=0, lt=1)
    crop_padding: int = Field(0, ge=0)
    crop_area: float = Field(1.0, gt=0, le=1)
    flip: bool = False
    validation: float = Field(0.0, ge=0, le=0.5)
    extra_share: float = Field(0.0, ge=0, lt=1)
    precision: Literal["float32", "bfloat16", "float16"] = "float32"
    adversarial: Adversarial | None = None

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.optimizer != "sgd" and (self.momentum or self.nesterov):
            raise ValueError("'momentum' and 'nesterov' apply to sgd only. Remove them, or set optimizer = \"sgd\".")
        if self.nesterov and not self.momentum:
            raise ValueError("'nesterov' needs a 'momentum' above 0, such as 0.9.")
        if self.lora_layers != ("*",) and not self.lora_rank:
            raise ValueError("'lora_layers' needs a 'lora_rank', such as 8.")
        return self

    def check_layers(self, network: nn.Module, head: str | None) -> None:
        """`head` is the last linear layer, if it gives the logits."""
        names = [name for name, parameter in network.named_parameters() if parameter.requires_grad]
        for layer in self.train_only:
            if not any(is_within(name, [layer]) for name in names):
                known = dict.fromkeys(name.partition(".")[0] for name in names)
                raise TaskError(
                    f"'recipe.train_only' names '{layer}', which the network does not train. {suggest(layer, known)}"
                )
        whole = [*self.train_only, *filter(None, [head])]
        if self.lora_rank and not whole:
            raise TaskError("LoRA trains the last layer in full, but none was found. Name it in 'recipe.train_only'.")
        for layer in self.lora_layers if self.lora_rank else ():
            if not lora_targets(network, [layer], whole):
                known = dict.fromkeys(f"*{name.rpartition('.')[2]}" for name in lora_targets(network, ["*"], whole))
                raise TaskError(
                    f"'recipe.lora_layers' names '{layer}', which holds no plain linear or convolutional layer to "
                    f"adapt. {suggest(layer, known) if known else 'The network has none that is not trained in full.'}"
                )

    def train(self, images: TrainingSet, seed: int, start: Classifier) -> Mapping[str, Tensor]:
        feed = self.feed(images, seed_training(seed), start.device)
        feed.train(start, feed.batches())
        return start.network.state_dict()

    def feed(self, images: TrainingSet, generator: torch.Generator, device: torch.device) -> Feed:
        if self.lora_rank:
            import_extra("peft", extra="transformers", purpose="'recipe.lora_rank'")
        own = images if images.poison else images.clean.pixels  # one tensor can be held on a GPU
        extra = (images.extra.pixels, images.extra.labels) if images.extra else None
        return Feed((own, images.labels), extra, images.clean.margin, self, generator, device)

    def augment(self, images: Images, generator: torch.Generator) -> Tensor:
        return prepare(images.pixels, self, generator, images.margin)

    @property
    def digest(self) -> str:
        """Defaults are left out, so that new keys change nothing."""
        return digest_of(self.model_dump(exclude_defaults=True)) if type(self) is Recipe else super().digest
