"""GCN-MIL, or DeepGraphConv (Li et al. 2018), as Patch-GCN builds it."""

from itertools import product

from torch import Tensor, nn

from ..data.groups import neighbours
from ..data.loaders import Pyramid
from .base import Attention, Model, Output
from .layers import GatedPooling, Linear, dense

_WIDTH = 256


class GraphLayer(nn.Module):
    """An MLP of the sum of a patch and its neighbours. The first map comes before the sum, as it narrows."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = nn.Linear(width, _WIDTH)
        self.rest = nn.Sequential(nn.ReLU(), Linear(_WIDTH, _WIDTH), nn.ReLU())

    def forward(self, patches: Tensor, members: Tensor, starts: Tensor) -> Tensor:
        mapped = nn.functional.linear(patches, self.first.weight).float()
        patches = self.rest(
            nn.functional.embedding_bag(members, mapped, starts, mode="sum") + self.first.bias
        )
        return patches


class GcnMil(Model):
    """Three graph convolutions over each patch's eight adjacent cells, then gated pooling."""

    needs_coordinates = True

    def build(self, width: int, outputs: int) -> None:
        self.layers = nn.ModuleList(GraphLayer(inputs) for inputs in (width, _WIDTH, _WIDTH))
        self.pool = GatedPooling(_WIDTH)
        self.head = nn.Sequential(dense(_WIDTH, _WIDTH), nn.Linear(_WIDTH, outputs))

    def forward(self, pyramid: Pyramid) -> Output:
        bags, patches = pyramid.top, self.inputs(pyramid.top)
        around = neighbours(bags.slide, bags.uv, list(product((-1, 0, 1), (-1, 0, 1))))
        members, counts = around[around >= 0], (around >= 0).sum(1)
        for layer in self.layers:
            patches = layer(patches, members, counts.cumsum(0) - counts)
        pooled, weights = self.pool(patches, bags.segments)
        return Output(self.head(pooled), [Attention(bags, weights)])
