"""An open slide: its scale, and its pixels at any size."""

import logging
import math
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import cv2
import numpy as np
import openslide
import tifffile

from ..errors import SlideError, UsageError
from ..grid import MPP_AT_1X, check_mpp, is_plausible_mpp
from .tiles import WHITE, Image, TiledLevel, is_decodable

MAX_AREA_MM2 = 8000
MAX_ANISOTROPY = 0.01
# A level whose downsample is 4.0003 must serve a request for 4.
_LEVEL_SLACK = 1.02
_MAX_PROBE_ERROR = 1.5

# The callers bring their own threads.
cv2.setNumThreads(0)
logging.getLogger("tifffile").setLevel(logging.CRITICAL)


@dataclass(frozen=True)
class ScaleOption:
    """A user's µm per pixel: for slides that state no scale, or with `force` for all."""

    mpp: float | None = None
    force: bool = False

    def __post_init__(self) -> None:
        if self.force and self.mpp is None:
            raise UsageError("--force-mpp needs --mpp.")
        check_mpp(self.mpp)


class OpenSlideLevel:
    """Any level that the fast reader does not take."""

    reductions = (1,)

    def __init__(self, handle: openslide.OpenSlide, number: int) -> None:
        self._handle, self._number = handle, number
        self._downsample = handle.level_downsamples[number]

    def read(self, left: int, top: int, right: int, bottom: int, reduction: int = 1) -> Image:
        # OpenSlide divides the origin by the downsample that it reports, and blurs any fraction left.
        origin = round(left * self._downsample), round(top * self._downsample)
        try:
            rgba = np.asarray(self._handle.read_region(origin, self._number, (right - left, bottom - top)))
        except openslide.OpenSlideError as error:
            raise SlideError(f"Its pixels are damaged ({error}). Download or export it again.") from error
        image = np.asarray(cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB), np.uint8)
        if rgba[..., 3].min() < 255:
            opacity = cv2.cvtColor(rgba[..., 3], cv2.COLOR_GRAY2RGB)
            image = WHITE - np.asarray(cv2.multiply(WHITE - image, opacity, scale=1 / 255), np.uint8)
        return image


