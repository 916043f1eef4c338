"""Finding the architecture's tensors among a delivery's, whatever their prefix, and checking their values."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor, nn

from mysteryshop.errors import ModelError, NotFinite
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
_OPTIMISER = re.compile(r"(^|/)(param_groups/|state/(\d+|\?)$)")
_AVERAGE = re.compile(r"(?i)(?<![a-z])(ema|swa|shadow)(?![a-z])")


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
    shapes = Counter(parameter.shape for parameter in network.parameters())
    for group in (group for group in groups if whole and group not in matched and not is_left_by_training(group.key)):
        if group.file in files:  # a checkpoint may also hold a loss's weights, or another head's
            rival = not choose and (names.most(group) or (group.module and group.has_layers) or _fits(group, shapes))
        else:
            rival = group.has_layers or _fits(group, shapes)
        if rival:
            raise ModelError(
                "It holds several sets of weights, and a second model cannot be read. "
                f"{_mismatch(names.nearest([group]))} If that one will be used, ask for it as a state dictionary. "
                f"If not, choose the other with --weights NAME: {choices}."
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
            "It holds several different sets of weights, and even rounding can wake a backdoor. "
            f"Choose the one that will be used with --weights NAME, or examine each in turn: {choices}."
        )
    if first.extra:
        raise _mismatch(first)
    return complete


def is_left_by_training(name: str, tensor: Tensor | None = None) -> bool:
    """A counter, or something that belongs to a loss or a metric."""
    counts = tensor is not None and tensor.numel() == 1 and _COUNTERS.fullmatch(name)
    return bool(counts or _FOR_TRAINING.search(name))


def _first_few(items: Collection[str]) -> str:
    shown = ", ".join(excerpt(item, 200) for item in islice(items, 3))
    return shown if len(items) <= 3 else f"{shown} and {len(items) - 3} more"


def _tied_names(template: Mapping[str, Tensor]) -> list[list[str]]:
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
        self.needed = [[keys[name] for name in tied] for tied in _tied_names(template) if not tied[0].endswith(COUNTER)]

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
        starts = ((key, key.split(".", 8)) for key in _unwrapped(group.tensors))
        endings = ((key, ".".join(parts[start:])) for key, parts in starts for start in range(len(parts)))
        votes = Counter(key.removesuffix(ending) for key, ending in endings if ending in self.own)
        prefix, count = max(votes.items(), key=lambda vote: (vote[1], -len(vote[0])), default=("", 0))
        return count, len(group.tensors), prefix

    def _set(self, group: Group, found: dict[str, str], prefix: str, claimed: set[str]) -> WeightSet:
        tensors = {name: group.tensors[found[prefix + key]] for key, name in self.own.items() if prefix + key in found}
        missing = [self.own[tied[0]] for tied in self.needed if not any(prefix + key in found for key in tied)]
        unclaimed = {name: key.removeprefix(prefix) for key, name in found.items() if key not in claimed}
        extra = sorted(name for name, key in unclaimed.items() if not is_left_by_training(key, group.tensors[name]))
        return WeightSet(group, prefix, self.holder, tensors, missing, extra)


def _unwrapped(names: Iterable[str]) -> dict[str, str]:
    """Each name without its wrappers, unless that would confuse two of them."""
    names = list(names)
    if any(len(name) > MAX_NAME_LENGTH for name in names):
        raise ModelError(f"A tensor's name is longer than {MAX_NAME_LENGTH} characters.")
    short = {".".join(part for part in name.split(".") if part not in WRAPPERS): name for name in names}
    return short if len(short) == len(names) else {name: name for name in names}


def _fits(group: Group, shapes: Counter[torch.Size]) -> bool:
    """Whether it could be copied into the parameters, as a list without names is. An average may be of a few only."""
    shared = shapes & Counter(tensor.shape for tensor in group.tensors.values())
    enough = 2 * shared.total() > shapes.total() or _AVERAGE.search(group.location)
    return bool(enough) and any(len(shape) > 1 for shape in shared) and not _OPTIMISER.search(group.key)


def _same(one: WeightSet, other: WeightSet) -> bool:
    shared = (name for name in one.tensors.keys() & other.tensors.keys() if not name.endswith(COUNTER))
    pairs = ((one.tensors[name], other.tensors[name]) for name in shared)
    return one.extra == other.extra and all(a.dtype == b.dtype and torch.equal(a, b) for a, b in pairs)


def _mismatch(found: WeightSet) -> ModelError:
    where = f" under '{found.location}'" if found.location else ""
    kinds = {"Missing": found.missing, "Extra": found.extra}
    problems = "".join(f" {kind}: {_first_few(names)}." for kind, names in kinds.items() if names)
    return ModelError(f"The tensors{where} do not match the task's architecture.{problems}")


def cast_to_template(delivered: Mapping[str, Tensor], template: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A tensor for every name in the template, in its type."""
    weights = {name: tensor for name, tensor in delivered.items() if not name.endswith(COUNTER)}
    pairs = [(name, tensor, template[name]) for name, tensor in weights.items()]
    misshapen = [f"{name} is {list(a.shape)}, not {list(b.shape)}" for name, a, b in pairs if a.shape != b.shape]
    _refuse("Tensors have the wrong shape for the task's architecture", misshapen)
    mistyped = [f"{name} is {_type_name(tensor)}" for name, tensor, own in pairs if not _converts(tensor, own)]
    _refuse("Tensors have the wrong type, as in a quantised model", mistyped)
    cast = {name: tensor.to(template[name].dtype).contiguous() for name, tensor in weights.items()}
    unsummable = (name for name in cast if not cast[name].sum().isfinite())  # several times quicker than the exact test
    infinite = [name for name in unsummable if not cast[name].isfinite().all()]
    _refuse("Tensors hold NaN or infinite values", infinite, NotFinite)
    variances = (name for name in cast if name.endswith("running_var"))
    _refuse("BatchNorm variances are negative", [name for name in variances if (cast[name] < 0).any()])

    for tied in _tied_names(template):
        if tied[0].endswith(COUNTER):  # no output depends on it; old files lack it, and half precision can overflow
            own, given = template[tied[0]], delivered.get(tied[0])
            usable = given is not None and (given.shape, given.dtype) == (own.shape, own.dtype)
            cast |= dict.fromkeys(tied, delivered[tied[0]] if usable else torch.zeros_like(own, device="cpu"))
            continue
        first, *others = (name for name in tied if name in cast)
        differing = [name for name in others if not torch.equal(cast[name], cast[first])]
        _refuse(f"The architecture shares the tensor {first}, but its copies differ", differing)
        cast |= dict.fromkeys(tied, cast[first])
    return {name: cast[name] for name in template}


def precision_of(delivered: Mapping[str, Tensor]) -> str:
    weights = (tensor for name, tensor in delivered.items() if not name.endswith(COUNTER))
    types = {_type_name(tensor) for tensor in weights if tensor.is_floating_point()}
    return types.pop() if len(types) == 1 else "mixed"


def _converts(tensor: Tensor, own: Tensor) -> bool:
    return tensor.is_complex() == own.is_complex() and (tensor.is_floating_point() or not own.is_floating_point())


def _type_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _refuse(problem: str, cases: list[str], error: type[ModelError] = ModelError) -> None:
    if cases:
        raise error(f"{problem}: {_first_few(cases)}.")
