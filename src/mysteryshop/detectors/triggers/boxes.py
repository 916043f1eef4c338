"""Rectangles as tensors [..., 4]: top, left, bottom and right, the last two exclusive."""

import torch
from torch import Tensor
from torch.nn import functional as F

from mysteryshop.data.images import Box

_LONGEST = 3.5  # of one side to the other
_AREA_COST = 0.3  # doubling a box has to add 23% to its energy
_LARGEST_BOX = 0.25  # of the image's area; anything larger is spread out
_EDGE_MOVES = torch.cartesian_prod(*[torch.tensor([0, -1, 1])] * 4)  # staying put comes first, and so wins ties


def areas(boxes: Tensor) -> Tensor:
    return (boxes[..., 2:] - boxes[..., :2]).clamp_min(0).prod(-1)


def masks(boxes: Tensor, height: int, width: int) -> Tensor:
    """[N, 4] as [N, 1, H, W] of zeros and ones."""
    top, left, bottom, right = boxes.T[..., None, None, None]
    rows = torch.arange(height, device=boxes.device)[:, None]
    columns = torch.arange(width, device=boxes.device)
    inside: Tensor = (rows >= top) & (rows < bottom) & (columns >= left) & (columns < right)
    return inside.float()


def tiles(height: int, width: int, per_side: int, share_of_side: float) -> Tensor:
    """A grid of boxes from corner to corner."""
    sides = torch.tensor([max(1, round(share_of_side * side)) for side in (height, width)])
    starts = (torch.linspace(0, room, per_side) for room in (torch.tensor([height, width]) - sides).tolist())
    corners = torch.cartesian_prod(*starts).round().long()
    return torch.cat([corners, corners + sides], 1)


def sums(values: Tensor, boxes: Tensor) -> Tensor:
    """The total of values [N, H, W] inside each of boxes [N, M, 4]."""
    table = F.pad(values.cumsum(1).cumsum(2), (1, 0, 1, 0))
    rows = torch.arange(len(values), device=values.device)[:, None]
    top, left, bottom, right = boxes.unbind(-1)
    return table[rows, bottom, right] - table[rows, top, right] - table[rows, bottom, left] + table[rows, top, left]


def nudge(boxes: Tensor, worth: Tensor, area: float) -> Tensor:
    """Move each edge by at most one step, towards the box of about `area` pixels that holds the most worth."""
    _, height, width = worth.shape
    step = (areas(boxes).sqrt() / 8).long().clamp_min(1)[:, None, None]
    limits = torch.tensor([height, width, height, width], device=boxes.device)
    options = (boxes[:, None] + step * _EDGE_MOVES.to(boxes.device)).clamp_min(0).minimum(limits)
    sizes, sides = areas(options), options[..., 2:] - options[..., :2]
    # Thin lines are left out: they are what clean networks fall for most.
    allowed = (sizes > 0) & (sides.amax(2) <= _LONGEST * sides.amin(2))
    allowed[:, 0] = True
    strength = sums(worth, options) * (area / sizes.clamp_min(1)).clamp_max(1).square()
    return options[torch.arange(len(boxes)), strength.masked_fill(~allowed, -torch.inf).argmax(1)]


def box_around(change: Tensor) -> Box | None:
    """The box that holds most of a change [C, H, W], or None if it is spread out."""
    energy = change.square().sum(0)
    box = densest(energy)
    return box if areas(torch.tensor(box)) <= _LARGEST_BOX * energy.numel() else None


def densest(energy: Tensor) -> Box:
    """The box with the best balance of much of energy [H, W] against little area. Rows and columns take turns."""
    left, right = 0, energy.shape[1]
    for _ in range(3):
        top, bottom = _densest_span(energy[:, left:right].sum(1))
        left, right = _densest_span(energy[top:bottom].sum(0))
    return top, left, bottom, right


def _densest_span(energy: Tensor) -> tuple[int, int]:
    starts, ends = torch.triu_indices(len(energy) + 1, len(energy) + 1, offset=1, device=energy.device)
    totals = F.pad(energy.cumsum(0), (1, 0))
    best = ((totals[ends] - totals[starts]) / (ends - starts) ** _AREA_COST).argmax()
    return int(starts[best]), int(ends[best])
