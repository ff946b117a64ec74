"""From a slide's path to Arrow batches of features. This knows neither Ray nor Lance."""

import threading
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa

from ..core.errors import SlideError, UsageError
from ..core.grid import SCALE_TOLERANCE, Keys, base_magnification
from ..core.recipe import Recipe
from ..core.schema import patch_batch
from ..encoders.engines import Engine
from ..encoders.resolve import ResolvedEncoder
from ..slides.patches import Patch, read_patches
from ..slides.pixels import Image, sharpness
from ..slides.scale import ScaleOption
from ..system.threads import Threads, batched
from ..tissue.mapping import MappedSlide, map_slide
from .views import MAX_VIEWS, VIEW_RULE, augmented

PATCH_SIZES_PX = range(32, 2049, 16)
MAX_LOST_SHARE = 0.1
# One tile can touch four patches, however small the slide.
_ALWAYS_BEARABLE_LOSSES = 4


def make_recipe(
    encoder: ResolvedEncoder,
    magnifications: Iterable[float],
    patch_size_px: int = 256,
    dtype: str = "float16",
    icc: bool = False,
    views: int = 0,
) -> Recipe:
    if dtype not in ("float16", "float32"):
        raise UsageError(f"--dtype is float16 or float32, not {dtype!r}.")
    if patch_size_px not in PATCH_SIZES_PX:
        raise UsageError(f"--patch-size must be a multiple of 16 from 32 to 2048, not {patch_size_px}.")
    if not 0 <= views <= MAX_VIEWS:
        raise UsageError(f"--views runs from 0 to {MAX_VIEWS}.")
    spec = encoder.spec
    return Recipe(
        width=spec.width,
        dtype="float16" if dtype == "float16" else "float32",
        encoder=encoder.name,
        weights_sha256=encoder.weights_sha256,
        resize_px=spec.resize_px,
        crop_px=spec.crop_px,
        interpolation=spec.interpolation,
        mean=spec.mean,
        std=spec.std,
        pooling=spec.pooling,
        patch_size_px=patch_size_px,
        base_magnification=base_magnification(magnifications),
        scale_tolerance=SCALE_TOLERANCE,
        icc=icc,
        views=views,
        view_rule=VIEW_RULE if views else None,
    )


@dataclass(frozen=True)
class Encoding:
    engine: Engine
    recipe: Recipe

    def features(self, patches: Sequence[Patch], views: Sequence[Sequence[Image]]) -> np.ndarray:
        """(views, patches, width), as stored."""
        with np.errstate(over="ignore"):
            features = np.stack([self.engine(images) for images in views]).astype(self.recipe.dtype)
        if not (finite := np.isfinite(features).all(axis=(0, 2))).all():
            level, u, v, _ = patches[int(finite.argmin())]
            raise SlideError(
                f"{self.recipe.encoder}'s output for patch ({u}, {v}) at {level:g}× is not finite in "
                f"{self.recipe.dtype}. Check the weights, or store larger values with --dtype float32."
            )
        return features


class Embedder:
    """One decode feeds every encoding, whose recipes differ only in the encoder.

    Call it from two threads, and one slide is opened and read while the other is encoded.
    """

    def __init__(self, encodings: Mapping[str, Encoding], cores: int) -> None:
        self.encodings = encodings
        self.recipe = next(iter(encodings.values())).recipe
        self.readers = Threads(cores, "read")
        self.lanes = Threads(max(each.engine.lanes for each in encodings.values()), "encode")
        self._turn = threading.Lock()

    def embed_slide(
        self, path: Path, magnifications: Iterable[float], scale: ScaleOption | None = None
    ) -> Iterator[dict[str, pa.RecordBatch]]:
        """Every tissue patch of the levels that the scan is fine enough for."""
        with map_slide(path, self.recipe, scale or ScaleOption(), self.readers) as mapped:
            levels = filter(mapped.grid.has_level, magnifications)
            yield from self.embed(mapped, {level: mapped.mask.keys(level) for level in levels}, lost=[])

    def embed(
        self,
        mapped: MappedSlide,
        wanted: Mapping[float, Keys],
        lost: list[Patch],
        levels_of: Mapping[str, Collection[float]] | None = None,
        limits_losses: bool = True,
    ) -> Generator[dict[str, pa.RecordBatch], None, None]:
        """Batches by encoding, of the `wanted` patches at its levels: interleaved, each level in Z-order.

        Patches that a damaged tile touches are added to `lost` instead.
        """
        fractions = {level: mapped.mask.fractions(level) for level in wanted}
        takers = levels_of or dict.fromkeys(self.encodings, wanted.keys())

        def encode(patches: list[Patch]) -> dict[str, pa.RecordBatch]:
            views = [[patch.pixels for patch in patches if patch.pixels is not None]]
            views += [[augmented(patch, 1 + view) for patch in patches] for view in range(self.recipe.views)]
            levels = np.array([patch.magnification for patch in patches], float)
            uv = np.array([(patch.u, patch.v) for patch in patches])
            shares = [fractions[patch.magnification][patch.v, patch.u] for patch in patches]
            measures = np.column_stack([shares, list(map(sharpness, views[0]))])
            xy, batches = mapped.grid.corners_px(levels, uv), {}
            for name, own_levels in takers.items():
                if rows := [row for row, patch in enumerate(patches) if patch.magnification in own_levels]:
                    encoding = self.encodings[name]
                    features = encoding.features(
                        [patches[r] for r in rows], [[v[r] for r in rows] for v in views]
                    )
                    batches[name] = patch_batch(
                        encoding.recipe, levels[rows], uv[rows], xy[rows], features, measures[rows]
                    )
            return batches

        batch_size = max(each.engine.batch_size for each in self.encodings.values())
        with closing(read_patches(mapped.slide, mapped.grid, wanted, self.readers)) as patches:
            whole = _undamaged(patches, lost, wanted if limits_losses else {})
            with closing(self._in_turn(batched(whole, batch_size))) as batches:
                yield from self.lanes.map_ahead(encode, batches)

    def _in_turn(self, batches: Iterator[list[Patch]]) -> Generator[list[Patch], None, None]:
        """Start reading at once, but let the slide ahead hand over all its batches first."""
        first = list(islice(batches, 1))
        with self._turn:
            yield from first
            yield from batches


def _undamaged(patches: Iterable[Patch], lost: list[Patch], limited: Mapping[float, Keys]) -> Iterator[Patch]:
    """Losses are judged at the finest level, where a patch is about as large as a tile."""
    finest, losses = max(limited, default=None), 0
    for patch in patches:
        if patch.pixels is not None:
            yield patch
            continue
        lost.append(patch)
        if patch.magnification == finest:
            losses, total = losses + 1, len(limited[finest])
            if losses > max(_ALWAYS_BEARABLE_LOSSES, MAX_LOST_SHARE * total) or losses == total:
                raise SlideError(
                    f"Damaged tiles touch more than {MAX_LOST_SHARE:.0%} of its {total:,} patches at "
                    f"{finest:g}×. Download or export it again."
                )
