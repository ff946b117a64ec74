"""The nested patch grid: levels, keys and their order."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .errors import UsageError

Keys = NDArray[np.int64]
"""Rows of (u, v): column and row, counted from the slide's origin."""

DEFAULT_MAGNIFICATIONS = (0.625, 1.25, 2.5, 5.0, 10.0, 20.0)
MAGNIFICATION_RANGE = (0.1, 160.0)
MPP_AT_1X = 10.0
UNKNOWN_MAGNIFICATION = 0.0
PLAUSIBLE_MPP = (0.05, 8.0)
SCALE_TOLERANCE = 0.1
MAX_INDEX = 2**31 - 1

_CHILD_OFFSETS = np.array([[0, 0], [1, 0], [0, 1], [1, 1]])
_BIT_MASKS = (
    (16, 0x0000FFFF0000FFFF), (8, 0x00FF00FF00FF00FF), (4, 0x0F0F0F0F0F0F0F0F),
    (2, 0x3333333333333333), (1, 0x5555555555555555),
)  # fmt: skip


def as_keys(uv: ArrayLike) -> Keys:
    """A caller's (u, v) pairs as an (n, 2) array."""
    keys = np.asarray(uv)
    if keys.size == 0:
        return np.empty((0, 2), np.int64)
    whole = keys.dtype.kind in "iu" or (keys.dtype.kind == "f" and np.all(keys % 1 == 0))
    if keys.ndim != 2 or keys.shape[1] != 2 or not whole:
        raise UsageError("uv must be pairs of whole numbers, such as [(3, 4), (3, 5)].")
    return keys.astype(np.int64, copy=False)


def z_order(uv: Keys) -> NDArray[np.int64]:
    """Each key's place on the Z-order curve, or -1 off the grid. A parent's is its child's >> 2."""
    bits = uv.astype(np.int64)
    outside = (bits < 0) | (bits > MAX_INDEX)
    for shift, mask in _BIT_MASKS:
        bits |= bits << shift
        bits &= mask
    return np.where(outside[:, 0] | outside[:, 1], -1, bits[:, 0] | bits[:, 1] << 1)


def z_sorted(uv: Keys) -> Keys:
    """The distinct keys, in Z-order."""
    return uv[np.unique(z_order(uv), return_index=True)[1]]


def child_keys(uv: Keys, generations: int = 1) -> Keys:
    """The 4**generations keys under each key: parent by parent, each block in Z-order."""
    for _ in range(generations):
        uv = (2 * uv[:, None] + _CHILD_OFFSETS).reshape(-1, 2)
    return uv


def octaves(coarse: float, fine: float) -> int:
    """How many doublings lead from one magnification to another."""
    return round(math.log2(fine / coarse))


def base_magnification(magnifications: Iterable[float]) -> float:
    """The level nearest 20× that is a power of two from all of these. Tissue is judged at it."""
    levels = sorted(magnifications)
    low, high = MAGNIFICATION_RANGE
    if not levels or not all(low <= level <= high for level in levels):
        raise UsageError(f"Magnifications must lie between {low:g} and {high:g}, as in 5,10,20.")
    bases = {level * 2.0 ** octaves(level, 20) for level in levels}
    if len(bases) > 1:
        raise UsageError(f"Levels must be powers of two apart, as in 5,10,20; got {format_levels(levels)}.")
    return bases.pop()


def format_levels(magnifications: Iterable[float]) -> str:
    return ", ".join(f"{level:g}×" if level else "an unknown level" for level in magnifications) or "none"


def is_plausible_mpp(mpp: float) -> bool:
    return PLAUSIBLE_MPP[0] <= mpp <= PLAUSIBLE_MPP[1]


def check_mpp(mpp: float | None) -> None:
    if mpp is not None and not is_plausible_mpp(mpp):
        low, high = PLAUSIBLE_MPP
        raise UsageError(f"--mpp is µm per pixel, from {low:g} to {high:g}: 0.25 at 40×, 0.5 at 20×.")


def pixel_scale(mpp: float, magnification: float, tolerance: float) -> float:
    """Level-0 pixels per patch pixel: a power of two if the scan is within `tolerance` of one."""
    exact = MPP_AT_1X / magnification / mpp
    native = 2.0 ** round(math.log2(exact))
    return native if abs(native / exact - 1) <= tolerance + 1e-9 else exact


@dataclass(frozen=True)
class SlideGrid:
    """Where a slide's patches lie, in level-0 pixels. `aspect` is a patch's height over its width."""

    width_px: int
    height_px: int
    patch_size_px: int
    base_magnification: float
    base_footprint_px: float
    aspect: float = 1.0

    def footprint_px(self, magnification: float) -> float:
        """The width of one patch."""
        return self.base_footprint_px * self.base_magnification / magnification

    def downsample(self, magnification: float) -> float:
        """Level-0 pixels to a patch's pixel, along the axis that has fewer."""
        return self.footprint_px(magnification) * min(1, self.aspect) / self.patch_size_px

    def has_level(self, magnification: float) -> bool:
        """Whether the scan is fine enough: pixels are never enlarged."""
        return self.downsample(magnification) >= 1 - 1e-9

    def shape(self, magnification: float) -> tuple[int, int]:
        """The rows and columns of patches that cover the scan."""
        side = self.footprint_px(magnification)
        return math.ceil(self.height_px / side / self.aspect), math.ceil(self.width_px / side)

    def corners_px(self, magnifications: NDArray[np.float64], uv: Keys) -> NDArray[np.int64]:
        """The top-left corner of each patch."""
        return np.rint(uv * (1, self.aspect) * self.footprint_px(1) / magnifications[:, None]).astype(
            np.int64
        )
