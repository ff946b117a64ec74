"""An open slide with its scale, grid and tissue."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from ..core.grid import SlideGrid
from ..core.recipe import Recipe
from ..core.schema import SlideRecord
from ..slides.scale import Scale, ScaleOption
from ..slides.slide import Slide
from ..system.threads import Threads
from .masks import MIN_TISSUE, TissueMask
from .overview import make_thumbnail, read_overview
from .rule import TISSUE_RULE
from .user_masks import UserMasks


@dataclass(frozen=True)
class MappedSlide:
    slide: Slide
    scale: Scale
    grid: SlideGrid
    mask: TissueMask
    thumbnail: bytes | None

    @classmethod
    def find(cls, slide: Slide, recipe: Recipe, scale: Scale, given: UserMasks, threads: Threads) -> Self:
        grid = scale.grid(slide.width_px, slide.height_px, recipe)
        overview = read_overview(slide, grid, threads)
        mask = TissueMask.find(overview, slide, grid, given)
        return cls(slide, scale, grid, mask, make_thumbnail(overview, slide, grid))

    @classmethod
    def restore(cls, slide: Slide, recipe: Recipe, record: SlideRecord) -> Self:
        """The stored scale and mask keep new levels nested with the old."""
        assert record.mpp and record.mpp_source and record.mask
        scale = Scale(record.mpp, record.mpp_source, record.mpp_y)
        grid = scale.grid(slide.width_px, slide.height_px, recipe)
        mask = TissueMask.from_png(record.mask, grid, record.min_tissue or MIN_TISSUE)
        return cls(slide, scale, grid, mask, record.thumbnail)

    @property
    def has_tissue(self) -> bool:
        return len(self.mask.keys(self.grid.base_magnification)) > 0

    def described(self, record: SlideRecord) -> SlideRecord:
        """Only numbers and fixed words are taken from the header, whose free text can name a patient."""
        scan = self.slide.scan
        return replace(
            record,
            width_px=self.grid.width_px,
            height_px=self.grid.height_px,
            bounds_px=list(scan.bounds or ()),
            mpp=self.scale.mpp,
            mpp_y=self.scale.mpp_y,
            mpp_source=self.scale.source,
            header_mpp=_finite(scan.mpp_x),
            objective_power=_finite(scan.objective_power),
            base_footprint_px=self.grid.base_footprint_px,
            vendor=scan.vendor,
            reader=scan.reader,
            thumbnail=self.thumbnail,
            mask=self.mask.png,
            tissue_rule=TISSUE_RULE,
            min_tissue=self.mask.min_tissue,
        )


@contextmanager
def map_slide(
    path: Path, recipe: Recipe, option: ScaleOption, threads: Threads, given: UserMasks | None = None
) -> Iterator[MappedSlide]:
    with Slide(path, recipe.icc) as slide:
        yield MappedSlide.find(slide, recipe, option.choose(slide.scan), given or UserMasks(), threads)


def _finite(number: float | None) -> float | None:
    return number if number is not None and abs(number) < float("inf") else None
