"""A linear head on the mean or the maximum of each feature."""

import torch
from torch import Tensor, nn

from ..loaders import Bags, Pyramid
from ..schedules import HT_MIL_SCHEDULE
from .base import Attention, Model, Output


class MeanPooling(Model):
    """A linear head on the mean feature."""

    classification_schedule = survival_schedule = HT_MIL_SCHEDULE

    def build(self, width: int, outputs: int) -> None:
        self.head = nn.Linear(width, outputs)

    def pool(self, features: Tensor, bags: Bags) -> Tensor:
        return bags.segments.mean(features)

    def forward(self, pyramid: Pyramid) -> Output:
        features = self.inputs(pyramid.top)
        logits = self.head(self.pool(features, pyramid.top))
        if self.training:
            return Output(logits)
        # There is no attention, so a patch's heat is the prediction that it would give alone.
        return Output(logits, [Attention(pyramid.top, self._evidence(features, logits, pyramid.top))])

    def _evidence(self, features: Tensor, logits: Tensor, bags: Bags) -> Tensor:
        predicted = self.objective.scores(logits).argmax(1)[bags.case]
        return self.objective.scores(self.head(features)).gather(1, predicted[:, None])[:, 0]


class MaxPooling(MeanPooling):
    """A linear head on each feature's maximum."""

    def pool(self, features: Tensor, bags: Bags) -> Tensor:
        return torch.stack([bag.amax(0) for bag in features.split(bags.segments.sizes.tolist())])
