"""One mask a slide, and the patches that it keeps at every level."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import cv2
import numpy as np
from numpy.typing import NDArray
from skimage.measure import block_reduce

from ..core.grid import Keys, SlideGrid, child_keys, octaves, z_sorted
from ..core.schema import MASK_GLASS, MASK_INK, MASK_PX_PER_PATCH, MASK_TISSUE
from ..slides.pixels import resize
from ..slides.slide import Slide
from ..slides.tiles import TiledLevel
from .overview import TISSUE_DOWNSAMPLE, Overview
from .rule import find_tissue
from .user_masks import UserMasks, draw_user_mask

MIN_TISSUE = 0.1


@dataclass(frozen=True)
class TissueMask:
    """Glass, ink or tissue, at MASK_PX_PER_PATCH pixels a side for each cell of the base level's grid."""

    pixels: NDArray[np.uint8]
    base_magnification: float
    min_tissue: float = MIN_TISSUE

    @classmethod
    def find(cls, overview: Overview, slide: Slide, grid: SlideGrid, given: UserMasks) -> Self:
        side, rows, columns = MASK_PX_PER_PATCH, overview.rows, overview.columns
        pixels = np.zeros(np.multiply(grid.shape(grid.base_magnification), side), np.uint8)
        cell_px = grid.patch_size_px // TISSUE_DOWNSAMPLE
        found = find_tissue(resize(overview.pixels, len(columns) * cell_px, len(rows) * cell_px))
        scanned = pixels[rows.start * side : rows.stop * side, columns.start * side : columns.stop * side]
        scanned[:] = cv2.resize(found, scanned.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
        # What cannot be read may be tissue, and must be counted as lost.
        for u, v in overview.unreadable:
            pixels[v * side : (v + 1) * side, u * side : (u + 1) * side] = MASK_TISSUE
        px_per_slide_px = side / grid.base_footprint_px / np.array([1, grid.aspect])
        if given.mask:
            pixels[pixels == MASK_TISSUE] = MASK_GLASS
            pixels[draw_user_mask(given.mask, slide, px_per_slide_px, pixels.shape)] = MASK_TISSUE
        if given.region:
            pixels[~draw_user_mask(given.region, slide, px_per_slide_px, pixels.shape)] = MASK_GLASS
        _clear_unscanned(pixels, slide, px_per_slide_px)
        return cls(pixels, grid.base_magnification)

    @classmethod
    def from_png(cls, png: bytes, grid: SlideGrid, min_tissue: float = MIN_TISSUE) -> Self:
        pixels = cv2.imdecode(np.frombuffer(png, np.uint8), cv2.IMREAD_GRAYSCALE)
        return cls(np.asarray(pixels, np.uint8), grid.base_magnification, min_tissue)

    @cached_property
    def png(self) -> bytes:
        return cv2.imencode(".png", self.pixels)[1].tobytes()

    def keys(self, magnification: float) -> Keys:
        """Base patches with enough tissue, or all their ancestors or descendants, in Z-order."""
        kept = np.argwhere(self._base_counts[..., 0] >= self.min_tissue * MASK_PX_PER_PATCH**2)[:, ::-1]
        finer_by = octaves(self.base_magnification, magnification)
        return z_sorted(child_keys(kept, finer_by) if finer_by >= 0 else kept >> -finer_by)

    def fractions(self, magnification: float) -> NDArray[np.float32]:
        """The shares of tissue and of ink in every cell of a level, indexed [v, u]."""
        cell_px = round(MASK_PX_PER_PATCH * self.base_magnification / magnification)
        if cell_px < MASK_PX_PER_PATCH:
            counts = self._counts(cell_px)
        else:
            # A block larger than the slide would only be padded with zeros.
            block = np.minimum(cell_px // MASK_PX_PER_PATCH, self._base_counts.shape[:2])
            counts = block_reduce(self._base_counts, (*block, 1), np.sum)
        return np.asarray(counts / cell_px**2, np.float32)

    @cached_property
    def _base_counts(self) -> NDArray[Any]:
        return self._counts(MASK_PX_PER_PATCH)

    def _counts(self, cell_px: int) -> NDArray[Any]:
        sums = (cv2.integral((self.pixels == kind).view(np.uint8)) for kind in (MASK_TISSUE, MASK_INK))
        return np.dstack([np.diff(np.diff(each[::cell_px, ::cell_px], axis=0), axis=1) for each in sums])


def _clear_unscanned(pixels: NDArray[np.uint8], slide: Slide, px_per_slide_px: NDArray[Any]) -> None:
    """A coarser level can show tissue where level 0 has an empty tile."""
    pixels[:, math.ceil(slide.width_px * px_per_slide_px[0]) :] = MASK_GLASS
    pixels[math.ceil(slide.height_px * px_per_slide_px[1]) :] = MASK_GLASS
    if isinstance(level := slide.levels[0], TiledLevel) and level.absent_tiles.any():
        tile_width, tile_height = px_per_slide_px * level.tile_size
        rows = ((np.arange(pixels.shape[0]) + 0.5) / tile_height).astype(int)
        columns = ((np.arange(pixels.shape[1]) + 0.5) / tile_width).astype(int)
        pixels[level.absent_tiles.take(rows, 0, mode="clip").take(columns, 1, mode="clip")] = MASK_GLASS
