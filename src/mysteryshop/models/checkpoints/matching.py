"""Finding the architecture's tensors among a delivery's, whatever their names were prefixed with."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor, nn

from mysteryshop.errors import ModelError
from mysteryshop.models.checkpoints.formats import excerpt
from mysteryshop.models.checkpoints.limits import MAX_NAME_LENGTH, MAX_WEIGHT_SETS, Limits
from mysteryshop.models.checkpoints.pytorch_files import Group

COUNTER = "num_batches_tracked"
TOP_LEVEL = "top-level"  # what `choose` calls the location ""

WRAPPERS = frozenset({"module", "_orig_mod"})  # DataParallel and torch.compile add these, at any depth
_HOLDERS = ("model.", "net.", "network.")
_COUNTERS = re.compile(r"(.*\.)?(n_averaged|initted|step|num_updates|decay|total_ops|total_params)")  # averaging, thop
_FOR_TRAINING = re.compile(
    r"(?<![a-z])(criteri(on|a)|loss(es)?|(torch)?metrics?|acc|accuracy|f1|(class|pos)_weights?|mixup|teacher)(?![a-z])"
    r"|Loss$"
)


@dataclass(frozen=True)
class WeightSet:
    """Delivered tensors under the architecture's names, and the names that were left over on either side."""

    group: Group
    prefix: str  # of the names in the group
    holder: str  # the prefix of the architecture's own names that `prefix` stands for
    tensors: dict[str, Tensor]
    missing: list[str]
    extra: list[str]

    @property
    def location(self) -> str:
        return "/".join(filter(None, (self.group.location, excerpt(self.prefix.removesuffix(self.holder).rstrip(".")))))


def choose_weights(groups: list[Group], network: nn.Module, choose: str | None, whole: bool) -> list[WeightSet]:
    """The one complete set of weights, and any copies of it. With `whole`, no other model may lie beside it."""
    if not (template := network.state_dict()):
        raise ModelError("The architecture has no tensors to read.")
    names = _Names(template, [name for name, _ in network.named_buffers() if name not in template])
    complete = list(islice((found for group in groups for found in names.sets_in(group)), MAX_WEIGHT_SETS + 1))
    if len(complete) > MAX_WEIGHT_SETS:
        raise ModelError(f"It holds more than {MAX_WEIGHT_SETS} sets of weights.")
    if not groups:
        raise ModelError("It holds no named tensors in safetensors or PyTorch files.")
    if not complete:
        raise _mismatch(names.nearest(groups))

    choices = ", ".join(sorted(found.location or TOP_LEVEL for found in complete))
    matched, files = {found.group for found in complete}, {found.group.file for found in complete}
    for group in (group for group in groups if whole and group not in matched):
        if group.file in files:  # a checkpoint may also hold a loss's weights, or another head's
            rival = not choose and (names.most(group) or (group.module and _has_layers(group)))
        else:
            rival = _has_layers(group)
        if rival and not is_left_by_training(group.key):
            raise ModelError(
                f"It holds a second model. {_mismatch(names.nearest([group]))} "
                f"If that one will not be used, choose the other with --weights NAME: {choices}."
            )
    if choose is not None:
        exact = [found for found in complete if (found.location or TOP_LEVEL) == (choose or TOP_LEVEL)]
        complete = exact or [found for found in complete if f"/{choose}/" in f"/{found.location}/"]
        if not complete:
            raise ModelError(f"It has no weights named '{choose}'. The choices for --weights NAME are: {choices}.")
    first, *others = complete
    if others:
        Limits(template).tensors.spend(sum(tensor.nbytes for tensor in first.tensors.values()))  # to be compared
    if not all(_same(first, other) for other in others):
        raise ModelError(
            f"It holds several different sets of weights. Choose the one that will be used with --weights NAME, "
            f"or examine each in turn: {choices}."
        )
    if first.extra:
        raise _mismatch(first)
    return complete


def is_left_by_training(name: str, tensor: Tensor | None = None) -> bool:
    """A counter, or something that belongs to a loss or a metric."""
    return bool(
        _FOR_TRAINING.search(name) or (tensor is not None and tensor.numel() == 1 and _COUNTERS.fullmatch(name))
    )


def first_few(items: Collection[str]) -> str:
    shown = ", ".join(excerpt(item, 200) for item in islice(items, 3))
    return shown if len(items) <= 3 else f"{shown} and {len(items) - 3} more"


def tied_names(template: Mapping[str, Tensor]) -> list[list[str]]:
    """The names of each tensor, which has several if layers share it."""
    by_memory: dict[object, list[str]] = {}
    for name, tensor in template.items():
        address = tensor.data_ptr()
        by_memory.setdefault((address, tensor.shape, tensor.stride()) if address else name, []).append(name)
    return list(by_memory.values())


