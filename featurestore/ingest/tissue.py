"""One tissue mask a slide, and the patches that it keeps at every level."""

import io
import math
from contextlib import closing
from dataclasses import dataclass
from itertools import product
from typing import Self

import cv2
import numpy as np
import PIL.Image
from numpy.typing import NDArray
from skimage.filters import threshold_otsu
from skimage.morphology import remove_small_holes

from ..grid import Keys, SlideGrid, child_keys, octaves, z_sorted
from ..threads import Threads
from .slide import Slide, resize
from .tiles import Image

# Stored in the recipe. Any change to what `find_tissue` returns needs a new name.
TISSUE_RULE = "otsu-chroma-1"
MIN_TISSUE = 0.1
MASK_PX_PER_PATCH = 16
THUMBNAIL_PX = 1024

# Otsu always finds two classes. The floor stops it splitting bare glass; the cap, pale from dark stain.
_CHROMA_FLOOR, _CHROMA_CAP = 10, 20
_MAX_HOLE_PX = 256
_MAX_BLOCK_SOURCE_PX = 2048


def read_overview(slide: Slide, grid: SlideGrid, threads: Threads) -> Image:
    """The base level's whole grid: at the mask's scale, or finer where a thumbnail needs it."""
    rows, columns = grid.shape(grid.base_magnification)
    cell_px = MASK_PX_PER_PATCH
    while cell_px * max(rows, columns) < THUMBNAIL_PX and 4 * cell_px <= grid.base_footprint_px:
        cell_px *= 2
    downsample = grid.base_footprint_px / cell_px
    source_cell_px = grid.base_footprint_px / slide.downsamples[slide.level_for(downsample)]
    # Blocks are bounded in stored pixels, so a slide without a pyramid needs no more memory.
    block_cells = max(1, min(int(_MAX_BLOCK_SOURCE_PX / source_cell_px), rows, columns))
    block_px = block_cells * cell_px
    blocks = list(product(range(math.ceil(rows / block_cells)), range(math.ceil(columns / block_cells))))
    overview = np.empty((rows * cell_px, columns * cell_px, 3), np.uint8)

    def read(block: tuple[int, int]) -> Image:
        return slide.read_cell(block_cells * grid.base_footprint_px, block_px, block[1], block[0])

    with closing(threads.map_ahead(read, blocks)) as images:
        for (row, column), image in zip(blocks, images, strict=True):
            target = overview[row * block_px :, column * block_px :][:block_px, :block_px]
            target[:] = image[: target.shape[0], : target.shape[1]]
    return overview


def make_thumbnail(overview: Image, grid: SlideGrid) -> bytes:
    """A JPEG of exactly the scanned area."""
    scale = overview.shape[1] / grid.shape(grid.base_magnification)[1] / grid.base_footprint_px
    scanned = overview[: max(1, round(grid.height_px * scale)), : max(1, round(grid.width_px * scale))]
    picture = PIL.Image.fromarray(scanned)
    picture.thumbnail((THUMBNAIL_PX, THUMBNAIL_PX))
    return _encode(picture, "JPEG")


def find_tissue(image: Image) -> NDArray[np.bool_]:
    """Stain has colour. Glass, shadows and black padding are grey, whatever their brightness."""
    red, green, blue = cv2.split(cv2.blur(image, (3, 3)))
    chroma = cv2.max(cv2.max(red, green), blue) - cv2.min(cv2.min(red, green), blue)
    counts = cv2.calcHist([chroma], [0], None, [256], [0, 256]).ravel()
    otsu = threshold_otsu(hist=counts) if np.count_nonzero(counts) > 1 else 0
    stained = chroma > np.clip(otsu, _CHROMA_FLOOR, _CHROMA_CAP)
    # Fat cells and small lumina are tissue, though they hold no stain.
    return np.asarray(remove_small_holes(stained, max_size=min(_MAX_HOLE_PX, stained.size // 16)))


@dataclass(frozen=True)
class TissueMask:
    """MASK_PX_PER_PATCH pixels a side for each cell of the base level's grid."""

    pixels: NDArray[np.bool_]
    base_magnification: float

    @classmethod
    def from_overview(cls, overview: Image, grid: SlideGrid) -> Self:
        rows, columns = grid.shape(grid.base_magnification)
        image = resize(overview, columns * MASK_PX_PER_PATCH, rows * MASK_PX_PER_PATCH)
        return cls(find_tissue(image), grid.base_magnification)

    @classmethod
    def from_png(cls, png: bytes, grid: SlideGrid) -> Self:
        pixels = cv2.imdecode(np.frombuffer(png, np.uint8), cv2.IMREAD_GRAYSCALE)
        return cls(np.asarray(pixels, bool), grid.base_magnification)

    def to_png(self) -> bytes:
        return _encode(PIL.Image.fromarray(self.pixels), "PNG")

    def keys(self, magnification: float) -> Keys:
        """Base patches with enough tissue, or all their ancestors or descendants, in Z-order."""
        kept = np.argwhere(self.fractions(self.base_magnification) >= MIN_TISSUE)[:, ::-1]
        finer_by = octaves(self.base_magnification, magnification)
        return z_sorted(child_keys(kept, finer_by) if finer_by >= 0 else kept >> -finer_by)

    def fractions(self, magnification: float) -> NDArray[np.float32]:
        """The share of tissue in every cell of a level, indexed [v, u]."""
        cell_px = round(MASK_PX_PER_PATCH * self.base_magnification / magnification)
        sums = cv2.integral(self.pixels.view(np.uint8))
        ys, xs = (np.append(np.arange(0, size, cell_px), size) for size in self.pixels.shape)
        return np.asarray(np.diff(np.diff(sums[np.ix_(ys, xs)], axis=0), axis=1) / cell_px**2, np.float32)


def _encode(picture: PIL.Image.Image, image_format: str) -> bytes:
    buffer = io.BytesIO()
    picture.save(buffer, image_format)
    return buffer.getvalue()
