"""A slide at low power: the picture in which tissue is found, and the thumbnail."""

import math
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import product

import numpy as np
import simplejpeg

from ..core.errors import DamagedTileError
from ..core.grid import SlideGrid
from ..slides.pixels import WHITE, Image, resize
from ..slides.slide import Slide
from ..system.threads import Threads

THUMBNAIL_PX = 1024
# Tissue is found at a sixteenth of the base level's scale: 8 µm a pixel under 20×.
TISSUE_DOWNSAMPLE = 16
_MAX_BLOCK_SOURCE_PX = 2048


@dataclass(frozen=True)
class Overview:
    """`cell_px` pixels a side for the base level's `rows` and `columns` that were scanned.

    `unreadable` lists the (u, v) of the cells whose pixels are damaged, which are left white.
    """

    pixels: Image
    rows: range
    columns: range
    cell_px: int
    unreadable: list[tuple[int, int]]


def read_overview(slide: Slide, grid: SlideGrid, threads: Threads) -> Overview:
    """At the scale for finding tissue, or finer where a thumbnail needs it."""
    (left, top, right, bottom), across = slide.bounds, grid.base_footprint_px
    down = across * grid.aspect
    rows = range(int(top / down), math.ceil(bottom / down))
    columns = range(int(left / across), math.ceil(right / across))
    cell_px = grid.patch_size_px // TISSUE_DOWNSAMPLE
    while cell_px * max(len(rows), len(columns)) < THUMBNAIL_PX and 4 * cell_px <= min(across, down):
        cell_px *= 2
    source_cell_px = max(across, down) / slide.downsamples[slide.level_for(min(across, down) / cell_px)]
    # Blocks are bounded in stored pixels, so a slide without a pyramid needs no more memory.
    side = max(1, min(int(_MAX_BLOCK_SOURCE_PX / source_cell_px), len(rows), len(columns)))
    pixels = np.full((len(rows) * cell_px, len(columns) * cell_px, 3), WHITE, np.uint8)
    unreadable = []

    def paint(v: int, u: int, cells: int) -> None:
        """The block of `cells` cells a side whose first cell is (u, v)."""
        with suppress(DamagedTileError):
            image = slide.read_cell(cells * across, cells * cell_px, u // cells, v // cells, grid.aspect)
            y, x = (v - rows.start) * cell_px, (u - columns.start) * cell_px
            target = pixels[max(y, 0) : y + len(image), max(x, 0) : x + len(image)]
            target[:] = image[max(-y, 0) :, max(-x, 0) :][: target.shape[0], : target.shape[1]]
            return
        if cells == 1:
            unreadable.append((u, v))
            return
        for row, column in product(range(v, v + cells), range(u, u + cells)):
            if row in rows and column in columns:
                paint(row, column, 1)

    blocks = product(*(range(each.start - each.start % side, each.stop, side) for each in (rows, columns)))
    with closing(threads.map_ahead(lambda block: paint(block[0], block[1], side), blocks)) as painted:
        list(painted)
    return Overview(pixels, rows, columns, cell_px, unreadable)


def make_thumbnail(overview: Overview, slide: Slide, grid: SlideGrid) -> bytes:
    """A JPEG of exactly the scanned area."""
    cells = np.divide(slide.bounds, grid.base_footprint_px * np.array([1, grid.aspect] * 2))
    corners = (cells - [overview.columns.start, overview.rows.start] * 2) * overview.cell_px
    left, top, right, bottom = np.rint(corners).astype(int).tolist()
    right, bottom = max(right, 1), max(bottom, 1)
    scanned = overview.pixels[min(top, bottom - 1) : bottom, min(left, right - 1) : right]
    shrink = max(1, max(scanned.shape) / THUMBNAIL_PX)
    height_px, width_px = (max(1, round(side / shrink)) for side in scanned.shape[:2])
    small = resize(scanned, width_px, height_px)
    return bytes(simplejpeg.encode_jpeg(np.ascontiguousarray(small), 75, colorsubsampling="420"))
