"""Which models are related, and so are not independent runs: by what is recorded of them, or by their weights."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from mysteryshop.detectors.examples import Example
from mysteryshop.files import digest_of
from mysteryshop.pools.members import Member, read_weights
from mysteryshop.runtime.cache import Cache, Tensors

Known = TypeVar("Known", Member, Example)

_WEIGHTS_COMPARED = 4096
_ROUNDING = 2**-7  # of a weight: the most that bfloat16 makes two copies of it differ
_NEAR = 0.5  # of the usual distance between independent runs


def families(models: Iterable[Known]) -> dict[str, list[Known]]:
    """In the order in which they first appear. A model without relatives is a family of its own."""
    grouped: dict[str, list[Known]] = defaultdict(list)
    for model in models:
        grouped[model.family or model.name].append(model)
    return grouped


def find_copies(members: list[Member], folder: Path, cache: Cache) -> list[tuple[Member, Member]]:
    """Each with its original: the same weights again, or an export or a checkpoint of another clean member's run."""
    first = {member.digest: member for member in reversed(members)}
    copies = [(member, first[member.digest]) for member in members if first[member.digest] is not member]
    runs = [one for one in members if one.clean and not one.diverged and first[one.digest] is one]
    # Runs that were trained here from two seeds are independent, however alike.
    if len({run.seed for run in runs} - {None}) == len(runs):
        return copies

    def compare() -> Tensors:
        near = near_copies(weight_distances(read_weights(folder, run) for run in runs))
        involved = zip(runs, near.any(1), strict=True)
        rounded = [bool(alike) and _in_half_precision(read_weights(folder, run)) for run, alike in involved]
        return {"near": near, "rounded": torch.tensor(rounded)}

    found = cache.fetch(digest_of("kinship", [run.digest for run in runs]), compare)
    near, rounded, originals = found["near"].tolist(), found["rounded"].tolist(), list[int]()
    for place in sorted(range(len(runs)), key=lambda place: (runs[place].seed is None, rounded[place])):
        run = runs[place]
        if alike := [runs[other] for other in originals if near[place][other] and run.seed in (None, runs[other].seed)]:
            copies.append((run, alike[0]))
        else:
            originals.append(place)
    return copies


def weight_distances(models: Iterable[Mapping[str, Tensor]]) -> Tensor:
    """Between every two models. Neither rounding nor rescaling a unit counts."""
    samples = torch.stack(list(map(_sample, models)))
    beyond_rounding = (((samples - one).abs() - _ROUNDING * one.abs().maximum(samples.abs())).relu() for one in samples)
    return torch.stack([differences.norm(dim=1) for differences in beyond_rounding])


def near_copies(distances: Tensor, yardstick: slice = slice(None)) -> Tensor:
    """For every pair of two models, whether they lie far closer than most pairs of those in `yardstick` do."""
    among = distances[yardstick, yardstick]
    pairs = among[torch.ones_like(among, dtype=torch.bool).triu(1)]
    return (distances <= (_NEAR * pairs.median() if len(pairs) else 0)).fill_diagonal_(False)


def _in_half_precision(weights: Mapping[str, Tensor]) -> bool:
    largest = max(weights.values(), key=Tensor.numel)
    return bool((largest.half() == largest).float().mean() > 0.5)


def _sample(weights: Mapping[str, Tensor]) -> Tensor:
    """As many from each layer, since fine-tuning may have changed only a small one."""
    layers = [tensor for _, tensor in sorted(weights.items()) if tensor.dim() > 1 and tensor.is_floating_point()]
    each = max(16, _WEIGHTS_COMPARED // len(layers))
    units = (F.normalize(layer.float().flatten(1), dim=1).flatten() for layer in layers)
    draw = torch.Generator().manual_seed(0)
    return torch.cat(
        [one if len(one) <= each else one[torch.randint(len(one), (each,), generator=draw)] for one in units]
    )
