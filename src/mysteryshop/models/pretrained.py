"""The task's `start_from`: weights to fine-tune, from a file, a folder or the Hugging Face hub."""

from contextlib import redirect_stderr, suppress
from functools import cache, partial
from io import StringIO
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mysteryshop.errors import ModelError, TaskError
from mysteryshop.extras import import_extra
from mysteryshop.files import digest_of, file_digest
from mysteryshop.models.architectures.timm_head import head_tensors
from mysteryshop.models.checkpoints import read_checkpoint
from mysteryshop.models.checkpoints.contents import Contents
from mysteryshop.models.checkpoints.limits import Limits

HUB_PREFIX = "hf:"
_POSITIONS = ".embeddings.position_embeddings"
_LIBRARY_FILES = ("model.safetensors", "pytorch_model.bin")


def load_pretrained(network: nn.Module, source: str, folder: Path) -> None:
    """Every tensor must match, as it is or as the network's library adapts it. A last layer may be left as it was."""
    path = pretrained_path(source, folder)
    try:
        tensors = _read(network, path)
    except ModelError as error:
        loaders = (_as_timm_does, _as_transformers_does, _as_torchvision_does)
        tensors = next(filter(None, (load(network, path) for load in loaders)), {})
        if not tensors:
            grey = any(isinstance(layer, nn.Conv2d) and layer.in_channels == 1 for layer in network.modules())
            hint = " If the weights are for colour images, set 'data.channels' to 3." * grey
            raise TaskError(f"start_from: {error}{hint}") from error
    state = network.state_dict()
    state.update({name: tensors[name] for name in state.keys() & tensors.keys()})
    network.load_state_dict(state)


def pretrained_digest(source: str, folder: Path) -> str:
    """Follows the content of a file or a folder. The hub's weights go by name, so that an audit needs no network."""
    if source.startswith(HUB_PREFIX):
        return digest_of(source)
    path = pretrained_path(source, folder)
    if path.is_file():
        return file_digest(path)
    files = {file.relative_to(path).as_posix(): file for file in path.rglob("*") if file.is_file()}
    return digest_of({name: file_digest(file) for name, file in files.items() if "/." not in f"/{name}"})


def pretrained_path(source: str, folder: Path) -> Path:
    """Where the weights are on this machine, after downloading them if need be."""
    if source.startswith(HUB_PREFIX):
        return _download(source.removeprefix(HUB_PREFIX))
    if not (folder / source).exists():
        raise TaskError(f"start_from: {folder / source} does not exist. For the hub, write '{HUB_PREFIX}OWNER/NAME'.")
    return folder / source


def download_files(model: str, patterns: str | list[str]) -> Path:
    """The folder that then holds them."""
    hub = import_extra("huggingface_hub", extra="transformers", purpose=f"start_from = '{HUB_PREFIX}{model}'")
    repository, _, revision = model.partition("@")
    try:
        return Path(hub.snapshot_download(repository, revision=revision or None, allow_patterns=patterns))
    except Exception as error:
        raise TaskError(f"start_from: cannot download '{model}' from the Hugging Face hub: {error}") from error


@cache
def _download(model: str) -> Path:
    for weights in ("model.safetensors", "model*.safetensors*", "pytorch_model*.bin*"):
        # The index, if there is one: the snapshot may also hold other formats that were fetched earlier.
        if files := sorted(download_files(model, weights).glob(weights), key=lambda file: file.suffix != ".json"):
            return files[0]
    raise TaskError(f"start_from: '{model}' on the Hugging Face hub has no safetensors or PyTorch weights.")


def _read(network: nn.Module, path: Path) -> dict[str, Tensor]:
    return read_checkpoint(path, network, adapt=partial(_with_own_head, network)).tensors


def _as_published(network: nn.Module, path: Path) -> dict[str, Tensor]:
    """The one set of tensors, under their own names."""
    path = next((path / name for name in _LIBRARY_FILES if (path / name).is_file()), path)
    (group,) = Contents(path, Limits(network.state_dict()), None, whole=False).groups
    return dict(group.tensors)


