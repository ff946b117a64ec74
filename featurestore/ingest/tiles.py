"""The fast reader: a TIFF level's stored JPEG or JPEG 2000 tiles, decoded directly."""

import os
from functools import lru_cache, partial

import cv2
import imagecodecs
import numpy as np
import simplejpeg
import tifffile
from numpy.typing import NDArray

from ..errors import SlideError

Image = NDArray[np.uint8]
"""Rows × columns × RGB."""

WHITE = 255
TILE_CACHE_BYTES = 32 << 20

_JPEG, _JPEG2000_YCBCR, _JPEG2000_RGB, _JPEG2000 = 7, 33003, 33005, 34712
_START_OF_IMAGE = b"\xff\xd8"
# TIFF says in a tag whether JPEG data is RGB or YCbCr. This marker, plus one byte, tells the decoder.
_ADOBE_MARKER = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00"
# Where a JPEG 2000 codestream gives the horizontal sampling of its second component.
_CHROMA_SAMPLING_BYTE = 46


def is_decodable(page: tifffile.TiffPage) -> bool:
    return (
        page.is_tiled
        and page.compression in (_JPEG, _JPEG2000_YCBCR, _JPEG2000_RGB, _JPEG2000)
        and page.photometric in (tifffile.PHOTOMETRIC.RGB, tifffile.PHOTOMETRIC.YCBCR)
        and (page.samplesperpixel, page.bitspersample, page.planarconfig) == (3, 8, 1)
        and len(page.dataoffsets) == len(page.databytecounts) == np.prod(page.chunked)
    )


class TiledLevel:
    """Safe in threads. Recent tiles are kept, since patches and tiles seldom line up."""

    def __init__(self, page: tifffile.TiffPage, descriptor: int) -> None:
        self._descriptor = descriptor
        self._width, self._height = page.imagewidth, page.imagelength
        self._tile_width, self._tile_height = page.tilewidth, page.tilelength
        self._columns = -(-self._width // self._tile_width)
        self._offsets, self._sizes = page.dataoffsets, page.databytecounts
        self._compression = page.compression
        is_ycbcr = page.photometric == tifffile.PHOTOMETRIC.YCBCR
        tables = (page.jpegtables or b"")[2:-2]
        self._jpeg_start = _START_OF_IMAGE + _ADOBE_MARKER + bytes([is_ycbcr]) + tables
        # libjpeg-turbo decodes at 1/2, 1/4 or 1/8 size for less than the full cost.
        self.reductions = [
            factor
            for factor in ((1, 2, 4, 8) if page.compression == _JPEG else (1,))
            if page.tilewidth % factor == page.tilelength % factor == 0
        ]
        cached_tiles = max(4, TILE_CACHE_BYTES // (3 * page.tilewidth * page.tilelength))
        self._tiles = {
            factor: lru_cache(cached_tiles * factor**2)(partial(self._decode, reduction=factor))
            for factor in self.reductions
        }

    def read(self, left: int, top: int, right: int, bottom: int, reduction: int = 1) -> Image:
        """A box of this level shrunk `reduction` times, in shrunken pixels. White beyond the scan."""
        tile_width, tile_height = self._tile_width // reduction, self._tile_height // reduction
        x_end = min(right, -(-self._width // reduction))
        y_end = min(bottom, -(-self._height // reduction))
        image = np.empty((bottom - top, right - left, 3), np.uint8)
        if (x_end, y_end) != (right, bottom):
            image.fill(WHITE)
        if x_end <= left or y_end <= top:
            return image
        for y in range(top - top % tile_height, y_end, tile_height):
            y0, y1 = max(y, top), min(y + tile_height, y_end)
            for x in range(left - left % tile_width, x_end, tile_width):
                x0, x1 = max(x, left), min(x + tile_width, x_end)
                tile = self._tiles[reduction](y // tile_height * self._columns + x // tile_width)
                image[y0 - top : y1 - top, x0 - left : x1 - left] = tile[y0 - y : y1 - y, x0 - x : x1 - x]
        return image

    def busiest_box(self) -> tuple[int, int, int, int]:
        """The tile that compressed worst, and so shows tissue rather than glass."""
        row, column = divmod(int(np.argmax(self._sizes)), self._columns)
        left, top = column * self._tile_width, row * self._tile_height
        return left, top, left + self._tile_width, top + self._tile_height

    @property
    def decoded_tiles(self) -> int:
        return sum(cache.cache_info().misses for cache in self._tiles.values())

    def close(self) -> None:
        for cache in self._tiles.values():
            cache.cache_clear()

    def _decode(self, index: int, reduction: int) -> Image:
        shape = (self._tile_height // reduction, self._tile_width // reduction, 3)
        if not self._sizes[index]:
            return np.full(shape, WHITE, np.uint8)
        data = os.pread(self._descriptor, self._sizes[index], self._offsets[index])
        try:
            tile = (
                self._decode_jpeg(data, shape) if self._compression == _JPEG else self._decode_jpeg2000(data)
            )
            if tile.shape != shape:
                raise ValueError(f"it decodes to {tile.shape} instead of {shape}")
        except (ValueError, RuntimeError) as error:
            row, column = divmod(index, self._columns)
            raise SlideError(
                f"The tile at column {column}, row {row} of the {self._width} × {self._height} level is "
                f"damaged ({error}). Download or export the slide again."
            ) from error
        return tile

    def _decode_jpeg(self, data: bytes, shape: tuple[int, int, int]) -> Image:
        if not data.startswith(_START_OF_IMAGE):
            raise ValueError("it is not JPEG data")
        tile: Image = simplejpeg.decode_jpeg(
            self._jpeg_start + data[2:], min_height=shape[0], min_width=shape[1]
        )
        return tile

    def _decode_jpeg2000(self, data: bytes) -> Image:
        tile = imagecodecs.jpeg2k_decode(data, numthreads=1)
        # imagecodecs converts YCbCr only where the chroma is subsampled.
        if self._compression == _JPEG2000_YCBCR and data[_CHROMA_SAMPLING_BYTE] == 1:
            tile = cv2.cvtColor(tile[..., [0, 2, 1]], cv2.COLOR_YCrCb2RGB)
        return tile
