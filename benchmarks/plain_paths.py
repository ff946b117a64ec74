"""PATHS written the plain way: dense grids in memory, every level padded, the recurrence on [patch; parent].

It is the speed baseline, and the tests' oracle for outputs and gradients.
"""

import torch
from torch import nn


class PlainLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(128, 4, dropout=0.05, batch_first=True)
        self.bias = nn.Parameter(torch.zeros(128))
        self.widen, self.narrow = nn.Linear(128, 512), nn.Linear(512, 128)
        self.norms = nn.ModuleList(nn.LayerNorm(128) for _ in range(3))
        self.drop = nn.Dropout(0.05)

    def forward(self, t, padding):
        t = self.norms[0](
            t + self.drop(self.attention(t, t, t, key_padding_mask=padding, need_weights=False)[0])
        )
        t = self.norms[1](t + self.drop(self.bias.expand_as(t)))
        return self.norms[2](t + self.drop(self.narrow(self.drop(self.widen(t).relu()))))


class PlainLevel(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.importance = nn.Sequential(nn.Linear(width, 128), nn.ReLU(), nn.Linear(128, 1))
        self.project = nn.Linear(width, 128)
        self.token = nn.Parameter(torch.randn(1, 128))
        self.layers = nn.ModuleList([PlainLayer(), PlainLayer()])
        self.norm = nn.LayerNorm(128)

    def forward(self, y, cells, real):
        alpha = self.importance(y).sigmoid() * real[..., None]
        angles = cells[..., None] * 10000 ** (-torch.arange(32) / 64)
        position = torch.stack([angles.sin(), angles.cos()], -1).flatten(2)
        t = torch.cat([self.token.expand(len(y), 1, -1), self.project(alpha * y) + position], 1)
        for layer in self.layers:
            t = layer(t, nn.functional.pad(~real, (1, 0)))
        return self.norm(t)[:, 0], alpha[..., 0]


class PlainPaths(nn.Module):
    def __init__(self, width, outputs, levels=5, top_k=20):
        super().__init__()
        self.width, self.top_k = width, top_k
        self.gates = nn.ModuleList(nn.Linear(2 * width, size) for size in (256, 256, 256, width))
        self.from_memory = nn.Linear(256, width)
        self.levels = nn.ModuleList(PlainLevel(width) for _ in range(levels))
        self.head = nn.Linear(128, outputs)

    def forward(self, slides):
        """A slide is a list of (features, present) a level, both indexed [row, column]."""
        cells = [slide[0][1].nonzero() for slide in slides]
        states = [torch.zeros(len(own), self.width + 256) for own in cells]
        total = 0
        for depth, level in enumerate(self.levels):
            rows = [slide[depth][0][own[:, 0], own[:, 1]] for slide, own in zip(slides, cells, strict=True)]
            real = _pad([torch.ones(len(own), dtype=torch.bool) for own in cells])
            x, (h, c) = _pad(rows), _pad(states).split([self.width, 256], -1)
            q = torch.cat([x, h], -1)
            f, j, g, o = (gate(q) for gate in self.gates)
            c = f.sigmoid() * c + j.sigmoid() * g.tanh()
            h = o.sigmoid() * self.from_memory(c).tanh()
            summary, alpha = level(x + h, _pad(cells), real)
            total = total + summary
            if depth + 1 < len(self.levels):
                for number, (slide, state) in enumerate(zip(slides, torch.cat([h, c], -1), strict=True)):
                    kept = (
                        alpha[number, : len(cells[number])].topk(min(self.top_k, len(cells[number]))).indices
                    )
                    below = (
                        2 * cells[number][kept, None] + torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1]])
                    ).flatten(0, 1)
                    exists = slide[depth + 1][1][below[:, 0], below[:, 1]]
                    cells[number], states[number] = below[exists], state[kept.repeat_interleave(4)[exists]]
        return self.head(total)


def _pad(rows):
    return nn.utils.rnn.pad_sequence(rows, batch_first=True)


def dense_grids(store, slide, magnifications):
    """A stored slide as PlainPaths takes it."""
    grids = []
    columns, rows = store.keys(slide, magnifications[0]).max(0) + 1
    for depth, magnification in enumerate(magnifications):
        bag = store.read(slide, magnification)
        features = torch.zeros(rows << depth, columns << depth, store.recipe.width)
        present = torch.zeros(features.shape[:2], dtype=torch.bool)
        features[bag.uv[:, 1], bag.uv[:, 0]] = torch.from_numpy(bag.features).float()
        present[bag.uv[:, 1], bag.uv[:, 0]] = True
        grids.append((features, present))
    return grids