def _as_timm_does(network: Any, path: Path) -> dict[str, Tensor]:
    """timm resamples position embeddings, and sums the first filters for grey images."""
    if not hasattr(network, "pretrained_cfg"):
        return {}
    timm, config = import_extra("timm", extra="timm", purpose="start_from"), network.pretrained_cfg
    with suppress(Exception), torch.random.fork_rng(devices=[]):  # each family of models has its own conversions
        tensors, head = _as_published(network, path), head_tensors(network)
        tensors |= {name: own for name, own in head.items() if name not in tensors or tensors[name].shape != own.shape}
        # With the head in place, timm insists on every tensor. For other classes it would pass over missing ones.
        given = {"state_dict": tensors, "num_classes": network.num_classes, "label_offset": 0, "source": ""}
        loaded = timm.create_model(config["architecture"], True, config | given, **network._model_args)
        return dict(loaded.state_dict())
    return {}


def _as_torchvision_does(network: Any, path: Path) -> dict[str, Tensor]:
    """GoogLeNet's published file has two auxiliary heads, which its pretrained constructor loads and then drops."""
    if type(network).__module__ == "torchvision.models.googlenet":
        with suppress(ModelError), torch.random.fork_rng(devices=[]):
            whole = type(network)(network.fc.out_features, aux_logits=True, init_weights=False)
            whole.fc = network.fc
            return _read(whole, path)
    return {}


def _as_transformers_does(network: Any, path: Path) -> dict[str, Tensor]:
    """What `from_pretrained` takes from weights that have no classifier or another one, if that is all of the rest."""
    if not hasattr(network, "base_model_prefix") or not (path.is_dir() or path.name.startswith(_LIBRARY_FILES)):
        return {}
    logging = import_extra("transformers", extra="transformers", purpose="start_from").logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # or it reports the new head for every member
    try:
        with torch.random.fork_rng(devices=[]), redirect_stderr(StringIO()):  # its progress bar
            loaded, report = type(network).from_pretrained(
                path if path.is_dir() else path.parent,
                config=network.config,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
        unfilled = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
        resampled = {name: _resampled(loaded, name, path) for name in unfilled if name.endswith(_POSITIONS)}
    except (AttributeError, ModelError, OSError, RuntimeError, TypeError, ValueError):
        return {}
    finally:
        logging.set_verbosity(verbosity)
    if any(name.startswith(f"{network.base_model_prefix}.") for name in unfilled - resampled.keys()):
        return {}
    return {name: tensor for name, tensor in loaded.state_dict().items() if name not in unfilled} | resampled


def _resampled(network: Any, name: str, path: Path) -> Tensor:
    """The published position embeddings, as the network would interpolate them for images of its size."""
    layer, size = network.get_submodule(name.rpartition(".")[0]), network.config.image_size
    (published,) = (tensor for key, tensor in _as_published(network, path).items() if f".{key}".endswith(_POSITIONS))
    own, layer.position_embeddings = layer.position_embeddings, nn.Parameter(published.float())
    resampled: Tensor = layer.interpolate_pos_encoding(own, *((size, size) if isinstance(size, int) else size))
    return resampled.detach().view_as(own)


def _with_own_head(network: nn.Module, delivered: dict[str, Tensor]) -> dict[str, Tensor]:
    # Only a last layer can differ in its outputs alone: after any other, the next layer's inputs differ too.
    own: dict[str, Tensor] = {}
    for prefix, layer in network.named_modules():
        weight = delivered.get(f"{prefix}.weight".lstrip("."))
        if weight is None or not isinstance(layer, nn.Linear | nn.Conv2d):
            continue
        if weight.shape != layer.weight.shape and weight.shape[1:] == layer.weight.shape[1:]:
            own |= {f"{prefix}.{name}".lstrip("."): tensor.cpu() for name, tensor in layer.state_dict().items()}
    return delivered | own
