"""Square groups of neighbouring patches, from their keys."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .loaders import Bags
from .segments import Segments

# A cell's slide, row and column share one integer, so that one sort finds groups and neighbours.
_AXIS = 1 << 22


@dataclass(frozen=True)
class Groups:
    """`members` divides the patches among the groups, and `cases` the groups among the cases."""

    uv: Tensor
    slide: Tensor
    members: Segments
    cases: Segments


def group_patches(bags: Bags, size: int) -> Groups:
    """Group by (u // size, v // size) on each slide. Partial groups are kept, and empty ones do not exist."""
    codes, member = _codes(bags.slide, bags.uv // size).unique(return_inverse=True)
    uv = torch.stack([codes % _AXIS, codes // _AXIS % _AXIS], dim=1) - 1
    case = torch.empty_like(codes).scatter_(0, member, bags.case)
    return Groups(uv, codes // _AXIS**2, Segments(member, len(codes)), Segments(case, bags.count))


def neighbours(slide: Tensor, uv: Tensor, steps: list[tuple[int, int]]) -> Tensor:
    """(cells, steps): the row of the cell one (du, dv) step from each cell, or -1."""
    codes = _codes(slide, uv)
    ordered, rows = codes.sort()
    wanted = codes[:, None] + codes.new_tensor([dv * _AXIS + du for du, dv in steps])
    places = torch.searchsorted(ordered, wanted).clamp(max=len(codes) - 1)
    return torch.where(ordered[places] == wanted, rows[places], -1)


def augment_keys(bags: Bags, group_size: int) -> Bags:
    """Turn or mirror each slide's keys at random, and shift the groups' origin. Features stay as they are."""
    slides, device = len(bags.slide_ids), bags.uv.device
    flips = torch.randint(2, (slides, 3), device=device).bool()[bags.slide]
    index = bags.slide[:, None].expand(-1, 2)
    low, high = (
        bags.uv.new_zeros(slides, 2).scatter_reduce(0, index, bags.uv, bound, include_self=False)
        for bound in ("amin", "amax")
    )
    uv = torch.where(flips[:, :2], (low + high)[bags.slide] - bags.uv, bags.uv)
    uv = torch.where(flips[:, 2:], uv.flip(1), uv)
    return replace(bags, uv=uv + torch.randint(group_size, (slides, 2), device=device)[bags.slide])


def _codes(slide: Tensor, uv: Tensor) -> Tensor:
    # The margin of one keeps a step off the edge from landing in the row before.
    return (slide * _AXIS + uv[:, 1] + 1) * _AXIS + uv[:, 0] + 1
