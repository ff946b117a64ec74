"""An open slide of any format: its pixels at any size."""

import io
import math
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import numpy as np
import openslide
import PIL.Image
from PIL import ImageCms

from ..core.errors import DamagedTileError, SlideError
from .openslide_scan import open_with_openslide
from .picture_scan import load_picture, picture_scan
from .pixels import Image, resize
from .scans import Scan
from .tiff_scan import is_tiff, open_tiff

# A level whose downsample is 4.0003 must serve a request for 4.
_LEVEL_SLACK = 1.02
# OpenSlide splits larger reads itself, which shifts their pixels.
_MAX_READ_PX = 4096


class Slide:
    """Safe in threads. Close it, or use `with`. Without `fast`, OpenSlide reads every pixel."""

    def __init__(self, path: Path, icc: bool = False, fast: bool = True) -> None:
        with ExitStack() as resources:
            self.scan = _open_scan(path, resources) if fast else open_with_openslide(path, resources)
            self.levels = self.scan.levels
            self.width_px, self.height_px = self.levels[0].size
            self.bounds = self.scan.bounds or (0, 0, self.width_px, self.height_px)
            self.downsamples = [self._true_downsample(*level.size) for level in self.levels]
            self._to_srgb = _to_srgb(self.scan.icc_profile) if icc and self.scan.icc_profile else None
            self._resources = resources.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._resources.close()

    def level_for(self, downsample: float) -> int:
        """The coarsest stored level that is fine enough."""
        fine_enough = [n for n, stored in enumerate(self.downsamples) if stored <= downsample * _LEVEL_SLACK]
        return max(fine_enough, default=0)

    def read_cell(self, footprint_px: float, size_px: int, u: int, v: int, aspect: float = 1) -> Image:
        """Cell (u, v) of a grid of cells `footprint_px` level-0 pixels wide, averaged down to a square."""
        number = self.level_for(footprint_px * min(1, aspect) / size_px)
        image = self._read_cell(number, footprint_px, size_px, u, v, aspect)
        return np.asarray(self._to_srgb.apply(PIL.Image.fromarray(image))) if self._to_srgb else image

    def _read_cell(
        self, number: int, footprint_px: float, size_px: int, u: int, v: int, aspect: float
    ) -> Image:
        level = self.levels[number]
        shrink = footprint_px * min(1, aspect) / size_px / self.downsamples[number]
        # Two shrinks blur more than one, unless the second is nothing or large.
        reduction = max(r for r in level.reductions if r in (1, shrink) or 2 * r <= shrink)
        across = footprint_px / self.downsamples[number] / reduction
        down = across * aspect
        if max(across, down) > _MAX_READ_PX and size_px % 2 == 0:
            quarters = [
                [
                    self._read_cell(number, footprint_px / 2, size_px // 2, 2 * u + i, 2 * v + j, aspect)
                    for i in (0, 1)
                ]
                for j in (0, 1)
            ]
            return np.vstack([np.hstack(row) for row in quarters])
        box = round(u * across), round(v * down), round((u + 1) * across), round((v + 1) * down)
        try:
            return resize(level.read(box, reduction), size_px, size_px)
        except DamagedTileError:
            if number == 0:
                raise
        return self._read_cell(number - 1, footprint_px, size_px, u, v, aspect)

    def _true_downsample(self, width_px: int, height_px: int) -> float:
        """Level sizes are rounded, so a downsample of exactly 4 seems to be, say, 4.0003."""
        seeming = (self.width_px / width_px + self.height_px / height_px) / 2
        for whole in (2 ** round(math.log2(seeming)), round(seeming)):
            if abs(self.width_px / whole - width_px) <= 1 and abs(self.height_px / whole - height_px) <= 1:
                return float(whole)
        return seeming


def _open_scan(path: Path, resources: ExitStack) -> Scan:
    vendor = openslide.OpenSlide.detect_format(path)
    if vendor in (None, "aperio", "generic-tiff") and is_tiff(path):
        return open_tiff(path, vendor, resources)
    # A .mrxs file is itself a JPEG: a preview, which must not pass for the slide.
    if vendor is None and path.suffix.lower() != ".mrxs" and (picture := load_picture(path)):
        return picture_scan(picture)
    return open_with_openslide(path, resources)


def _to_srgb(profile: bytes) -> ImageCms.ImageCmsTransform:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        return ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), "RGB", "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except (OSError, ImageCms.PyCMSError) as error:
        raise SlideError(f"Its ICC profile is damaged ({error}). Ingest it without --icc.") from error
