"""The task's `start_from`: weights to fine-tune, from a file, a folder or the Hugging Face hub."""

from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mysteryshop.errors import ModelError, TaskError
from mysteryshop.files import digest_of, file_digest
from mysteryshop.models.architectures.libraries import import_extra
from mysteryshop.models.checkpoints import read_checkpoint

HUB_PREFIX = "hf:"
_LIBRARY_FILES = ("model.safetensors", "pytorch_model.bin")


def load_pretrained(network: nn.Module, source: str, folder: Path) -> None:
    """Every tensor must match, except that a last layer which the weights cannot fill keeps its initialisation."""
    path = pretrained_path(source, folder)
    try:
        tensors = _read(network, path)
    except ModelError as error:
        tensors = _as_transformers_does(network, path) or _as_torchvision_does(network, path)
        if not tensors:
            raise TaskError(f"start_from: {error}") from error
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


@cache
def _download(model: str) -> Path:
    hub = import_extra("huggingface_hub", extra="transformers", purpose=f"start_from = '{HUB_PREFIX}{model}'")
    repository, _, revision = model.partition("@")
    for weights in ("model.safetensors", "model*.safetensors*", "pytorch_model*.bin*"):
        try:
            snapshot = Path(hub.snapshot_download(repository, revision=revision or None, allow_patterns=weights))
        except Exception as error:
            raise TaskError(f"start_from: cannot download '{model}' from the Hugging Face hub: {error}") from error
        # The index, if there is one: the snapshot may also hold other formats that were fetched earlier.
        if files := sorted(snapshot.glob(weights), key=lambda file: file.suffix != ".json"):
            return files[0]
    raise TaskError(f"start_from: '{model}' on the Hugging Face hub has no safetensors or PyTorch weights.")


def _read(network: nn.Module, path: Path) -> dict[str, Tensor]:
    return read_checkpoint(path, network, adapt=partial(_with_own_head, network)).tensors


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
        with torch.random.fork_rng(devices=[]):
            loaded, report = type(network).from_pretrained(
                path if path.is_dir() else path.parent, config=network.config, output_loading_info=True
            )
    except (OSError, RuntimeError, ValueError):
        return {}
    finally:
        logging.set_verbosity(verbosity)
    if any(name.startswith(f"{network.base_model_prefix}.") for name in report["missing_keys"]):
        return {}
    return {name: tensor for name, tensor in loaded.state_dict().items() if name not in report["missing_keys"]}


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
