"""Dual-stream MIL (Li et al. 2021), at one scale."""

import math

import torch
from torch import Tensor, nn

from ..data.loaders import Pyramid
from ..tasks import Classification
from .base import Attention, Model, Output
from .layers import Linear
from .schedules import Schedule

_QUERY_WIDTH = 128


class Dsmil(Model):
    """Attention by likeness to each class's top-scoring patch."""

    activation_bytes_per_patch = 5_000
    classification_schedule = Schedule(
        epochs=50,
        lr=1e-4,
        beta1=0.5,
        beta2=0.9,
        weight_decay=1e-3,
        decay="cosine",
        final_lr=5e-6,
        patience=10,
    )

    def build(self, width: int, outputs: int) -> None:
        self.instance_head = nn.Linear(width, outputs)
        self.query = nn.Sequential(
            Linear(width, _QUERY_WIDTH), nn.ReLU(), Linear(_QUERY_WIDTH, _QUERY_WIDTH), nn.Tanh()
        )
        self.head = nn.Linear(outputs * width, outputs)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.orthogonal_(layer.weight)
                nn.init.zeros_(layer.bias)

    def forward(self, pyramid: Pyramid) -> Output:
        bags, segments = pyramid.top, pyramid.top.segments
        features = self.inputs(bags)
        # Only the top patches' scores have a gradient, so only theirs are traced.
        with torch.no_grad():
            top_rows = segments.pad(self.instance_head(features), -math.inf).argmax(1)
        padded, cases = segments.pad(features), torch.arange(bags.count, device=features.device)
        top_scores = self.instance_head(padded[cases[:, None], top_rows]).diagonal(dim1=1, dim2=2)
        queries = segments.pad(self.query(features))
        critical = queries.gather(1, top_rows[..., None].expand(-1, -1, _QUERY_WIDTH))
        weights = segments.softmax(segments.unpad(queries @ critical.mT) / math.sqrt(_QUERY_WIDTH))
        logits = self.head((segments.pad(weights).mT @ padded).flatten(1))
        if not isinstance(self.task, Classification):
            return Output((logits + top_scores) / 2, [Attention(bags, weights.mean(1))])
        heat = weights.gather(1, logits.argmax(1)[bags.case, None])[:, 0]
        return Output(logits, [Attention(bags, heat)], {"top_scores": top_scores})

    def loss(self, output: Output, targets: Tensor) -> Tensor:
        if not isinstance(self.task, Classification):
            return super().loss(output, targets)
        streams = torch.stack([output.logits, output.extras["top_scores"]]).float()
        truth = nn.functional.one_hot(targets[:, 0], self.task.outputs).float()
        return nn.functional.binary_cross_entropy_with_logits(streams, truth.expand_as(streams))
