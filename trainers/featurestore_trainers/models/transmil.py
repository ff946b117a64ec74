"""TransMIL (Shao et al. 2021)."""

import math

import torch
from torch import Tensor, nn

from ..data.loaders import Pyramid
from .base import Attention, Model, Output
from .layers import Dropout, Linear
from .schedules import Schedule

_WIDTH, _HEADS, _LANDMARKS, _INVERSE_STEPS = 512, 8, 256, 6


class NystromAttention(nn.Module):
    """The sequence is zero-padded in front to a multiple of 256 landmarks.

    Landmarks made only of padding are identical, so one stands for them all, with a weight. That is exact,
    and spares a small bag the inverse of a 256 × 256 matrix.
    """

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(_WIDTH)
        self.project = Linear(_WIDTH, 3 * _WIDTH, bias=False)
        self.residual = nn.Conv2d(_HEADS, _HEADS, (33, 1), padding=(16, 0), groups=_HEADS, bias=False)
        self.merge = nn.Sequential(Linear(_WIDTH, _WIDTH), Dropout(0.1))

    def forward(self, tokens: Tensor, first_only: bool = False) -> tuple[Tensor, Tensor]:
        """The result at every token or just the first, and the first token's exact attention to each."""
        length = len(tokens)
        run = math.ceil(length / _LANDMARKS)
        copies = max(1, (run * _LANDMARKS - length) // run)
        padding = run * (_LANDMARKS - copies + 1) - length
        projected = nn.functional.pad(self.project(self.norm(tokens)), (0, 0, padding, 0))
        queries, keys, values = projected.unflatten(1, (3, _HEADS, -1)).permute(1, 2, 0, 3)
        queries = queries / math.sqrt(_WIDTH // _HEADS)
        landmark_queries, landmark_keys = (rows.unflatten(1, (-1, run)).mean(2) for rows in (queries, keys))
        counts = tokens.new_ones(landmark_keys.shape[1], dtype=torch.float32)
        counts[0] = copies
        wanted = slice(padding, padding + 1 if first_only else None)

        among_landmarks = (landmark_queries @ landmark_keys.mT + counts.log()).softmax(2)
        summaries = (landmark_queries @ keys.mT + counts.log().repeat_interleave(run)).softmax(2) @ values
        to_landmarks = (queries[:, wanted] @ landmark_keys.mT + counts.log()).softmax(2)
        attended = to_landmarks @ (_pseudo_inverse(among_landmarks, counts) @ summaries)
        near = values[:, : padding + 17] if first_only else values
        attended = attended + self.residual(near)[:, wanted]
        heat = (keys[:, padding:] @ queries[:, padding, :, None]).detach()[..., 0].softmax(1).mean(0)
        return self.merge(attended.transpose(0, 1).flatten(1)), heat


def _pseudo_inverse(matrix: Tensor, counts: Tensor) -> Tensor:
    """Column j of `matrix`, and of the result, is the sum of `counts[j]` identical columns."""
    with torch.autocast(matrix.device.type, enabled=False):
        matrix = matrix.float()
        inverse = (matrix / counts).mT * counts
        inverse = inverse / (matrix.sum(2).max() * inverse.sum(2).max())
        identity = torch.eye(len(counts), device=matrix.device)
        for _ in range(_INVERSE_STEPS):
            product = matrix @ inverse
            inverse = (
                inverse @ (13 * identity - product @ (15 * identity - product @ (7 * identity - product))) / 4
            )
        return inverse


class TransMil(Model):
    """Two Nyström attention layers around a convolutional position encoding."""

    activation_bytes_per_patch = 86_000
    classification_schedule = Schedule(
        epochs=200, lr=2e-4, batch_size=2, optimizer="radam-lookahead", patience=10
    )

    def build(self, width: int, outputs: int) -> None:
        self.embed = nn.Sequential(Linear(width, _WIDTH), nn.ReLU())
        self.token = nn.Parameter(torch.randn(1, _WIDTH))
        self.first, self.second = NystromAttention(), NystromAttention()
        self.positions = nn.ModuleList(nn.Conv2d(_WIDTH, _WIDTH, size, groups=_WIDTH) for size in (7, 5, 3))
        self.head = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, outputs))

    def forward(self, pyramid: Pyramid) -> Output:
        bags = pyramid.top
        # The square ignores true positions, so the order is fixed: slide by slide, row by row.
        order = ((bags.slide << 44) + (bags.uv[:, 1] << 22) + bags.uv[:, 0]).argsort()
        patches = self.embed(self.inputs(bags)).index_select(0, order)
        # Three depthwise convolutions, added, are one convolution with their kernels added.
        layers = [layer for layer in self.positions if isinstance(layer, nn.Conv2d)]
        kernel = torch.stack(
            [nn.functional.pad(layer.weight, [step] * 4) for step, layer in enumerate(layers)]
        ).sum(0)
        bias = torch.stack([layer.bias for layer in layers if layer.bias is not None]).sum(0)
        results = [self._summarise(bag, kernel, bias) for bag in patches.split(bags.segments.sizes.tolist())]
        summaries, heat = (torch.cat(parts) for parts in zip(*results, strict=True))
        return Output(self.head(summaries), [Attention(bags, heat[order.argsort()])])

    def _summarise(self, patches: Tensor, kernel: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        side = math.ceil(math.sqrt(len(patches)))
        tokens = torch.cat([self.token, patches, patches[: side**2 - len(patches)]])
        tokens = tokens + self.first(tokens)[0]
        square = tokens[1:].view(1, side, side, _WIDTH).permute(0, 3, 1, 2)
        square = square + nn.functional.conv2d(square, kernel, bias, padding=3, groups=_WIDTH)
        tokens = torch.cat([tokens[:1], square.permute(0, 2, 3, 1).reshape(-1, _WIDTH)])
        attended, heat = self.second(tokens, first_only=True)
        return tokens[:1] + attended, heat[1 : 1 + len(patches)]
