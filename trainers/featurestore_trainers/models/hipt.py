"""The supervised part of HIPT (Chen et al. 2022). Its region stage is not pretrained by DINO."""

import torch
from torch import nn

from ..data.groups import group_patches
from ..data.loaders import Pyramid
from .base import Attention, Model, Output
from .layers import BASELINE_DROPOUT, GatedPooling, Linear, Summariser, TransformerLayer, dense

_WIDTH, _REGION_SIDE = 192, 16


class SupervisedHipt(Model):
    """HIPT-style, supervised only: transformers within 16 × 16 regions and across them."""

    activation_bytes_per_patch = 98_000
    needs_coordinates = True

    def build(self, width: int, outputs: int) -> None:
        self.embed = nn.Sequential(Linear(width, _WIDTH), nn.GELU())
        self.positions = nn.Parameter(0.02 * torch.randn(_REGION_SIDE**2, _WIDTH))
        within = [TransformerLayer(_WIDTH, 6, 768, 0, norm_first=True, activation=nn.GELU) for _ in range(6)]
        self.region_stage = Summariser(_WIDTH, within, token_std=0.02)
        self.to_slide_stage = dense(_WIDTH, _WIDTH)
        self.slide_stage = nn.ModuleList(
            TransformerLayer(
                _WIDTH,
                3,
                _WIDTH,
                BASELINE_DROPOUT,
                norm_first=False,
                activation=nn.ReLU,
                attention_dropout=BASELINE_DROPOUT,
            )
            for _ in range(2)
        )
        self.pool = GatedPooling(_WIDTH, _WIDTH)
        self.head = nn.Sequential(dense(_WIDTH, _WIDTH), nn.Linear(_WIDTH, outputs))

    def forward(self, pyramid: Pyramid) -> Output:
        bags = pyramid.top
        regions, place = group_patches(bags, _REGION_SIDE), bags.uv % _REGION_SIDE
        positions = self.positions.index_select(0, place[:, 1] * _REGION_SIDE + place[:, 0])
        tokens = self.to_slide_stage(
            self.region_stage(self.embed(self.inputs(bags)) + positions, regions.members)
        )
        for layer in self.slide_stage:
            tokens = layer(tokens, regions.cases)
        pooled, weights = self.pool(tokens, regions.cases)
        return Output(self.head(pooled), [Attention(bags, weights[regions.members.index])])
