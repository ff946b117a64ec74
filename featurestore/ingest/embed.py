"""From a slide's path to Arrow batches of features. This knows neither Ray nor Lance."""

import threading
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa

from ..errors import SlideError, UsageError
from ..grid import SCALE_TOLERANCE, Keys, SlideGrid, base_magnification, pixel_scale
from ..recipe import Recipe
from ..schema import patch_batch
from ..threads import Threads, batched
from .encoders import ResolvedEncoder
from .engines import Engine
from .patches import Patch, read_patches
from .slide import ScaleOption, Slide
from .tissue import MIN_TISSUE, TISSUE_RULE, TissueMask, make_thumbnail, read_overview

PATCH_SIZES_PX = range(32, 2049, 16)


def make_recipe(
    encoder: ResolvedEncoder,
    magnifications: Iterable[float],
    patch_size_px: int = 256,
    dtype: str = "float16",
) -> Recipe:
    if dtype not in ("float16", "float32"):
        raise UsageError(f"--dtype is float16 or float32, not {dtype!r}.")
    if patch_size_px not in PATCH_SIZES_PX:
        raise UsageError(f"--patch-size must be a multiple of 16 from 32 to 2048, not {patch_size_px}.")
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
        tissue_rule=TISSUE_RULE,
        min_tissue=MIN_TISSUE,
    )


@dataclass(frozen=True)
class MappedSlide:
    """An open slide whose scale, grid and tissue are known."""

    slide: Slide
    mpp: float
    mpp_source: str
    grid: SlideGrid
    mask: TissueMask
    thumbnail: bytes | None


@contextmanager
def map_slide(
    path: Path, recipe: Recipe, scale: ScaleOption, threads: Threads, mask_png: bytes | None = None
) -> Iterator[MappedSlide]:
    """Open a slide and find its tissue. Given the stored mask, no thumbnail is made either."""
    size_px, base, tolerance = recipe.patch_size_px, recipe.base_magnification, recipe.scale_tolerance
    assert size_px and base and tolerance is not None
    with Slide(path) as slide:
        mpp, source = slide.scale(scale)
        footprint_px = size_px * pixel_scale(mpp, base, tolerance)
        grid = SlideGrid(slide.width_px, slide.height_px, size_px, base, footprint_px)
        if mask_png is None:
            overview = read_overview(slide, grid, threads)
            mask, thumbnail = TissueMask.from_overview(overview, grid), make_thumbnail(overview, grid)
            del overview
        else:
            mask, thumbnail = TissueMask.from_png(mask_png, grid), None
        yield MappedSlide(slide, mpp, source, grid, mask, thumbnail)


class Embedder:
    """Call it from two threads, and one slide is opened and read while the other is encoded."""

    def __init__(self, engine: Engine, recipe: Recipe, cores: int) -> None:
        self.engine = engine
        self.recipe = recipe
        self.readers = Threads(cores, "read")
        self.lanes = Threads(engine.lanes, "encode")
        self._turn = threading.Lock()

    def embed_slide(
        self, path: Path, magnifications: Iterable[float], scale: ScaleOption
    ) -> Iterator[pa.RecordBatch]:
        """Every tissue patch of the levels that the scan is fine enough for."""
        with self.open(path, scale) as mapped:
            levels = filter(mapped.grid.has_level, magnifications)
            yield from self.embed(mapped, {level: mapped.mask.keys(level) for level in levels})

    def open(
        self, path: Path, scale: ScaleOption, mask_png: bytes | None = None
    ) -> AbstractContextManager[MappedSlide]:
        return map_slide(path, self.recipe, scale, self.readers, mask_png)

    def embed(
        self, mapped: MappedSlide, wanted: Mapping[float, Keys]
    ) -> Generator[pa.RecordBatch, None, None]:
        """The wanted patches, which must lie on the mask. Levels come interleaved, each in Z-order."""
        fractions = {level: mapped.mask.fractions(level) for level in wanted}

        def encode(patches: list[Patch]) -> pa.RecordBatch:
            with np.errstate(over="ignore"):
                features = self.engine([patch.pixels for patch in patches]).astype(self.recipe.dtype)
            if not (finite := np.isfinite(features).all(axis=1)).all():
                level, u, v, _ = patches[int(finite.argmin())]
                raise SlideError(
                    f"The encoder's output for patch ({u}, {v}) at {level:g}× is not finite in "
                    f"{self.recipe.dtype}. Check the weights, or store larger values with --dtype float32."
                )
            levels = np.array([patch.magnification for patch in patches], float)
            uv = np.array([(patch.u, patch.v) for patch in patches])
            tissue = np.array([fractions[p.magnification][p.v, p.u] for p in patches])
            return patch_batch(self.recipe, levels, uv, mapped.grid.corners_px(levels, uv), tissue, features)

        with (
            closing(read_patches(mapped.slide, mapped.grid, wanted, self.readers)) as patches,
            closing(self._in_turn(batched(patches, self.engine.batch_size))) as batches,
        ):
            yield from self.lanes.map_ahead(encode, batches)

    def _in_turn(self, batches: Iterator[list[Patch]]) -> Generator[list[Patch], None, None]:
        """Start reading at once, but let the slide ahead hand over all its batches first."""
        first = list(islice(batches, 1))
        with self._turn:
            yield from first
            yield from batches
