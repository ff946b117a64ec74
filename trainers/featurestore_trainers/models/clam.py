"""CLAM with a single attention branch (Lu et al. 2021)."""

import torch
from pydantic import Field
from torch import Tensor, nn

from ..data.loaders import Pyramid
from ..tasks import Classification
from .base import Attention, Model, Output
from .layers import GatedPooling, dense
from .schedules import Schedule, Settings

_EXTREME_PATCHES = 8


class ClamOptions(Settings):
    instance_weight: float = Field(default=0.3, ge=0, le=1, description="The instance loss's share")
    subtyping: bool = Field(default=False, description="Top patches count against the other classes too")


class ClamSb(Model):
    """Gated attention pooling, with a clustering loss on the most and least attended patches."""

    Options = ClamOptions
    classification_schedule = Schedule(epochs=200, lr=2e-4, balanced=True, patience=20, min_epochs=50)

    def build(self, width: int, outputs: int) -> None:
        self.embed = dense(width, 512)
        self.pool = GatedPooling(512)
        self.head = nn.Linear(512, outputs)
        self.instance_heads = nn.Linear(512, 2 * outputs) if isinstance(self.task, Classification) else None

    def forward(self, pyramid: Pyramid) -> Output:
        bags = pyramid.top
        patches = self.embed(self.inputs(bags))
        pooled, weights = self.pool(patches, bags.segments)
        return Output(self.head(pooled), [Attention(bags, weights)], {"patches": patches})

    def loss(self, output: Output, targets: Tensor) -> Tensor:
        bag_loss, share = super().loss(output, targets), self.options.instance_weight
        if self.instance_heads is None:
            return bag_loss
        return bag_loss.mul(1 - share) + self._instance_loss(self.instance_heads, output, targets).mul(share)

    def _instance_loss(self, heads: nn.Linear, output: Output, targets: Tensor) -> Tensor:
        attention = output.attention[0]
        segments = attention.bags.segments
        ranked, sizes = segments.ranked(attention.weights), segments.sizes[:, None]
        ranks = torch.arange(min(_EXTREME_PATCHES, segments.longest), device=ranked.device)
        counted = (ranks < sizes // 2).float()
        share = (counted / counted.sum(1, keepdim=True).clamp(min=1))[:, :, None]

        def costs(rows: Tensor) -> Tensor:
            """(cases, classes, 2): the mean cost of calling these patches 0, and 1."""
            logits = heads(output.extras["patches"][rows]).float().unflatten(2, (-1, 2))
            return torch.sum(-logits.log_softmax(3) * share[..., None], dim=1)

        most, least = (
            costs(ranked[:, : len(ranks)]),
            costs(ranked.gather(1, (sizes - 1 - ranks).clamp(min=0))),
        )
        is_true = nn.functional.one_hot(targets[:, 0], most.shape[1]).bool()
        in_class = (most[..., 1] + least[..., 0]) / 2
        return (
            torch.where(is_true, in_class, most[..., 0]).mean()
            if self.options.subtyping
            else in_class[is_true].mean()
        )
