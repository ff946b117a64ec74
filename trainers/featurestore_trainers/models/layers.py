"""Layers that several models share. All work on packed rows."""

import torch
from torch import Tensor, nn

from ..data.segments import Segments

BASELINE_DROPOUT = 0.25

_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
_LARGE_PRODUCT = 60_000_000


class Linear(nn.Linear):
    """Large products on AVX-512 run as 1 × 1 convolutions, which torch hands to oneDNN instead of MKL.

    MKL does not use AVX-512 on AMD processors, and takes nearly twice as long there.
    """

    def forward(self, rows: Tensor) -> Tensor:
        if not (
            _HAS_AVX512
            and rows.is_cpu
            and rows.dim() == 2
            and len(rows) * self.weight.numel() > _LARGE_PRODUCT
        ):
            return super().forward(rows)
        # oneDNN compiles and keeps a kernel for each shape, so row counts are rounded up to a few.
        count = len(rows)
        padded = nn.functional.pad(rows, (0, 0, 0, -count % max(32, 1 << count.bit_length() >> 5)))
        image, kernel = padded[None, :, None], self.weight[:, None, None]
        product = nn.functional.conv2d(image.permute(0, 3, 1, 2), kernel.permute(0, 3, 1, 2), self.bias)
        return product.permute(0, 2, 3, 1).reshape(len(padded), -1)[:count]


class Dropout(nn.Dropout):
    """On a CPU, torch draws one slow random number an element. Here one 64-bit number serves four."""

    def forward(self, values: Tensor) -> Tensor:
        if not (self.training and self.p and values.is_cpu):
            return super().forward(values)
        bits = torch.empty(-(-values.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        draws = bits.view(torch.int16)[: values.numel()].view(values.shape)
        kept = torch.ge(draws, round(self.p * 2**16) - 2**15, out=values.new_empty(values.shape))
        return values * kept.mul_(1 / (1 - self.p))


def dense(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(Linear(inputs, outputs), nn.ReLU(), Dropout(BASELINE_DROPOUT))


class GatedPooling(nn.Module):
    """Gated attention (Ilse et al. 2018) within each segment."""

    def __init__(self, width: int, hidden: int = 256, dropout: float = BASELINE_DROPOUT) -> None:
        super().__init__()
        self.branches = Linear(width, 2 * hidden)
        self.dropout = Dropout(dropout)
        self.score = nn.Linear(hidden, 1)

    def weights(self, rows: Tensor, segments: Segments) -> Tensor:
        content, gate = self.branches(rows).chunk(2, dim=1)
        return segments.softmax(self.score(self.dropout(content.tanh()) * self.dropout(gate.sigmoid()))[:, 0])

    def forward(self, rows: Tensor, segments: Segments) -> tuple[Tensor, Tensor]:
        """The pooled vectors, and each row's weight."""
        weights = self.weights(rows, segments)
        return segments.weighted_sum(weights, rows), weights


def sinusoids(uv: Tensor, per_axis: int, frequency_divisor: int) -> Tensor:
    """sin and cos of index × 10000^(-k / divisor), interleaved: `per_axis` for the row, then the column."""
    frequencies = 10000 ** -(torch.arange(per_axis // 2, device=uv.device) / frequency_divisor)
    angles = uv.flip(1)[:, :, None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], dim=3).flatten(1)


class SelfAttention(nn.Module):
    """Multi-head attention within each segment. Only the attention product itself is padded."""

    def __init__(self, width: int, heads: int, dropout: float = 0) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.project = Linear(width, 3 * width)
        self.merge = Linear(width, width)

    def forward(self, tokens: Tensor, segments: Segments, leaders_only: bool = False) -> Tensor:
        """With `leaders_only`, just the result at each segment's first token."""
        padded = segments.pad(self.project(tokens)).unflatten(2, (3, self.heads, -1))
        queries, keys, values = padded.permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(
            queries[:, :, :1] if leaders_only else queries,
            keys,
            values,
            attn_mask=segments.mask[:, None, None] if segments.count > 1 else None,
            dropout_p=self.dropout if self.training else 0,
        ).transpose(1, 2).flatten(2)  # fmt: skip
        return self.merge(attended[:, 0] if leaders_only else segments.unpad(attended))


class TransformerLayer(nn.Module):
    def __init__(
        self,
        width: int,
        heads: int,
        hidden: int,
        dropout: float,
        *,
        norm_first: bool,
        activation: type[nn.Module],
        attention_dropout: float = 0,
    ) -> None:
        super().__init__()
        self.norm_first = norm_first
        self.attention = SelfAttention(width, heads, attention_dropout)
        self.mlp = nn.Sequential(Linear(width, hidden), activation(), Dropout(dropout), Linear(hidden, width))
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.dropout = Dropout(dropout)

    def forward(self, tokens: Tensor, segments: Segments, leaders_only: bool = False) -> Tensor:
        """`leaders_only` suits segments made by `with_leaders`, and skips the other tokens' results."""
        attended = self.attention(
            self.attention_norm(tokens) if self.norm_first else tokens, segments, leaders_only
        )
        tokens = tokens[: len(attended)] + self.dropout(attended)
        if self.norm_first:
            return tokens + self.dropout(self.mlp(self.mlp_norm(tokens)))
        tokens = self.between(self.attention_norm(tokens))
        return self.mlp_norm(tokens + self.dropout(self.mlp(tokens)))

    def between(self, tokens: Tensor) -> Tensor:
        """A step between a post-norm layer's attention and its MLP."""
        return tokens


class Summariser(nn.Module):
    """A transformer whose result for each segment is its output at a learned leading token."""

    def __init__(self, width: int, layers: list[TransformerLayer], token_std: float = 1) -> None:
        super().__init__()
        self.token = nn.Parameter(token_std * torch.randn(1, width))
        self.layers = nn.ModuleList(layers)
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: Tensor, segments: Segments) -> Tensor:
        tokens, segments = torch.cat([self.token.expand(segments.count, -1), tokens]), segments.with_leaders()
        for layer in self.layers:
            tokens = layer(tokens, segments, leaders_only=layer is self.layers[-1])
        return self.norm(tokens)