class Slide:
    """Safe in threads. Close it, or use `with`."""

    def __init__(self, path: Path, fast: bool = True) -> None:
        with ExitStack() as resources:
            try:
                self._handle = resources.enter_context(openslide.OpenSlide(path))
            except openslide.OpenSlideError as error:
                raise SlideError(
                    f"OpenSlide cannot open it ({error}). It is cut short, or not a tiled slide in a format "
                    "that OpenSlide reads."
                ) from error
            self.width_px, self.height_px = self._handle.dimensions
            self.vendor = self._handle.properties[openslide.PROPERTY_NAME_VENDOR]
            self.objective_power = self._number(openslide.PROPERTY_NAME_OBJECTIVE_POWER)
            self.downsamples = [self._true_downsample(n) for n in range(self._handle.level_count)]
            self.levels: list[TiledLevel | OpenSlideLevel] = [
                OpenSlideLevel(self._handle, number) for number in range(self._handle.level_count)
            ]
            if fast and self.vendor in ("aperio", "generic-tiff"):
                self._take_tiled_levels(path, resources)
            self._resources = resources.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._resources.close()

    @property
    def reader(self) -> str:
        return (
            "tiles"
            if isinstance(self.levels[0], TiledLevel)
            else f"openslide {openslide.__library_version__}"
        )

    def scale(self, option: ScaleOption) -> tuple[float, str]:
        """µm per level-0 pixel, and where that came from: `header`, `objective` or `user`."""
        mpp, source = self._choose_scale(option)
        if (area_mm2 := self.width_px * self.height_px * (mpp / 1000) ** 2) > MAX_AREA_MM2:
            raise SlideError(
                f"{self.width_px} × {self.height_px} pixels at {mpp:g} µm make {area_mm2:,.0f} mm², "
                f"above the limit of {MAX_AREA_MM2:,}. If the scale is wrong, give --mpp with --force-mpp."
            )
        return mpp, source

    def level_for(self, downsample: float) -> int:
        """The coarsest stored level that is fine enough."""
        fine_enough = [n for n, stored in enumerate(self.downsamples) if stored <= downsample * _LEVEL_SLACK]
        return max(fine_enough, default=0)

    def read_cell(self, footprint_px: float, size_px: int, u: int, v: int) -> Image:
        """Cell (u, v) of a grid of `footprint_px` level-0 pixels, averaged down to `size_px` square."""
        number = self.level_for(footprint_px / size_px)
        level = self.levels[number]
        shrink = footprint_px / size_px / self.downsamples[number]
        # Two shrinks blur more than one, unless the second is nothing or large.
        reduction = max(r for r in level.reductions if r in (1, shrink) or 2 * r <= shrink)
        step = size_px * shrink / reduction
        box = round(u * step), round(v * step), round((u + 1) * step), round((v + 1) * step)
        return resize(level.read(*box, reduction), size_px, size_px)

    def _choose_scale(self, option: ScaleOption) -> tuple[float, str]:
        if option.force and option.mpp:
            return option.mpp, "user"
        across, down = (
            self._number(openslide.PROPERTY_NAME_MPP_X),
            self._number(openslide.PROPERTY_NAME_MPP_Y),
        )
        if across and is_plausible_mpp(across):
            if down and abs(down / across - 1) > MAX_ANISOTROPY:
                raise SlideError(
                    f"Its pixels are not square: {across:g} × {down:g} µm. If the header is wrong, "
                    "give --mpp with --force-mpp."
                )
            return across, "header"
        if self.objective_power and is_plausible_mpp(MPP_AT_1X / self.objective_power):
            return MPP_AT_1X / self.objective_power, "objective"
        if option.mpp:
            return option.mpp, "user"
        stated = f"an implausible {across:.4g} µm per pixel" if across else "no µm per pixel"
        raise SlideError(
            f"It states {stated} and no usable objective power. Give its scale with --mpp "
            "(about 0.25 for a 40× scan, 0.5 for 20×)."
        )

    def _number(self, name: str) -> float | None:
        text = self._handle.properties.get(name)
        return float(text) if text else None

    def _true_downsample(self, number: int) -> float:
        """Level sizes are rounded, so a level shrunk exactly 4 times is reported as, say, 4.0003."""
        reported = self._handle.level_downsamples[number]
        width, height = self._handle.level_dimensions[number]
        for whole in (2 ** round(math.log2(reported)), round(reported)):
            if abs(self.width_px / whole - width) <= 1 and abs(self.height_px / whole - height) <= 1:
                return float(whole)
        return reported

    def _take_tiled_levels(self, path: Path, resources: ExitStack) -> None:
        """Read tiles directly, provided that a sample tile comes out as OpenSlide has it."""
        try:
            tiff = resources.enter_context(tifffile.TiffFile(path))
            pages = [
                page for page in tiff.pages if isinstance(page, tifffile.TiffPage) and is_decodable(page)
            ]
        except tifffile.TiffFileError:
            return
        by_size = {(page.imagewidth, page.imagelength): page for page in reversed(pages)}
        tiled = {
            number: TiledLevel(by_size[size], tiff.filehandle.fileno())
            for number, size in enumerate(self._handle.level_dimensions)
            if size in by_size
        }
        for level in tiled.values():
            resources.callback(level.close)
        if 0 in tiled:
            box = tiled[0].busiest_box()
            expected = self.levels[0].read(*box)
            try:
                error = cv2.absdiff(tiled[0].read(*box), expected).mean()
            except SlideError:
                return
            if error <= _MAX_PROBE_ERROR:
                self.levels = [tiled.get(number, level) for number, level in enumerate(self.levels)]


def resize(image: Image, width_px: int, height_px: int) -> Image:
    """By area averaging."""
    if image.shape[:2] == (height_px, width_px):
        return image
    return np.asarray(cv2.resize(image, (width_px, height_px), interpolation=cv2.INTER_AREA), np.uint8)
