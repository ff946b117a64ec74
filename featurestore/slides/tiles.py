"""The fast reader: a TIFF level's stored tiles, decoded directly."""

import math
import os
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import cv2
import numpy as np
import simplejpeg
import tifffile

from ..core.errors import DamagedTileError
from .pixels import WHITE, Box, Image, on_white

TILE_CACHE_BYTES = 32 << 20

_JPEG, _APERIO_JPEG2000_YCBCR = 7, 33003
_START_OF_IMAGE = b"\xff\xd8"
# TIFF says in a tag whether JPEG data is RGB or YCbCr. This marker, plus one byte, tells the decoder.
_ADOBE_MARKER = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00"
# Where a JPEG 2000 codestream gives the horizontal sampling of its second component.
_CHROMA_SAMPLING_BYTE = 46


class TiledLevel:
    """`pages` is one colour page, or one for each of red, green and blue. `finest` is the slide's level 0.

    Recent tiles are kept, since patches and tiles seldom line up.
    """

    def __init__(self, pages: Sequence[Any], is_aperio: bool, finest: "TiledLevel | None" = None) -> None:
        page = self._page = pages[0].keyframe
        self._descriptor, self._is_aperio, self._finest = page.parent.filehandle.fileno(), is_aperio, finest
        self.size = page.imagewidth, page.imagelength
        self.tile_size = page.tilewidth, page.tilelength
        columns, rows = (-(-side // tile) for side, tile in zip(self.size, self.tile_size, strict=True))
        self._columns = columns
        # Indexed [plane, tile], where a plane holds one colour or all.
        self._offsets = np.array([each.dataoffsets for each in pages]).reshape(-1, rows * columns)
        self._sizes = np.array([each.databytecounts for each in pages]).reshape(-1, rows * columns)
        self.absent_tiles = (self._sizes == 0).any(axis=0).reshape(rows, columns)
        self._is_plain_jpeg = page.compression == _JPEG and (len(self._sizes), page.samplesperpixel) == (1, 3)
        is_ycbcr = page.photometric == tifffile.PHOTOMETRIC.YCBCR
        self._jpeg_start = (
            _START_OF_IMAGE + _ADOBE_MARKER + bytes([is_ycbcr]) + (page.jpegtables or b"")[2:-2]
        )
        self._decode_any = page.decode
        # libjpeg-turbo decodes at 1/2, 1/4 or 1/8 size for less than the full cost.
        self.reductions = tuple(
            factor
            for factor in ((1, 2, 4, 8) if self._is_plain_jpeg else (1,))
            if page.tilewidth % factor == page.tilelength % factor == 0
        )
        cached_tiles = max(4, TILE_CACHE_BYTES // (3 * page.tilewidth * page.tilelength))
        self._tiles = {
            factor: lru_cache(cached_tiles * factor**2)(partial(self._decode, reduction=factor))
            for factor in self.reductions
        }

    def read(self, box: Box, reduction: int = 1) -> Image:
        left, top, right, bottom = box
        tile_width, tile_height = (side // reduction for side in self.tile_size)
        x_end = min(right, -(-self.size[0] // reduction))
        y_end = min(bottom, -(-self.size[1] // reduction))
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

    def busiest_boxes(self, count: int) -> list[Box]:
        """The tiles that compressed worst, and so show tissue rather than glass."""
        width, height = self.tile_size
        places = (divmod(index, self._columns) for index in np.argsort(self._sizes[0])[::-1][:count].tolist())
        return [(u * width, v * height, (u + 1) * width, (v + 1) * height) for v, u in places]

    @property
    def decoded_tiles(self) -> int:
        return sum(cache.cache_info().misses for cache in self._tiles.values())

    def close(self) -> None:
        for cache in self._tiles.values():
            cache.cache_clear()

    def _decode(self, index: int, reduction: int) -> Image:
        (row, column), (width, height) = divmod(index, self._columns), self.tile_size
        shape = (height // reduction, width // reduction, 3)
        try:
            if self.absent_tiles.item(index):
                if self._was_scanned(row, column):
                    raise ValueError("it is empty")
                return np.full(shape, WHITE, np.uint8)
            planes = [
                os.pread(self._descriptor, self._sizes.item(plane, index), self._offsets.item(plane, index))
                for plane in range(len(self._sizes))
            ]
            # Some writers crop the tiles at the image's edge.
            inside = min(height, self.size[1] - row * height), min(width, self.size[0] - column * width)
            tile = (
                self._decode_jpeg(planes[0], reduction, inside != (height, width))
                if self._is_plain_jpeg
                else self._decode_other(planes, index)
            )
            if tile.shape != shape and not all(
                -(-inside[n] // reduction) <= tile.shape[n] <= shape[n] for n in (0, 1)
            ):
                raise ValueError(f"it decodes to {tile.shape} instead of {shape}")
        except (ValueError, RuntimeError) as error:
            level = f"{self.size[0]} × {self.size[1]} level"
            raise DamagedTileError(
                f"The tile at column {column}, row {row} of the {level} is damaged ({error})."
            ) from error
        return tile

    def _was_scanned(self, row: int, column: int) -> bool:
        """Whether level 0 has pixels under a tile of this level."""
        if self._finest is None:
            return False
        across, down = (
            self.tile_size[axis]
            / self._finest.tile_size[axis]
            * round(self._finest.size[axis] / self.size[axis])
            for axis in (0, 1)
        )
        rows = slice(int(row * down), math.ceil((row + 1) * down))
        return not self._finest.absent_tiles[
            rows, int(column * across) : math.ceil((column + 1) * across)
        ].all()

    def _decode_jpeg(self, data: bytes, reduction: int, may_be_cropped: bool) -> Image:
        if not data.startswith(_START_OF_IMAGE):
            raise ValueError("it is not JPEG data")
        stream = self._jpeg_start + data[2:]
        height, width = simplejpeg.decode_jpeg_header(stream)[:2] if may_be_cropped else self.tile_size[::-1]
        # A buffer bounds the memory that a false size can take.
        room = np.empty(3 * self.tile_size[0] * self.tile_size[1] // reduction**2, np.uint8)
        tile: Image = simplejpeg.decode_jpeg(
            stream, min_height=-(-height // reduction), min_width=-(-width // reduction), buffer=room
        )
        return tile

    def _decode_other(self, planes: list[bytes], index: int) -> Image:
        decoded = [self._decode_any(data, index, jpegtables=self._page.jpegtables)[0][0] for data in planes]
        tile = decoded[0] if len(decoded) == 1 else np.concatenate(decoded, axis=2)
        # imagecodecs converts YCbCr only where the chroma is subsampled.
        is_ycbcr = self._is_aperio and self._page.compression == _APERIO_JPEG2000_YCBCR
        if is_ycbcr and planes[0][_CHROMA_SAMPLING_BYTE] == 1:
            tile = cv2.cvtColor(tile[..., [0, 2, 1]], cv2.COLOR_YCrCb2RGB)
        return on_white(tile)
