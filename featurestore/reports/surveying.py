"""Measuring and drawing one slide, from the store alone."""

from dataclasses import dataclass, field, replace
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from ..analysis.summaries import mean_feature
from ..core.schema import MASK_INK, MASK_PX_PER_PATCH, MASK_TISSUE, SlideRecord
from ..store.snapshot import Snapshot
from .canvas import Picture, SlideCanvas
from .pages import Page

BLURRED_BELOW = 0.2
_PICTURE_PX, _SIGNATURE_PX = 512, 64
_MAX_PAINTED_PATCHES, _MAX_FITTED_PATCHES = 2500, 128
_OUTLINE_COLOURS = {MASK_TISSUE: (0, 150, 70), MASK_INK: (255, 140, 0)}


@dataclass
class Survey:
    """Pictures are addresses on the page. `signature` is a tiny grey thumbnail, by which copies are known."""

    record: SlideRecord
    tissue_mm2: float | None = None
    ink_share: float | None = None
    sharpness: float | None = None
    blurred_share: float | None = None
    mean: NDArray[np.float32] | None = None
    signature: NDArray[Any] | None = None
    picture: str | None = None
    features_picture: str | None = None
    findings: list[tuple[float, str]] = field(default_factory=list)

    @property
    def suspicion(self) -> float:
        """The gravest finding, and a little for each other one."""
        weights = [weight for weight, _ in self.findings]
        return 0.8 * max(weights, default=0) + 0.2 * sum(weights)


def survey_slide(store: Snapshot, record: SlideRecord, level: float | None, page: Page) -> Survey:
    """`level` is where the cohort's slides are compared."""
    survey = Survey(replace(record, thumbnail=None, mask=None))
    canvas = SlideCanvas(record, _PICTURE_PX) if record.thumbnail else None
    if canvas and record.mask and record.mpp and record.base_footprint_px:
        mask = np.asarray(cv2.imdecode(np.frombuffer(record.mask, np.uint8), cv2.IMREAD_GRAYSCALE), np.uint8)
        tissue, ink = (int(np.count_nonzero(mask == kind)) for kind in (MASK_TISSUE, MASK_INK))
        survey.tissue_mm2 = tissue * (record.base_footprint_px * record.mpp / MASK_PX_PER_PATCH / 1000) ** 2
        survey.ink_share = ink / max(1, tissue + ink)
        survey.signature = cv2.resize(
            canvas.picture[..., 1], (_SIGNATURE_PX,) * 2, interpolation=cv2.INTER_AREA
        ).ravel()
        survey.picture = page.add_picture(_outlined(canvas, mask))
    if record.slide in store.placements and level is not None and (levels := store.rows.levels(record.slide)):
        survey.mean = mean_feature(store, record.slide, level)
        tissue_shares, _, sharpness = levels.get(level, levels[max(levels)]).measures.T
        # A patch that is mostly glass says little about focus.
        if len(known := sharpness[(tissue_shares >= np.median(tissue_shares)) & np.isfinite(sharpness)]):
            survey.sharpness = float(np.median(known))
            survey.blurred_share = float(np.mean(known < BLURRED_BELOW))
        if store.recipe.coordinates != "none":
            survey.features_picture = page.add_picture(_features_picture(store, record, canvas))
    return survey


def principal_components(rows: NDArray[Any], fitted: NDArray[Any], count: int, limit: int) -> NDArray[Any]:
    """Each row's first scores, on the axes of at most `limit` of `fitted`. Signs are fixed by the skew."""
    sample = fitted[:: -(-len(fitted) // limit)]
    centred = sample - (centre := sample.mean(0))
    axes = np.linalg.eigh(centred @ centred.T)[1][:, ::-1][:, :count].T @ centred
    axes /= np.linalg.norm(axes, axis=1, keepdims=True).clip(1e-12)
    scores = rows @ axes.T - centre @ axes.T
    return np.pad(scores * np.where((scores**3).sum(0) < 0, -1, 1), [(0, 0), (0, count - len(axes))])


def _outlined(canvas: SlideCanvas, mask: Picture) -> Picture:
    picture, fitted = canvas.picture.copy(), canvas.fitted_mask(mask, MASK_PX_PER_PATCH)
    for kind, colour in _OUTLINE_COLOURS.items():
        contours, _ = cv2.findContours(
            (fitted == kind).view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE
        )
        cv2.drawContours(picture, [each for each in contours if len(each) > 3], -1, colour, 2)
    return picture


def _features_picture(store: Snapshot, record: SlideRecord, canvas: SlideCanvas | None) -> Picture:
    """At the finest level that has few enough patches, or else with one patch for each block of them."""
    levels = store.rows.levels(record.slide)
    level = max(
        (m for m, index in levels.items() if len(index.rows) <= _MAX_PAINTED_PATCHES), default=min(levels)
    )
    index, halvings = levels[level], 0
    while len(firsts := np.unique(index.codes >> 2 * halvings, return_index=True)[1]) > _MAX_PAINTED_PATCHES:
        halvings += 1
    features = store.rows.features([(record.slide, index.rows[firsts], 0)])
    # OpenCV widens half precision ten times as fast as NumPy.
    features = cv2.multiply(features, np.float64(1), dtype=cv2.CV_32F)
    scores = principal_components(features, features, 3, _MAX_FITTED_PATCHES)
    low, high = np.quantile(scores, [0.02, 0.98], axis=0)
    colours = (30 + 210 * ((scores - low) / (high - low).clip(1e-12)).clip(0, 1)).astype(np.uint8)
    size = np.full(2, 2.0**halvings)
    if canvas:
        size *= store.extent_px(record.slide, level)
    xy = (index.uvxy[firsts, :2] >> halvings) * size
    canvas = canvas or SlideCanvas(
        SlideRecord(slide="", feature_set="", status="done"), _PICTURE_PX, xy.max(0) + size
    )
    picture = np.full_like(canvas.picture, 255)
    canvas.paint(picture, xy, size, colours)
    return picture
