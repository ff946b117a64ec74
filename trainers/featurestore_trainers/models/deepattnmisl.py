"""DeepAttnMISL (Yao et al. 2020), as Patch-GCN builds it."""

import hashlib
import warnings

import numpy as np
import torch
from cachetools import LRUCache, cached
from torch import nn

from ..data.loaders import Pyramid
from ..data.segments import Segments
from .base import Attention, Model, Output
from .layers import GatedPooling, dense

_CLUSTERS = 10
_CACHED_PATCHES = 200_000_000


@cached(LRUCache(_CACHED_PATCHES, len), key=lambda features: hashlib.sha256(features).digest())
def _cluster(features: np.ndarray) -> np.ndarray:
    """Seeded k-means on one bag. Cluster numbers mean nothing from one bag to the next."""
    from sklearn.cluster import KMeans

    clustering = KMeans(min(_CLUSTERS, len(features)), n_init=1, random_state=0)
    with warnings.catch_warnings(action="ignore"):  # Repeated patches may give fewer clusters.
        return np.asarray(clustering.fit_predict(features.astype(np.float32)), np.uint8)


class DeepAttnMisl(Model):
    """Attention over ten k-means clusters of each bag."""

    def build(self, width: int, outputs: int) -> None:
        self.phenotypes = nn.ModuleList(
            nn.Sequential(dense(width, 512), dense(512, 512)) for _ in range(_CLUSTERS)
        )
        self.embed = dense(512, 512)
        self.pool = GatedPooling(512)
        self.head = nn.Sequential(dense(512, 256), nn.Linear(256, outputs))

    def forward(self, pyramid: Pyramid) -> Output:
        bags, features = pyramid.top, self.inputs(pyramid.top)
        stored = bags.features.cpu().split(bags.segments.sizes.tolist())
        cluster = torch.from_numpy(np.concatenate([_cluster(bag.numpy()) for bag in stored])).to(bags.case)
        means = [
            Segments(bags.case[cluster == number], bags.count).mean(network(features[cluster == number]))
            for number, network in enumerate(self.phenotypes)
        ]
        cases = Segments(torch.arange(bags.count, device=features.device).repeat(_CLUSTERS), bags.count)
        pooled, weights = self.pool(self.embed(torch.cat(means)), cases)
        return Output(self.head(pooled), [Attention(bags, weights[cluster * bags.count + bags.case])])
