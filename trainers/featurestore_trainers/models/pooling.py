"""A linear head on the mean or the maximum of each feature."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from ..data.loaders import Bags, Pyramid
from .base import Attention, Model, Output
from .schedules import HT_MIL_SCHEDULE

_BLOCK_ROWS = 256


class MeanPooling(Model):
    """A linear head on the mean feature."""

    activation_bytes_per_patch = 1_000
    classification_schedule = survival_schedule = HT_MIL_SCHEDULE

    def build(self, width: int, outputs: int) -> None:
        self.head = nn.Linear(width, outputs)

    def pool(self, features: Tensor, bags: Bags) -> Tensor:
        return bags.segments.mean(features)

    def pool_one(self, features: Tensor) -> Tensor:
        # In blocks that stay in the cache, since widening a whole bag costs more than adding it.
        sums = [block.float().sum(0) for block in features.split(_BLOCK_ROWS)]
        return torch.stack(sums).sum(0) / len(features)

    def condensed(self, bags: Bags) -> Bags:
        """Pooling has no weights, and standardising before or after it comes to the same."""
        return replace(
            bags,
            features=self.pool_one(bags.features)[None],
            uv=bags.uv[:1],
            slide=bags.slide[:1],
            case=bags.case[:1],
        )

    def forward(self, pyramid: Pyramid) -> Output:
        features = self.inputs(pyramid.top)
        is_pooled = len(features) == pyramid.top.count
        logits = self.head(features if is_pooled else self.pool(features, pyramid.top))
        if self.training:
            return Output(logits)
        # There is no attention, so a patch's heat is the prediction that it would give alone.
        return Output(logits, [Attention(pyramid.top, self._evidence(features, logits, pyramid.top))])

    def _evidence(self, features: Tensor, logits: Tensor, bags: Bags) -> Tensor:
        predicted = self.task.scores(logits).argmax(1)[bags.case]
        return self.task.scores(self.head(features)).gather(1, predicted[:, None])[:, 0]


class MaxPooling(MeanPooling):
    """A linear head on each feature's maximum."""

    def pool(self, features: Tensor, bags: Bags) -> Tensor:
        return torch.stack([bag.amax(0) for bag in features.split(bags.segments.sizes.tolist())])

    def pool_one(self, features: Tensor) -> Tensor:
        return features.amax(0)