class _Names:
    """The architecture's tensor names, reduced to what survives every kind of wrapping."""

    def __init__(self, template: Mapping[str, Tensor], unsaved: list[str]) -> None:
        self.own = _unwrapped(template)
        self.holder = ""
        while holder := next((h for h in _HOLDERS if all(key.startswith(h) for key in self.own)), ""):
            self.own = {key.removeprefix(holder): name for key, name in self.own.items()}
            self.holder += holder
        # Older versions of a library saved buffers that it now computes, and its loader passes over them.
        self.unsaved = {key.removeprefix(self.holder) for key in _unwrapped(unsaved)}
        keys = {name: key for key, name in self.own.items()}
        # Any one name of a tied tensor will do, as safetensors keeps only one.
        self.needed = [[keys[name] for name in tied] for tied in tied_names(template) if not tied[0].endswith(COUNTER)]

    def sets_in(self, group: Group) -> Iterator[WeightSet]:
        if len(group.tensors) < len(self.needed):
            return
        found = _unwrapped(group.tensors)
        anchors = tuple(f".{key}" for key in self.needed[0])
        starts = {f".{key}".removesuffix(end) for key in found for end in anchors if f".{key}".endswith(end)}
        candidates = (f"{start[1:]}." if start else "" for start in sorted(starts))
        complete = (p for p in candidates if all(any(p + key in found for key in tied) for tied in self.needed))
        prefixes = list(islice(complete, MAX_WEIGHT_SETS + 1))
        claimed = {prefix + key for prefix in prefixes for key in (*self.own, *self.unsaved)}
        for prefix in prefixes:
            yield self._set(group, found, prefix, claimed)

    def nearest(self, groups: list[Group]) -> WeightSet:
        """The likeliest intended set, so that the error names what is wrong with it."""
        group = max(groups, key=self._best_prefix)
        prefix = self._best_prefix(group)[2]
        return self._set(group, _unwrapped(group.tensors), prefix, {prefix + key for key in self.own})

    def most(self, group: Group) -> bool:
        """Whether it has enough of the tensors to pass for the model in a loader that is not strict."""
        return 2 * self._best_prefix(group)[0] > len(self.needed)

    def _best_prefix(self, group: Group) -> tuple[int, int, str]:
        votes = Counter(prefix for key in _unwrapped(group.tensors) for prefix in self._prefixes_of(key))
        prefix, count = max(votes.items(), key=lambda vote: (vote[1], -len(vote[0])), default=("", 0))
        return count, len(group.tensors), prefix

    def _prefixes_of(self, key: str) -> Iterator[str]:
        parts = key.split(".", 8)
        endings = (".".join(parts[start:]) for start in range(len(parts)))
        return (key.removesuffix(ending) for ending in endings if ending in self.own)

    def _set(self, group: Group, found: dict[str, str], prefix: str, claimed: set[str]) -> WeightSet:
        tensors = group.tensors
        return WeightSet(
            group,
            prefix,
            self.holder,
            {name: tensors[found[prefix + key]] for key, name in self.own.items() if prefix + key in found},
            [self.own[tied[0]] for tied in self.needed if not any(prefix + key in found for key in tied)],
            sorted(n for key, n in found.items() if key not in claimed and not _left_over(key, prefix, tensors[n])),
        )


def _unwrapped(names: Iterable[str]) -> dict[str, str]:
    """Each name without its wrappers, unless that would confuse two of them."""
    names = list(names)
    if any(len(name) > MAX_NAME_LENGTH for name in names):
        raise ModelError(f"A tensor's name is longer than {MAX_NAME_LENGTH} characters.")
    short = {".".join(part for part in name.split(".") if part not in WRAPPERS): name for name in names}
    return short if len(short) == len(names) else {name: name for name in names}


def _left_over(key: str, prefix: str, tensor: Tensor) -> bool:
    return is_left_by_training(key.removeprefix(prefix), tensor)


def _has_layers(group: Group) -> bool:
    """Unlike an optimiser's moments, or a generator's state."""
    return any(re.search("weight|kernel|lora_", name) and tensor.dim() > 1 for name, tensor in group.tensors.items())


def _same(one: WeightSet, other: WeightSet) -> bool:
    shared = (name for name in one.tensors.keys() & other.tensors.keys() if not name.endswith(COUNTER))
    pairs = ((one.tensors[name], other.tensors[name]) for name in shared)
    return one.extra == other.extra and all(a.dtype == b.dtype and torch.equal(a, b) for a, b in pairs)


def _mismatch(found: WeightSet) -> ModelError:
    where = f" under '{found.location}'" if found.location else ""
    problems = [
        f" {kind}: {first_few(names)}." for kind, names in (("Missing", found.missing), ("Extra", found.extra)) if names
    ]
    return ModelError(f"The tensors{where} do not match the task's architecture.{''.join(problems)}")
