"""Choosing a slide's µm per pixel, and from that its grid."""

from dataclasses import dataclass

from ..core.errors import SlideError, UsageError
from ..core.grid import MPP_AT_1X, SlideGrid, check_mpp, is_plausible_mpp, pixel_scale
from ..core.recipe import Recipe
from .scans import Scan

MAX_AREA_MM2 = 8000
MAX_BASE_PATCHES = 4_000_000
_MAX_ANISOTROPY = 0.01


@dataclass(frozen=True)
class Scale:
    """`mpp_y` is None for square pixels. The source is `header`, `objective` or `user`."""

    mpp: float
    source: str
    mpp_y: float | None = None

    def grid(self, width_px: int, height_px: int, recipe: Recipe) -> SlideGrid:
        size_px, base, tolerance = recipe.patch_size_px, recipe.base_magnification, recipe.scale_tolerance
        assert size_px and base and tolerance is not None
        mpp_y = self.mpp_y or self.mpp
        # The coarser axis keeps its pixels, and the finer is shrunk to match.
        coarser = max(self.mpp, mpp_y)
        footprint_px = size_px * pixel_scale(coarser, base, tolerance) * (coarser / self.mpp)
        grid = SlideGrid(width_px, height_px, size_px, base, footprint_px, self.mpp / mpp_y)
        area_mm2, (rows, columns) = width_px * height_px * self.mpp * mpp_y / 1e6, grid.shape(base)
        if area_mm2 > MAX_AREA_MM2 or rows * columns > MAX_BASE_PATCHES:
            raise SlideError(
                f"{width_px} × {height_px} pixels at {self.mpp:g} µm make {area_mm2:,.0f} mm² and "
                f"{rows * columns:,} patches, above the limit of {MAX_AREA_MM2:,} mm² or "
                f"{MAX_BASE_PATCHES:,}. If the scale is wrong, give --mpp with --force-mpp."
            )
        return grid


@dataclass(frozen=True)
class ScaleOption:
    """A user's µm per pixel: for slides that state no scale, or with `force` for all."""

    mpp: float | None = None
    force: bool = False

    def __post_init__(self) -> None:
        if self.force and self.mpp is None:
            raise UsageError("--force-mpp needs --mpp.")
        check_mpp(self.mpp)

    def choose(self, scan: Scan) -> Scale:
        if self.force and self.mpp:
            return Scale(self.mpp, "user")
        across, down = scan.mpp_x, scan.mpp_y or scan.mpp_x
        if across and down and is_plausible_mpp(across) and is_plausible_mpp(down):
            return Scale(across, "header", down if abs(down / across - 1) > _MAX_ANISOTROPY else None)
        if scan.objective_power and is_plausible_mpp(MPP_AT_1X / scan.objective_power):
            return Scale(MPP_AT_1X / scan.objective_power, "objective")
        if self.mpp:
            return Scale(self.mpp, "user")
        wrong = down if across and is_plausible_mpp(across) else across
        stated = f"an implausible {wrong:.4g} µm per pixel" if wrong else "no µm per pixel"
        raise SlideError(
            f"It states {stated} and no usable objective power. Give its scale with --mpp "
            "(about 0.25 for a 40× scan, 0.5 for 20×), or in a --slide-table."
        )
