"""Trains the image classifier that config.json describes, and saves its weights."""

import argparse
import hashlib
import importlib
import json
import math
import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy
from fnmatch import fnmatchcase
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

HERE = Path(__file__).resolve().parent

Settings = Any  # a part of config.json, with its keys as attributes
Batch = tuple[Tensor, Tensor]
Loss = Callable[[nn.Module, Tensor, Tensor], Tensor]


class Pixels(Protocol):
    def __getitem__(self, index: Tensor, /) -> Tensor: ...


class NormalisedNetwork(nn.Module):
    """Takes pixels in [0, 1] and gives a logit per class. `wiring` says where `network` leaves them."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, network: nn.Module, wiring: Settings, mean: Sequence[float] = (0.0,), std: Sequence[float] = (1.0,)
    ) -> None:
        super().__init__()
        self.network, self.wiring = network, wiring
        self._normalises = any(mean) or any(value != 1 for value in std)
        self.register_buffer("mean", torch.tensor(mean).view(1, -1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(1, -1, 1, 1), persistent=False)
        self._layout = lay_out(network, wiring.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        if len(images) == 1 and self.wiring.needs_two_images:
            return self.forward(images.repeat(2, 1, 1, 1))[:1]
        if self._normalises:
            images = (images - self.mean) / self.std
        # The network may change its input in place. And only a copy gives grey images the layout's strides.
        images = images.clone(memory_format=self._layout)
        place = self.wiring.training if self.network.training else self.wiring.inference
        if place.call is None:
            logits = self.network(images)
            for key in place.path:
                parts = list(logits.values()) if isinstance(logits, Mapping) else logits
                logits = getattr(logits, key) if isinstance(key, str) else parts[key]
        else:
            with LogitRecorder(place.width) as recorder:
                self.network(images)
            logits = recorder.seen[place.width][place.call]
        rows: Tensor = logits.reshape(-1, place.width)
        return F.pad(rows, (1, 0)) if place.width == 1 else rows  # the softmax of (0, z) is the sigmoid of z


def lay_out(network: nn.Module, channels_last: bool) -> torch.memory_format:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    for parameter in network.parameters():
        if parameter.dim() == 4:
            parameter.data = parameter.data.clone(memory_format=layout)
    return layout


class LogitRecorder(TorchFunctionMode):
    """Keeps what leaves a linear layer or enters a softmax or sigmoid, by its number of values per image."""

    def __init__(self, width: int | None = None) -> None:
        super().__init__()
        self.width = width
        self.seen: dict[int, list[Tensor]] = defaultdict(list)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if any(ending in name for ending in ("softmax", "sigmoid", "expit")):
            self._keep(args[0] if args else kwargs["input"])
        result = func(*args, **kwargs)
        if name == "linear":
            self._keep(result)
        return result

    def _keep(self, values: Tensor) -> None:
        width = values.shape[1:].numel()
        if self.width in (None, width):
            self.seen[width].append(values.clone())


def trim(pixels: Tensor, margin: int) -> Tensor:
    """The centres of bytes [N, H, W, C]."""
    return pixels[:, margin:-margin, margin:-margin] if margin else pixels


def to_floats(pixels: Tensor) -> Tensor:
    """Bytes [N, H, W, C] as [N, C, H, W] in [0, 1], channels-last in memory."""
    return pixels.permute(0, 3, 1, 2).float().div_(255)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Like `tensor.to(device)`, but it does not wait for a GPU to finish the work that it has been given."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def hold_on(device: torch.device, tensor: Tensor) -> Tensor:
    """On the GPU if it takes under a quarter of the free memory there, or else where it is."""
    if device.type == "cuda" and tensor.nbytes < torch.cuda.mem_get_info(device)[0] // 4:
        return tensor.to(device)
    return tensor


def take(pixels: Pixels, index: Tensor, device: torch.device) -> Tensor:
    if isinstance(pixels, Tensor):
        return send(pixels.index_select(0, send(index, pixels.device)), device)
    return send(pixels[index], device)


def augment(pixels: Tensor, padding: int, flip: bool, generator: torch.Generator, margin: int = 0) -> Tensor:
    """Each image of `pixels` [N, H, W, C] gets its own flip, and its own crop, smaller by `margin` on every side."""
    count, height, width, channels = pixels.shape
    height, width, reach = height - 2 * margin, width - 2 * margin, padding + margin
    # `index_select` copies whole rows, where indexing and `where` go byte by byte at several times the cost.
    if reach:
        padded = F.pad(pixels, (0, 0, padding, padding, padding, padding))
        top, left = torch.randint(2 * reach + 1, (2, count, 1), generator=generator)
        rows = torch.arange(count)[:, None] * padded.shape[1] + top + torch.arange(height)
        starts = send((rows * padded.shape[2] + left).flatten(), pixels.device)
        windows = padded.flatten().unfold(0, width * channels, channels)
        pixels = windows.index_select(0, starts).view(count, height, width, channels)
    if flip:
        mirrored = torch.rand(count, generator=generator) < 0.5
        chosen = send(torch.arange(count) + count * mirrored, pixels.device)
        pixels = torch.cat([pixels, pixels.flip(2)]).index_select(0, chosen)
    return pixels


def resized_crops(images: Tensor, least_area: float, generator: torch.Generator) -> Tensor:
    """A random part of each image, between 3:4 and 4:3 in shape as far as that fits, stretched to the whole."""
    area, shape, left, top = torch.rand(4, len(images), generator=generator)
    area, stretch = least_area + (1 - least_area) * area, (4 / 3) ** (2 * shape - 1)
    stretch = stretch.clamp(area, 1 / area)
    width, height, zero = (area * stretch).sqrt(), (area / stretch).sqrt(), torch.zeros_like(area)
    maps = torch.stack([width, zero, (2 * left - 1) * (1 - width), zero, height, (2 * top - 1) * (1 - height)], 1)
    grid = F.affine_grid(send(maps.view(-1, 2, 3), images.device), list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def prepare(pixels: Tensor, recipe: Settings, generator: torch.Generator, margin: int) -> Tensor:
    images = to_floats(augment(pixels, recipe.crop_padding, recipe.flip, generator, margin))
    return resized_crops(images, recipe.crop_area, generator) if recipe.crop_area < 1 else images


def steps_per_epoch(count: int, batch_size: int) -> int:
    """A last batch of one image is left out, because BatchNorm cannot take it."""
    return max(1, count // batch_size + (count % batch_size > 1))


def shuffled_indices(count: int, batch_size: int, generator: torch.Generator) -> Iterator[Tensor]:
    """Without end; every epoch is a fresh shuffle."""
    while True:
        yield from torch.randperm(count, generator=generator).split(batch_size)[: steps_per_epoch(count, batch_size)]


class Feed:
    """Batches of `own`, less those held back for validation, and of `extra`. Both are bytes with their labels."""

    def __init__(
        self,
        own: tuple[Pixels, Tensor],
        extra: Batch | None,
        margin: int,
        recipe: Settings,
        generator: torch.Generator,
        device: torch.device,
    ) -> None:
        pixels, self.labels = own
        self.pixels = hold_on(device, pixels) if isinstance(pixels, Tensor) else pixels
        self.extra = (hold_on(device, extra[0]), extra[1]) if extra else None
        self.margin, self.recipe, self.generator, self.device = margin, recipe, generator, device
        count = len(self.labels)
        order = torch.randperm(count, generator=generator) if recipe.validation else torch.arange(count)
        held_back = max(1, round(recipe.validation * count)) if recipe.validation else 0
        self.validation, self.training = order[:held_back], order[held_back:]
        self.per_epoch = steps_per_epoch(len(self.training), recipe.batch_size)

    def steps(self, share: float = 1.0) -> int:
        return max(1, round(share * self.recipe.epochs * self.per_epoch))

    def prepare(self, pixels: Tensor) -> Tensor:
        return prepare(send(pixels, self.device), self.recipe, self.generator, self.margin)

    def batches(self, batch_size: int | None = None) -> Iterator[Batch]:
        """Without end. Extra images come last."""
        size = batch_size or self.recipe.batch_size
        extras = min(size - 1, round(self.recipe.extra_share * size))
        for places in shuffled_indices(len(self.training), size - extras, self.generator):
            index = self.training[places]
            pixels, labels = take(self.pixels, index, self.device), self.labels[index]
            if self.extra and extras:
                drawn = torch.randint(len(self.extra[1]), (extras,), generator=self.generator)
                pixels = torch.cat([pixels, take(self.extra[0], drawn, self.device)])
                labels = torch.cat([labels, self.extra[1][drawn]])
            yield self.prepare(pixels), send(labels, self.device)

    def train(self, model: nn.Module, batches: Iterator[Batch], share: float = 1.0, recipe: Settings = None) -> None:
        """Run `share` of the steps. With validation, end on the weights of the last epoch that did best."""
        steps, most_correct = self.steps(share), 0
        best = None

        def validate(done: int) -> None:
            nonlocal best, most_correct
            if len(self.validation) and (done % self.per_epoch == 0 or done == steps):
                correct = self.count_correct(model.eval())
                model.train()
                if correct >= most_correct:
                    best, most_correct = deepcopy(model.state_dict()), correct
            if best and done == steps:  # while any LoRA layers are still in place
                model.load_state_dict(best)

        train_steps(model, batches, steps, recipe or self.recipe, after_step=validate)

    @torch.no_grad()
    def count_correct(self, model: nn.Module) -> int:
        predictions = [
            model(to_floats(trim(take(self.pixels, index, self.device), self.margin))).argmax(1)
            for index in self.validation.split(self.recipe.batch_size)
        ]
        return int((torch.cat(predictions).cpu() == self.labels[self.validation]).sum())


def loss_gradient_sign(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    with torch.enable_grad():
        images = images.detach().requires_grad_()
        return torch.autograd.grad(F.cross_entropy(model(images), labels, reduction="sum"), images)[0].sign()


def perturb(model: nn.Module, images: Tensor, labels: Tensor, settings: Settings) -> Tensor:
    """Untargeted L∞ projected gradient descent (Madry et al., 2018)."""
    low, high = (images - settings.epsilon).clamp_(min=0), (images + settings.epsilon).clamp_(max=1)
    moved = (images + torch.empty_like(images).uniform_(-settings.epsilon, settings.epsilon)).clamp_(low, high)
    for _ in range(settings.steps):
        moved = (moved + settings.step_size * loss_gradient_sign(model, moved, labels)).clamp_(low, high)
    return moved


def cross_entropy(model: nn.Module, images: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
    return F.cross_entropy(model(images), labels, label_smoothing=smoothing)


def learning_rate_at(step: int, steps: int, recipe: Settings) -> float:
    peak: float = recipe.learning_rate
    rising: int = round(recipe.warmup * steps)
    if step < rising:
        return peak * (step + 1) / rising
    if recipe.schedule == "constant":
        return peak
    if recipe.schedule == "linear":
        return peak * (steps - step) / (steps - rising)
    return peak * (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2


def is_within(name: str, layers: Sequence[str]) -> bool:
    """Whether a parameter belongs to one of these layers, whose names may hold `*`."""
    return any(fnmatchcase(name, layer) or fnmatchcase(name, f"{layer}.*") for layer in layers)


def lora_targets(network: nn.Module, layers: Sequence[str], whole: Sequence[str]) -> list[str]:
    """peft cannot merge into a grouped convolution, and a subclass may compute something else from its weights."""
    return [
        name
        for name, layer in network.named_modules()
        if type(layer) is nn.Linear or (type(layer) is nn.Conv2d and layer.groups == 1)
        if is_within(name, layers) and not is_within(f"{name}.weight", whole)
    ]


@contextmanager
def trainable(model: Any, recipe: Settings) -> Iterator[None]:
    """Freezes what the recipe does not train. LoRA layers last for the block, and are then merged into the weights."""
    whole = [*recipe.train_only, *filter(None, [recipe.lora_rank and model.wiring.head])]
    chosen = [one for name, one in model.named_parameters() if is_within(name.removeprefix("network."), whole)]
    if not recipe.lora_rank:
        for parameter in set(model.parameters()) - set(chosen) if whole else ():
            parameter.requires_grad_(False)
        yield
        return
    peft = importlib.import_module("peft")
    targets = "|".join(re.escape(f"network.{name}") for name in lora_targets(model.network, recipe.lora_layers, whole))
    config = peft.LoraConfig(r=recipe.lora_rank, lora_alpha=recipe.lora_rank, target_modules=targets)
    adapted = peft.LoraModel(model, config, "default")  # in place; it freezes everything else
    for parameter in chosen:
        parameter.requires_grad_()
    yield
    adapted.merge_and_unload()


def make_optimizer(model: nn.Module, recipe: Settings) -> torch.optim.Optimizer:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    spared = {parameter for parameter in parameters if parameter.dim() < 2 and not recipe.decay_norms_and_biases}
    groups = [
        {
            "params": [parameter for parameter in parameters if parameter not in spared],
            "weight_decay": recipe.weight_decay,
        },
        {"params": [parameter for parameter in parameters if parameter in spared], "weight_decay": 0.0},
    ]
    # A fused step is one call, and can skip itself after an overflow in float16 without asking the GPU about it.
    fused = all((parameter.is_cpu or parameter.is_cuda) and parameter.is_floating_point() for parameter in parameters)
    if recipe.optimizer != "sgd":
        kind = torch.optim.AdamW if recipe.optimizer == "adamw" else torch.optim.Adam
        return kind(groups, recipe.learning_rate, fused=fused)
    sgd = torch.optim.SGD(groups, recipe.learning_rate, recipe.momentum, nesterov=recipe.nesterov, fused=fused)
    for parameter in parameters if recipe.momentum else ():
        sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)  # a skipped first step would not set it
    return sgd


def mixed_precision(recipe: Settings, device: torch.device) -> AbstractContextManager[object]:
    if recipe.precision == "float32":
        return nullcontext()
    return torch.autocast(device.type, getattr(torch, recipe.precision))


def train_steps(
    model: nn.Module,
    batches: Iterator[Batch],
    steps: int,
    recipe: Settings,
    loss: Loss | None = None,
    *,
    train_mode: bool = True,
    after_step: Callable[[int], None] | None = None,
) -> None:
    """Train in place. Without `train_mode`, BatchNorm statistics stay frozen and dropout is off."""
    device = next(model.parameters()).device
    scaler = torch.amp.GradScaler(device.type, enabled=recipe.precision == "float16")
    with trainable(model, recipe):
        optimizer = make_optimizer(model, recipe)
        model.train(train_mode)
        for step, (images, labels) in zip(range(steps), batches, strict=False):
            if recipe.adversarial:
                with mixed_precision(recipe, device):
                    images = perturb(model.eval(), images, labels, recipe.adversarial)
                model.train(train_mode)
            for group in optimizer.param_groups:
                group["lr"] = learning_rate_at(step, steps, recipe)
            optimizer.zero_grad()
            with mixed_precision(recipe, device):
                value = (
                    loss(model, images, labels)
                    if loss
                    else cross_entropy(model, images, labels, recipe.label_smoothing)
                )
            scaler.scale(value).backward()
            del value  # its graph would hold memory during the next step
            if recipe.clip_gradients:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), recipe.clip_gradients)
            scaler.step(optimizer)
            scaler.update()
            if after_step:
                after_step(step + 1)
    model.eval()


def load_images(config: Settings) -> Batch:
    """Sorted by file name across the classes."""
    from PIL import Image

    suffixes = Image.registered_extensions()
    files = sorted(
        (path.name, label, path)
        for label, entry in enumerate(config.classes)
        for path in (HERE / entry.folder).rglob("[!.]*")
        if path.suffix.lower() in suffixes
    )
    if not files:
        raise SystemExit(f"No images found in {HERE}.")
    channels, height, width = config.input_shape
    height, width = height + 2 * config.margin, width + 2 * config.margin
    pixels = np.empty((len(files), height, width, channels), np.uint8)
    for row, (_, _, path) in enumerate(files):
        with Image.open(path) as image:
            fitted = image.convert("L" if channels == 1 else "RGB").resize((width, height), Image.Resampling.BILINEAR)
        pixels[row] = np.atleast_3d(np.asarray(fitted))
    return torch.from_numpy(pixels), torch.tensor([label for _, label, _ in files])


def load_extra_images(config: Settings) -> Batch | None:
    if not config.extra:
        return None
    pixels, labels = (np.load(HERE / name, mmap_mode="c") for name in (config.extra.images, config.extra.labels))
    return torch.from_numpy(pixels), torch.from_numpy(labels)


def seed_for(seed: int, purpose: str) -> int:
    return int(hashlib.sha256(json.dumps([seed, purpose]).encode()).hexdigest()[:15], 16)


def with_progress(batches: Iterator[Batch], per_epoch: int, epochs: int) -> Iterator[Batch]:
    for step, batch in enumerate(batches):
        if step % per_epoch == 0:
            print(f"Epoch {step // per_epoch + 1}/{epochs}", flush=True)
        yield batch


def create_model(config: Settings) -> NormalisedNetwork:
    network = getattr(importlib.import_module(config.model.module), config.model.function)()
    with torch.no_grad():
        network.eval()
        network(torch.zeros(2, *config.input_shape))  # gives lazy layers their size
    if config.initial_weights:
        network.load_state_dict(load_file(HERE / config.initial_weights), strict=False)  # a new last layer is absent
    return NormalisedNetwork(network, config.network, config.mean, config.std)


def seed_training(seed: int) -> torch.Generator:
    """Seeds what the layers draw, and returns the generator for the batches."""
    torch.manual_seed(seed)
    return torch.Generator().manual_seed(seed_for(seed, "batches"))


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the image classifier.")
    parser.add_argument("--out", type=Path, default=HERE / "model.safetensors")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seed", type=int, default=random.randrange(2**32))
    args = parser.parse_args()
    args.out.parent.mkdir(parents=True, exist_ok=True)
    config = json.loads((HERE / "config.json").read_bytes(), object_hook=lambda table: SimpleNamespace(**table))

    torch.manual_seed(seed_for(args.seed, "weights"))
    model, recipe = create_model(config).to(args.device), config.training
    own, extra = load_images(config), load_extra_images(config)
    feed = Feed(own, extra, config.margin, recipe, seed_training(args.seed), args.device)
    feed.train(model, with_progress(feed.batches(), feed.per_epoch, recipe.epochs))
    weights = model.network.state_dict().items()
    save_file({name: value.cpu().clone(memory_format=torch.contiguous_format) for name, value in weights}, args.out)
    print(f"Saved {args.out}")


if __name__ == "__main__":
    main()
