"""HT-MIL (Xie): pool neighbouring patches into super-tokens, then run a transformer over those."""

from pydantic import Field
from torch import Tensor, nn

from ..data.groups import Groups, augment_keys, group_patches, neighbours
from ..data.loaders import Pyramid
from .base import Attention, Model, Output
from .layers import GatedPooling, Linear, TransformerLayer, sinusoids
from .schedules import HT_MIL_SCHEDULE, Settings

_WIDTH = 512


class HtMilOptions(Settings):
    group_size: int = Field(
        default=4, ge=1, le=64, description="Patches along a group's side; 1 is no grouping"
    )
    smoothness: float = Field(default=0.01, ge=0, description="Weight of the penalty on uneven attention")
    augment: bool = Field(default=True, description="Turn, mirror and shift coordinates in training")


class HtMil(Model):
    """Local attention in square groups, a transformer over the groups, and gated pooling."""

    Options = HtMilOptions
    needs_coordinates = True
    classification_schedule = survival_schedule = HT_MIL_SCHEDULE

    def build(self, width: int, outputs: int) -> None:
        self.embed = nn.Sequential(Linear(width, _WIDTH), nn.ReLU())
        self.local = GatedPooling(_WIDTH, dropout=0) if self.options.group_size > 1 else None
        self.layers = nn.ModuleList(
            TransformerLayer(_WIDTH, 8, 2048, 0.1, norm_first=True, activation=nn.GELU) for _ in range(2)
        )
        self.norm = nn.LayerNorm(_WIDTH)
        self.pool = GatedPooling(_WIDTH, dropout=0)
        self.head = nn.Linear(_WIDTH, outputs)

    def forward(self, pyramid: Pyramid) -> Output:
        bags, size = pyramid.top, self.options.group_size
        groups = group_patches(
            augment_keys(bags, size) if self.training and self.options.augment else bags, size
        )
        patches = self.embed(self.inputs(bags))
        tokens, local = (
            self.local(patches, groups.members) if self.local else (groups.members.sum(patches), 1)
        )
        tokens = tokens + sinusoids(groups.uv, 256, 128)
        for layer in self.layers:
            tokens = layer(tokens, groups.cases)
        pooled, weights = self.pool(self.norm(tokens), groups.cases)
        heat = Attention(bags, weights[groups.members.index] * local)
        return Output(self.head(pooled), [heat], {"roughness": roughness(weights, groups)})

    def loss(self, output: Output, targets: Tensor) -> Tensor:
        return super().loss(output, targets) + output.extras["roughness"].mean().mul(self.options.smoothness)


def roughness(weights: Tensor, groups: Groups) -> Tensor:
    """Per case: squared differences across shared edges, over squared weights, to cancel slide size."""
    beside = neighbours(groups.slide, groups.uv, [(1, 0), (0, 1)])
    differences = (weights[:, None] - weights[beside]) * (beside >= 0)
    return groups.cases.sum(differences.square().sum(1)) / groups.cases.sum(weights.square())
