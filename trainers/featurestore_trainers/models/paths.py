"""PATHS (Buzzard et al.): read a slide from the top down, zooming into the K most important patches."""

import math
import zlib
from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

import torch
from pydantic import Field
from torch import Tensor, nn

from ..data.loaders import Bags, Pyramid
from .base import Attention, Model, Output
from .layers import Linear, Summariser, TransformerLayer, sinusoids
from .schedules import Schedule, Settings

_MEMORY_WIDTH, _TOKEN_WIDTH, _DROPOUT = 256, 128, 0.05


class PathsOptions(Settings):
    top_k: int = Field(default=20, ge=1, description="K, the patches zoomed into at each level")
    context: Literal["both", "hierarchical", "slide-level", "neither"] = Field(
        default="both", description="both, hierarchical, slide-level or neither"
    )
    selection: Literal["learned", "random"] = Field(
        default="learned", description="learned, or random at inference"
    )


class Context(NamedTuple):
    hidden: Tensor
    memory: Tensor


class ContextCell(nn.Module):
    """The recurrence down the pyramid. Its map of [patch; parent] is split, so a parent's half runs once."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate_widths = [_MEMORY_WIDTH] * 3 + [width]
        self.from_patch = Linear(width, sum(self.gate_widths))
        self.from_parent = Linear(width, sum(self.gate_widths), bias=False)
        self.from_memory = Linear(_MEMORY_WIDTH, width)
        for parameter in (*self.from_patch.parameters(), self.from_parent.weight):
            nn.init.uniform_(parameter, -1 / math.sqrt(2 * width), 1 / math.sqrt(2 * width))

    def forward(self, features: Tensor, parents: Context | None, ancestor: Tensor | None) -> Context:
        """Row i's parent is row `ancestor[i]` of `parents`. Without one, or at -1, its state is zero."""
        gates, inherited = self.from_patch(features), None
        if parents is not None and ancestor is not None:
            gates = gates + _rows_or_zero(self.from_parent(parents.hidden), ancestor)
            inherited = _rows_or_zero(parents.memory, ancestor)
        forget, admit, candidate, emit = gates.split(self.gate_widths, dim=1)
        memory = admit.sigmoid() * candidate.tanh()
        if inherited is not None:
            memory = memory + forget.sigmoid() * inherited
        return Context(emit.sigmoid() * self.from_memory(memory).tanh(), memory)


def _rows_or_zero(rows: Tensor, index: Tensor) -> Tensor:
    return nn.functional.pad(rows, (0, 0, 1, 0)).index_select(0, index + 1)


class PathsLayer(TransformerLayer):
    """The authors' decoder layer. With nothing to cross-attend to, that step is a bias and a norm."""

    def __init__(self) -> None:
        super().__init__(
            _TOKEN_WIDTH, 4, 512, _DROPOUT, norm_first=False, activation=nn.ReLU, attention_dropout=_DROPOUT
        )
        self.bias = nn.Parameter(torch.zeros(_TOKEN_WIDTH))
        self.bias_norm = nn.LayerNorm(_TOKEN_WIDTH)
        for parameter in self.parameters():
            if parameter.dim() > 1:
                nn.init.xavier_uniform_(parameter)
        nn.init.zeros_(self.attention.project.bias)
        nn.init.zeros_(self.attention.merge.bias)

    def between(self, tokens: Tensor) -> Tensor:
        return self.bias_norm(tokens + self.dropout(self.bias.expand_as(tokens)))


