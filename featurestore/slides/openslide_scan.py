"""Reading through OpenSlide."""

from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import openslide

from ..core.errors import DamagedTileError, SlideError
from .pixels import Box, Image, on_white
from .scans import Scan, check_size


def _read_on_white(
    slide: openslide.OpenSlide, origin: tuple[int, int], level: int, size: tuple[int, int]
) -> Image:
    return on_white(np.asarray(slide.read_region(origin, level, size)))


class _Handle:
    """OpenSlide's first error ruins a handle for every thread, so a failed read is tried on a new one."""

    def __init__(self, path: Path) -> None:
        self._path, self.current = path, openslide.OpenSlide(path)

    def read_region(self, origin: tuple[int, int], level: int, size: tuple[int, int]) -> Image:
        with suppress(openslide.OpenSlideError):
            return _read_on_white(self.current, origin, level, size)
        try:
            fresh = openslide.OpenSlide(self._path)
            region = _read_on_white(fresh, origin, level, size)
        except openslide.OpenSlideError as error:
            raise DamagedTileError(f"Its pixels near {origin} are damaged ({error}).") from error
        self.current = fresh  # The ruined one closes when the last thread lets go of it.
        return region


class OpenSlideLevel:
    reductions: tuple[int, ...] = (1,)

    def __init__(self, handle: _Handle, number: int) -> None:
        self._handle, self._number = handle, number
        self.size = handle.current.level_dimensions[number]
        self.downsample = handle.current.level_downsamples[number]

    def read(self, box: Box, reduction: int = 1) -> Image:
        left, top, right, bottom = box
        # OpenSlide divides the origin by the downsample that it reports, and blurs any fraction left.
        origin = round(left * self.downsample), round(top * self.downsample)
        return self._handle.read_region(origin, self._number, (right - left, bottom - top))


def open_with_openslide(path: Path, resources: ExitStack) -> Scan:
    try:
        handle = _Handle(path)
    except openslide.OpenSlideError as error:
        folder = path.with_suffix("")
        if path.suffix.lower() == ".mrxs" and not folder.is_dir():
            raise SlideError(f"A MIRAX slide needs its folder, {folder}, which is missing.") from error
        raise SlideError(
            f"OpenSlide cannot open it ({error}). It is cut short, or not a brightfield slide in a known "
            "format."
        ) from error
    resources.callback(lambda: handle.current.close())
    slide = handle.current
    width_px, height_px = slide.dimensions
    check_size(width_px, height_px)
    properties = slide.properties

    def number(name: str) -> float | None:
        return float(text) if (text := properties.get(f"openslide.{name}")) else None

    left, top, width, height = (round(number(f"bounds-{n}") or 0) for n in ("x", "y", "width", "height"))
    bounds = max(left, 0), max(top, 0), min(left + width, width_px), min(top + height, height_px)
    return Scan(
        vendor=properties[openslide.PROPERTY_NAME_VENDOR],
        reader=f"openslide {openslide.__library_version__}",
        levels=[OpenSlideLevel(handle, level) for level in range(slide.level_count)],
        mpp_x=number("mpp-x"),
        mpp_y=number("mpp-y"),
        objective_power=number("objective-power"),
        bounds=bounds if bounds[0] < bounds[2] and bounds[1] < bounds[3] else None,
        icc_profile=slide.color_profile.tobytes() if slide.color_profile else None,
    )
