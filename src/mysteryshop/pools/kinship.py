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

_WEIGHTS_COMPARED, _UNITS = 4096, 32
_PRECISIONS = (torch.float32, torch.float16, torch.bfloat16)
_ROUNDED_SHARE = 0.9  # of the weights; an export may keep a few layers as they were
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
        near, roundings = near_in_weights(read_weights(folder, run) for run in runs)
        return {"near": near, "roundings": roundings}

    found = cache.fetch(digest_of("kinship", [run.digest for run in runs]), compare)
    near, roundings, originals = found["near"].tolist(), found["roundings"].tolist(), list[int]()
    for place in sorted(range(len(runs)), key=lambda place: (runs[place].seed is None, roundings[place])):
        run = runs[place]
        if alike := [runs[other] for other in originals if near[place][other] and run.seed in (None, runs[other].seed)]:
            copies.append((run, alike[0]))
        else:
            originals.append(place)
    return copies


def near_in_weights(models: Iterable[Mapping[str, Tensor]], yardstick: slice = slice(None)) -> tuple[Tensor, Tensor]:
    """`near_copies` by their weights, and how coarsely each model is rounded, as an index into the precisions.

    Fine-tuned runs can differ by less than rounding does, so each pair is compared in the coarser of its precisions.
    """
    samples, roundings = map(torch.stack, zip(*map(_sample, models), strict=True))
    near = torch.stack([near_copies(samples[:, level], yardstick) for level in range(len(_PRECISIONS))])
    return near.gather(0, roundings.maximum(roundings[:, None])[None])[0], roundings


def near_copies(vectors: Tensor, yardstick: slice = slice(None)) -> Tensor:
    """For every two rows, whether they lie far closer together than most pairs of those in `yardstick` do."""
    distances = torch.cdist(vectors, vectors, compute_mode="donot_use_mm_for_euclid_dist")
    pairs = torch.pdist(vectors[yardstick])
    return (distances <= (_NEAR * pairs.median() if len(pairs) else 0)).fill_diagonal_(False)


def _sample(weights: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Some weights in each precision, and the coarsest that they already have.

    Each layer gives as many, since fine-tuning may have changed only a small one. Rescaling a unit changes nothing.
    """
    layers = [tensor for _, tensor in sorted(weights.items()) if tensor.dim() > 1 and tensor.is_floating_point()]
    draw, each = torch.Generator().manual_seed(0), max(_UNITS, _WEIGHTS_COMPARED // len(layers))
    parts, exact = [], []
    for layer in layers:
        units = layer[torch.randperm(len(layer), generator=draw)[:_UNITS]].flatten(1).float()
        rounded = torch.stack([units.to(precision).float() for precision in _PRECISIONS]).nan_to_num()
        chosen = torch.randperm(units.numel(), generator=draw)[:each]
        parts.append(F.normalize(rounded, dim=2).flatten(1)[:, chosen])
        exact.append((rounded == units).flatten(1)[:, chosen])
    return torch.cat(parts, 1), (torch.cat(exact, 1).float().mean(1) > _ROUNDED_SHARE).nonzero().max()