class Level(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.importance = nn.Sequential(Linear(width, _TOKEN_WIDTH), nn.ReLU(), nn.Linear(_TOKEN_WIDTH, 1))
        self.to_token = Linear(width, _TOKEN_WIDTH, bias=False)
        self.token_bias = nn.Parameter(torch.empty(_TOKEN_WIDTH).uniform_(-1, 1) / math.sqrt(width))
        self.summariser = Summariser(_TOKEN_WIDTH, [PathsLayer(), PathsLayer()])

    def summarise(self, patches: Tensor, importance: Tensor, bags: Bags) -> Tensor:
        """One vector a case, and zero for a case without this level."""
        # Gating commutes with the map, and is cheaper on its narrow side.
        tokens = importance[:, None] * self.to_token(patches) + self.token_bias + sinusoids(bags.uv, 64, 64)
        summary: Tensor = self.summariser(tokens, bags.segments)
        return summary * (bags.segments.sizes > 0)[:, None]


class _Descent:
    """One model's state on its way down."""

    def __init__(self, model: "Paths", cases: int) -> None:
        self.model = model
        self.summary = model.head.weight.new_zeros(cases, _TOKEN_WIDTH)
        self.context: Context | None = None
        self.importances: list[Tensor] = []

    def visit(self, depth: int, bags: Bags, chosen: Tensor | None, ancestor: Tensor | None) -> Tensor:
        """Take in one level, and return its patches' importance logits."""
        model = self.model
        patches = model.inputs(bags)
        if model.cell is not None:
            parents = None
            if self.context is not None and chosen is not None:
                parents = Context(*(state.index_select(0, chosen) for state in self.context))
            self.context = context = model.cell(patches, parents, ancestor)
            patches = patches + context.hidden
        level = model.levels[depth if model.sums_levels else 0]
        assert isinstance(level, Level)
        logits: Tensor = level.importance(patches)[:, 0].float()
        self.importances.append(logits.sigmoid())
        if model.sums_levels or depth == len(model.magnifications) - 1:
            self.summary = self.summary + level.summarise(patches, self.importances[-1], bags)
        return logits


class Paths(Model):
    """Top-down selection over five levels, with context from ancestors and from every level."""

    Options = PathsOptions
    default_magnifications = (0.625, 1.25, 2.5, 5.0, 10.0)
    needs_coordinates = True
    classification_schedule = survival_schedule = Schedule(
        epochs=40,
        lr=2e-5,
        batch_size=32,
        optimizer="adamw",
        weight_decay=0.01,
        decay="exponential",
        censored_weight=0.6,
    )

    def build(self, width: int, outputs: int) -> None:
        self.sums_levels = self.options.context in ("both", "slide-level")
        self.cell = ContextCell(width) if self.options.context in ("both", "hierarchical") else None
        # Without slide-level context only the last level gets a gradient, so all select with its scorer.
        self.levels = nn.ModuleList(Level(width) for _ in (self.magnifications if self.sums_levels else [0]))
        self.head = nn.Linear(_TOKEN_WIDTH, outputs)

    def forward(self, pyramid: Pyramid) -> Output:
        return self.ensemble([self], pyramid)[0]

    @classmethod
    def ensemble(cls, models: Sequence[Self], pyramid: Pyramid) -> list[Output]:
        """The models descend together, by their mean importance, so five folds read no more than one."""
        first = models[0]
        descents = [_Descent(model, pyramid.top.count) for model in models]
        bags, chosen, ancestor = pyramid.top, None, None
        path: list[tuple[Bags, Tensor | None]] = []
        for depth, finer in enumerate([*first.magnifications[1:], None]):
            logits = torch.stack([descent.visit(depth, bags, chosen, ancestor) for descent in descents]).mean(
                0
            )
            if finer is None:
                path.append((bags, None))
                break
            if first.options.selection == "random" and not first.training:
                logits = _scrambled(bags, depth)
            chosen = bags.segments.top(logits, first.options.top_k)
            path.append((bags, chosen))
            bags, ancestor = pyramid.below(bags, chosen, finer, restart=True)
        return [
            Output(
                descent.model.head(descent.summary),
                [
                    Attention(seen, alpha, rows)
                    for (seen, rows), alpha in zip(path, descent.importances, strict=True)
                ],
            )
            for descent in descents
        ]


def _scrambled(bags: Bags, depth: int) -> Tensor:
    """Random-looking scores that depend on the slide and key alone, so that a prediction repeats."""
    salts = bags.uv.new_tensor([zlib.crc32(slide.encode()) for slide in bags.slide_ids])[bags.slide]
    mixed = salts + bags.uv[:, 0] * 73856093 + bags.uv[:, 1] * 19349663 + depth * 83492791
    for _ in range(3):
        mixed = (mixed ^ mixed >> 16) % 2**32 * 0x45D9F3B % 2**32
    return mixed.float()
