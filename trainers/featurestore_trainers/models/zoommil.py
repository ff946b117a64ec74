"""ZoomMIL (Thandiackal et al. 2022): zooming through a differentiable top-K."""

import torch
from pydantic import Field
from torch import Tensor, nn

from featurestore import octaves

from ..data.loaders import Pyramid
from ..data.segments import Segments
from .base import Attention, Model, Output
from .layers import GatedPooling, dense
from .schedules import Schedule, Settings

_DRAWS, _NOISE = 100, 0.002


class ZoomMilOptions(Settings):
    top_k: int = Field(default=12, ge=1, description="K, the patches zoomed into at each level")


def perturbed_top_k(weights: Tensor, k: int) -> Tensor:
    """(k, n): how often each of n rows is the first, second... by position among a noisy top k."""
    noise = torch.randn(_DRAWS, len(weights), device=weights.device)
    rows = (weights.detach() + _NOISE * noise).topk(k).indices.sort().values.T
    empty = noise.new_zeros(k, len(weights))
    frequencies = empty.scatter_add(1, rows, noise.new_full(rows.shape, 1 / _DRAWS))
    slopes = empty.scatter_add(1, rows, noise.T.gather(0, rows) / (_DRAWS * _NOISE))
    return frequencies + slopes * (weights - weights.detach())


class ZoomMil(Model):
    """Gated pooling at three levels, zooming into the top K of a second scorer."""

    Options = ZoomMilOptions
    default_magnifications = (1.25, 2.5, 10.0)
    needs_coordinates = True
    classification_schedule = Schedule(
        epochs=100, lr=1e-4, weight_decay=0, decay="plateau", balanced=True, patience=100
    )
    survival_schedule = classification_schedule.model_copy(update={"censored_weight": 0.6})

    def build(self, width: int, outputs: int) -> None:
        self.embeds = nn.ModuleList(dense(width, 512) for _ in self.magnifications)
        self.pools = nn.ModuleList(GatedPooling(512) for _ in self.magnifications)
        self.scorers = nn.ModuleList(GatedPooling(512) for _ in self.magnifications[1:])
        self.head = nn.Linear(512, outputs)

    def forward(self, pyramid: Pyramid) -> Output:
        """Each level works on slots, which are blends of patches in training and single patches otherwise."""
        bags, segments = pyramid.top, pyramid.top.segments
        slots, blend = self.inputs(bags), None
        summary, attention = torch.zeros((), device=slots.device), []
        for depth, finer in enumerate([*self.magnifications[1:], None]):
            embedded = self.embeds[depth](slots)
            pooled, weights = self.pools[depth](embedded, segments)
            summary = summary + pooled
            heat = weights.detach() if blend is None else weights.detach() @ blend.detach()
            if finer is None or not len(slots):
                attention.append(Attention(bags, heat))
                break
            choice, case = self._choose(self.scorers[depth](embedded, segments)[1], segments)
            choice = choice if blend is None else choice @ blend
            (chosen,) = torch.nonzero(choice.detach().sum(0), as_tuple=True)
            attention.append(Attention(bags, heat, chosen))

            side = 2 ** octaves(bags.magnification, finer)
            bags, ancestor = pyramid.below(bags, chosen, finer)
            corner = bags.uv[:, 1] % side * side + bags.uv[:, 0] % side
            at_corner = corner == torch.arange(side**2, device=corner.device)[:, None]
            blend = (choice[:, None, chosen[ancestor]] * at_corner).flatten(0, 1)
            present = blend.detach().sum(1) > 0
            blend, segments = blend[present], Segments(case.repeat_interleave(side**2)[present], bags.count)
            slots = blend @ self.inputs(bags)
        return Output(self.head(summary), attention)

    def _choose(self, weights: Tensor, segments: Segments) -> tuple[Tensor, Tensor]:
        """Each choice's blend of the slots, and its case."""
        if not self.training:
            rows = segments.top(weights, self.options.top_k)
            return nn.functional.one_hot(rows, len(weights)).float(), segments.index[rows]
        cases = weights.split(segments.sizes.tolist())
        blocks = [perturbed_top_k(case, min(self.options.top_k, len(case))) for case in cases if len(case)]
        counts = segments.sizes.clamp(max=self.options.top_k)
        return torch.block_diag(*blocks), torch.repeat_interleave(counts)
