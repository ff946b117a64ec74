"""Slides composed from real H&E tiles (Kather et al. 2016), found through FS_TEST_DATA."""

import os
import re
from functools import cache
from itertools import product
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import tifffile

from timing import SCRATCH

GLASS = 0
TISSUE_CLASSES = ("complex", "debris", "lympho", "mucosa", "stroma", "tumor")


def data_folder():
    if "FS_TEST_DATA" not in os.environ:
        raise SystemExit("Set FS_TEST_DATA to the folder that holds tiles/.")
    return Path(os.environ["FS_TEST_DATA"])


class Palette:
    """Real tiles as a slide's stored tiles: 144 px at 20×, or enlarged to 240 px at 40×. Tile 0 is glass."""

    def __init__(self, magnification=40, codec="jpeg"):
        self.mpp = 0.495 * 20 / magnification
        self.tile_px = {20: 144, 40: 240}[magnification]
        self.codec = codec
        paths = sorted(path for name in TISSUE_CLASSES for path in (data_folder() / "tiles" / name).iterdir())
        self.classes = np.array(["glass", *(path.parent.name for path in paths)])
        self.sources = np.array([0, *(int(re.search(r"HE-(\d+)", path.name)[1]) for path in paths)])
        glass = np.random.default_rng(0).integers(241, 245, (150, 150, 1), np.uint8).repeat(3, 2)
        pictures = [glass, *(cv2.imread(path, cv2.IMREAD_COLOR_RGB) for path in paths)]
        side = 150 * magnification // 20
        enlarged = (cv2.resize(picture, (side, side), interpolation=cv2.INTER_CUBIC) for picture in pictures)
        self.tiles = np.stack([picture[: self.tile_px, : self.tile_px] for picture in enlarged])
        self.shrunk = cache(self._shrunk)
        self.encoded = cache(lambda number: self.encode(self.tiles[number]))

    def encode(self, tile):
        if self.codec == "jpeg":  # Full-resolution RGB, as Aperio's scanners write it.
            return imagecodecs.jpeg8_encode(tile, 70, colorspace="rgb", outcolorspace="rgb")
        return imagecodecs.jpeg2k_encode(tile, 40, codecformat="j2k")

    def _shrunk(self, factor):
        size = (self.tile_px // factor,) * 2
        return np.stack([cv2.resize(tile, size, interpolation=cv2.INTER_AREA) for tile in self.tiles])

    def write(self, path, layout, downsamples=(1, 4, 16)):
        """An Aperio-style slide whose level-0 tile at [row, column] is palette tile layout[row, column]."""
        path.parent.mkdir(parents=True, exist_ok=True)
        rows, columns = layout.shape
        with tifffile.TiffWriter(path, bigtiff=True) as tiff:
            for factor in downsamples:
                tiff.write(
                    self._level_tiles(layout, factor),
                    shape=(rows * self.tile_px // factor, columns * self.tile_px // factor, 3),
                    dtype=np.uint8,
                    tile=(self.tile_px, self.tile_px),
                    photometric="rgb",
                    compression="jpeg" if self.codec == "jpeg" else 33005,
                    compressionargs={"outcolorspace": "rgb"} if self.codec == "jpeg" else None,
                    description=f"Aperio Image Library (composed)|MPP = {self.mpp}",
                    metadata=None,
                )
        return path

    def _level_tiles(self, layout, factor):
        if factor == 1:
            yield from map(self.encoded, layout.ravel().tolist())
            return
        padded = np.pad(layout, [(0, -size % factor) for size in layout.shape])
        for row, column in product(*(range(0, size, factor) for size in padded.shape)):
            block = self.shrunk(factor)[padded[row : row + factor, column : column + factor]]
            yield self.encode(
                np.ascontiguousarray(block.swapaxes(1, 2)).reshape(self.tile_px, self.tile_px, 3)
            )

    def section(self, width_px, height_px, seed=0, tissue_share=0.5, choices=None):
        """A layout with an ellipse of random tissue tiles on glass."""
        shape = -(-height_px // self.tile_px), -(-width_px // self.tile_px)
        y, x = np.ogrid[-1 : 1 : shape[0] * 1j, -1 : 1 : shape[1] * 1j]
        choices = np.arange(1, len(self.tiles)) if choices is None else choices
        tiles = np.random.default_rng(seed).choice(choices, shape)
        return np.where(x**2 + y**2 < 4 * tissue_share / np.pi, tiles, GLASS)


def composed(
    name, width_px, height_px, magnification=40, codec="jpeg", downsamples=(1, 4, 16), mpp=None, **section
):
    path = SCRATCH / f"{name}.svs"
    if not path.exists():
        palette = Palette(magnification, codec)
        palette.mpp = mpp or palette.mpp
        palette.write(
            path.with_suffix(".partial"), palette.section(width_px, height_px, **section), downsamples
        )
        path.with_suffix(".partial").rename(path)
    return path
