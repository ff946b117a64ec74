"""Attention-based MIL (Ilse et al. 2018), at the sizes that Patch-GCN and HIPT use."""

from torch import nn

from ..data.loaders import Pyramid
from .base import Attention, Model, Output
from .layers import GatedPooling, dense


class Abmil(Model):
    """Gated attention pooling."""

    def build(self, width: int, outputs: int) -> None:
        self.embed = dense(width, 512)
        self.pool = GatedPooling(512)
        self.head = nn.Sequential(dense(512, 256), nn.Linear(256, outputs))

    def forward(self, pyramid: Pyramid) -> Output:
        bags = pyramid.top
        pooled, weights = self.pool(self.embed(self.inputs(bags)), bags.segments)
        return Output(self.head(pooled), [Attention(bags, weights)])
