"""What every reader makes of a slide file, and the limits that they share."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ..core.errors import SlideError
from .pixels import WHITE, Box, Image, on_white

MAX_SIDE_PX = 1_000_000
# An image without tiles is held in memory.
MAX_FLAT_PX = 400_000_000


class Level(Protocol):
    """One stored size of a slide. Safe in threads."""

    size: tuple[int, int]
    reductions: tuple[int, ...]

    def read(self, box: Box, reduction: int = 1) -> Image:
        """A box of the level shrunk `reduction` times, in shrunken pixels. White beyond the scan."""


@dataclass(frozen=True)
class Scan:
    """Levels come finest first. `bounds` is the part that was scanned, where that is not all."""

    vendor: str
    reader: str
    levels: list[Level]
    mpp_x: float | None = None
    mpp_y: float | None = None
    objective_power: float | None = None
    bounds: Box | None = None
    icc_profile: bytes | None = None


class FlatLevel:
    reductions: tuple[int, ...] = (1,)

    def __init__(self, pixels: Image) -> None:
        self._pixels, self.size = pixels, (pixels.shape[1], pixels.shape[0])

    def read(self, box: Box, reduction: int = 1) -> Image:
        left, top, right, bottom = box
        image = np.full((bottom - top, right - left, 3), WHITE, np.uint8)
        if (inside := self._pixels[top:bottom, left:right]).size:
            image[: inside.shape[0], : inside.shape[1]] = on_white(inside)
        return image


def check_size(width_px: int, height_px: int, is_flat: bool = False) -> None:
    declared = f"It declares {width_px:,} × {height_px:,} pixels"
    if not (0 < width_px <= MAX_SIDE_PX and 0 < height_px <= MAX_SIDE_PX):
        raise SlideError(f"{declared}; the limit is {MAX_SIDE_PX:,} a side. Its header may be damaged.")
    if is_flat and width_px * height_px > MAX_FLAT_PX:
        raise SlideError(
            f"{declared} without tiles; the limit is {MAX_FLAT_PX // 10**6} megapixels. Save it as a "
            "tiled TIFF."
        )


def check_colours(bits: int, channels: int) -> None:
    if bits != 8 or channels not in (3, 4):
        kind = "greyscale" if channels == 1 else "colour" if channels in (3, 4) else f"{channels}-channel"
        raise SlideError(
            f"It is a {bits}-bit {kind} image, as fluorescence scans and masks are. Only 8-bit RGB "
            "brightfield slides can be embedded."
        )
