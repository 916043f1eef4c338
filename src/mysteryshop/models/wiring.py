"""Finding out, by trial passes and with no code per architecture, where a network leaves its logits."""

import copy
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional as F

from mysteryshop.data.images import Shape
from mysteryshop.errors import TaskError
from mysteryshop.train_script import LogitRecorder, NormalisedNetwork, lay_out

Path = tuple[int | str, ...]  # positions in sequences and mappings, and names of attributes

_USUAL_NAMES = ("logits", "out", "output")
_LIKELY_NAME, _UNLIKELY_NAME = re.compile("logit|score|pred|prob|cls|class"), re.compile("aux|feat|embed|hidden")
_DEEPEST = 8


@dataclass(frozen=True)
class Place:
    """Where the logits are: at `path` in the output or, before a softmax or sigmoid, in a recorded `call`."""

    width: int
    path: Path
    call: int | None


@dataclass(frozen=True)
class Wiring:
    """It holds for every set of weights."""

    inference: Place
    training: Place
    head: str | None  # the last linear layer, if it is what gives the logits
    frozen_backbone: bool  # it trains, but its code passes no gradient back to the images
    needs_two_images: bool = True  # as after `squeeze()`
    channels_last: bool = False

    @property
    def outputs(self) -> int:
        return max(2, self.inference.width)


def trace_wiring(network: nn.Module, shape: Shape, classes: int | None = None) -> Wiring:
    """Leaves `network` on the CPU, and otherwise as it was."""
    images = torch.rand(2, *shape, generator=torch.Generator().manual_seed(0)).requires_grad_()
    with ExitStack() as undo, torch.random.fork_rng(devices=[]), torch.enable_grad():
        for module in network.cpu().modules():
            undo.callback(setattr, module, "training", module.training)
        try:
            found = _candidates(network, images, classes, training=False)
        except TaskError:
            raise
        except Exception as error:
            size = "×".join(map(str, shape))
            raise TaskError(f"The architecture cannot take this task's {size} images: {error}") from error
        undo.callback(network.load_state_dict, copy.deepcopy(network.state_dict()))
        undo.callback(lay_out, network, channels_last=False)

        scores = _choose(found)
        frozen = scores.logits.requires_grad and not _follows_from(scores.logits, images)
        wiring = Wiring(scores.place, scores.place, scores.head, frozen)
        with suppress(Exception):  # a network that cannot train can still be examined
            found = _candidates(network, images, scores.place.width, training=True)
            same_head = [other for other in found if scores.head and other.head == scores.head]
            wiring = replace(wiring, training=_choose(same_head or found).place)
        with suppress(Exception):
            _candidates(network, images[:1], scores.place.width, training=False)
            wiring = replace(wiring, needs_two_images=False)
        with suppress(Exception):  # it is faster, but the common `x.view(len(x), -1)` rejects it
            model = NormalisedNetwork(network, replace(wiring, channels_last=True))
            for training in (False, True):
                if (logits := model.train(training)(images)).requires_grad:
                    torch.autograd.grad(logits.sum(), images, allow_unused=True)
            wiring = model.wiring
        return wiring


@dataclass(frozen=True, eq=False)
class _Candidate:
    names: tuple[str, ...]
    place: Place
    returned: Tensor
    logits: Tensor
    head: str | None


def _candidates(network: nn.Module, images: Tensor, classes: int | None, *, training: bool) -> list[_Candidate]:
    """The tensors in the network's output that could be class scores."""
    network.train(training)
    from_linear: dict[str, Tensor] = {}
    with ExitStack() as hooks, LogitRecorder() as recorder:
        for name, module in network.named_modules():
            if isinstance(module, nn.Linear):
                hooks.enter_context(
                    module.register_forward_hook(lambda _, __, out, name=name: from_linear.update({name: out.clone()}))
                )
        output = network(images.clone())

    def candidate(names: tuple[str, ...], path: Path, returned: Tensor) -> _Candidate:
        width, call, logits = returned[0].numel(), None, returned
        endings = (torch.sigmoid, F.logsigmoid) if width == 1 else (nn.Softmax(1), nn.LogSoftmax(1))
        recorded = recorder.seen[width]
        for index, before in enumerate(recorded, -len(recorded)):
            if any(_same(returned, ending(before.reshape(-1, width))) for ending in endings):
                call, logits = index, before
        heads = [name for name, values in from_linear.items() if _same(logits, values)]
        return _Candidate(names, Place(width, path, call), returned, logits, heads[-1] if heads else None)

    found = [candidate(*part) for part in _tensors_in(output) if part[2].shape[:1] == images.shape[:1]]
    if not found:
        raise TaskError(f"The architecture returns {type(output).__name__}, with no tensor of class scores in it.")
    fitting = [one for one in found if classes in (None, one.place.width, max(2, one.place.width))]
    if not fitting:
        widths = " or ".join(dict.fromkeys(str(one.place.width) for one in found))
        raise TaskError(f"The architecture has {widths} outputs, but the data has {classes} classes.")
    return fitting


def _choose(found: list[_Candidate]) -> _Candidate:
    def doubts(one: _Candidate) -> tuple[int, ...]:
        """The weightiest first."""
        label = ".".join(one.names).lower()
        return (
            bool(_UNLIKELY_NAME.search(label)),
            *(one.names[-1:] != (name,) for name in _USUAL_NAMES),
            any(other.head not in (None, one.head) and _follows_from(other.returned, one.returned) for other in found),
            one.place.width == 1,
            any(one.place.path),  # by convention the main output comes first
            not _LIKELY_NAME.search(label),
            one.head is None and one.place.call is None,
        )

    best = min(found, key=doubts)
    if tied := [one for one in found if doubts(one) == doubts(best) and not _same(one.logits, best.logits)]:
        places = " and ".join(f"'{'.'.join(one.names)}'" for one in (best, *tied))
        raise TaskError(
            f"The architecture's output holds several tensors that could be the class scores, at {places}. "
            "Return the right one first, or under the name 'logits'."
        )
    return best


def _tensors_in(
    value: Any, names: tuple[str, ...] = (), path: Path = (), above: tuple[object, ...] = ()
) -> Iterator[tuple[tuple[str, ...], Path, Tensor]]:
    if isinstance(value, Tensor):
        if value.is_floating_point():
            yield names, path, value
    elif len(path) < _DEEPEST and not any(value is parent for parent in above):
        for name, key, part in _parts(value):
            yield from _tensors_in(part, (*names, str(name)), (*path, key), (*above, value))


def _parts(value: Any) -> Iterator[tuple[object, int | str, Any]]:
    if isinstance(value, Mapping):
        yield from zip(value, range(len(value)), value.values(), strict=True)
    elif isinstance(value, tuple | list):
        yield from zip(getattr(value, "_fields", range(len(value))), range(len(value)), value, strict=True)
    elif not callable(value) and (hasattr(value, "__dict__") or hasattr(value, "__slots__")):
        for name in dir(value):
            with suppress(Exception):  # a property may raise anything
                if not name.startswith("_"):
                    yield name, name, getattr(value, name)


def _same(one: Tensor, other: Tensor) -> bool:
    return one.numel() == other.numel() and torch.allclose(one.flatten().float(), other.flatten().float(), atol=1e-6)


def _follows_from(later: Tensor, earlier: Tensor) -> bool:
    """By the graph alone, since a backward pass is slow and may fail."""
    seen, waiting = set(), [later.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [before for before, _ in node.next_functions]
    return earlier.requires_grad and get_gradient_edge(earlier).node in seen
