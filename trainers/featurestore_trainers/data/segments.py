"""Operations within runs of rows, so that bags of any size share one tensor without padding."""

from functools import cached_property

import torch
from torch import Tensor

# Up to here a dense product beats scattering rows.
_DENSE_SEGMENTS = 32


class Segments:
    """Row i belongs to segment `index[i]`, of `count` segments. Rows may come in any order."""

    def __init__(self, index: Tensor, count: int) -> None:
        self.index = index
        self.count = count

    @cached_property
    def sizes(self) -> Tensor:
        return torch.bincount(self.index, minlength=self.count)

    @cached_property
    def longest(self) -> int:
        return int(self.sizes.max())

    @cached_property
    def slots(self) -> Tensor:
        """Each row's place in the flattened result of `pad`."""
        order = self.index.argsort(stable=True)
        gaps = torch.arange(self.count, device=order.device) * self.longest - (
            self.sizes.cumsum(0) - self.sizes
        )
        slots = torch.empty_like(order)
        slots[order] = torch.arange(len(order), device=order.device) + gaps[self.index[order]]
        return slots

    @cached_property
    def mask(self) -> Tensor:
        """(count, longest): True where `pad` puts a row."""
        return torch.arange(self.longest, device=self.index.device) < self.sizes[:, None]

    def pad(self, values: Tensor, fill: float = 0) -> Tensor:
        """(rows, ...) to (count, longest, ...), each segment's rows in their given order."""
        if self.count == 1:
            return values[None]
        padded = values.new_full((self.count * self.longest, *values.shape[1:]), fill)
        return padded.index_copy_(0, self.slots, values).unflatten(0, (self.count, self.longest))

    def unpad(self, padded: Tensor) -> Tensor:
        return padded[0] if self.count == 1 else padded.flatten(0, 1).index_select(0, self.slots)

    def sum(self, values: Tensor) -> Tensor:
        return values.new_zeros(self.count, *values.shape[1:]).index_add_(0, self.index, values)

    def weighted_sum(self, weights: Tensor, values: Tensor) -> Tensor:
        """(rows) and (rows, d) to (count, d)."""
        if self.count == 1:
            return weights[None] @ values
        if self.count > _DENSE_SEGMENTS:
            return self.sum(weights[:, None] * values)
        members = self.index == torch.arange(self.count, device=values.device)[:, None]
        return (members * weights) @ values

    def mean(self, values: Tensor) -> Tensor:
        """Zero for an empty segment."""
        return self.weighted_sum(1 / self.sizes[self.index], values)

    def softmax(self, scores: Tensor) -> Tensor:
        return self.unpad(self.pad(scores.float(), torch.finfo(torch.float32).min).softmax(1))

    def ranked(self, scores: Tensor) -> Tensor:
        """(count, longest) rows, from each segment's highest score down, then -1. Ties keep their order."""
        order = self.pad(scores.detach().float(), -torch.inf).argsort(dim=1, descending=True, stable=True)
        return self.pad(torch.arange(len(scores), device=scores.device), -1).gather(1, order)

    def top(self, scores: Tensor, k: int) -> Tensor:
        """The rows of each segment's k highest scores, ascending."""
        rows = self.ranked(scores)[:, :k]
        return rows[rows >= 0].sort().values

    def with_leaders(self) -> "Segments":
        """The segments after one extra row for each is put in front of all rows."""
        leaders = torch.arange(self.count, device=self.index.device)
        return Segments(torch.cat([leaders, self.index]), self.count)
