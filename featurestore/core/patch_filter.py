"""Choosing patches by their stored measures."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .errors import UsageError
from .options import option

if TYPE_CHECKING:
    from numpy.typing import NDArray


@dataclass(frozen=True)
class PatchFilter:
    """Which patches to read. Each measure runs from 0 to 1, and one that is unknown passes."""

    min_tissue: float = option(0.0, "Only patches with at least this share of tissue.")
    max_ink: float = option(1.0, "Only patches with at most this share of ink.")
    min_sharpness: float = option(0.0, "Only patches this sharp; under 0.2 is blurred.")

    def __post_init__(self) -> None:
        if not all(0 <= bound <= 1 for bound in vars(self).values()):
            raise UsageError("--min-tissue, --max-ink and --min-sharpness run from 0 to 1.")

    def joined(self, other: "PatchFilter") -> "PatchFilter":
        """The filter that keeps only what both keep."""
        return PatchFilter(
            max(self.min_tissue, other.min_tissue),
            min(self.max_ink, other.max_ink),
            max(self.min_sharpness, other.min_sharpness),
        )

    def keeps(self, tissue: "NDArray[Any]", ink: "NDArray[Any]", sharpness: "NDArray[Any]") -> "NDArray[Any]":
        return ~((tissue < self.min_tissue) | (ink > self.max_ink) | (sharpness < self.min_sharpness))
