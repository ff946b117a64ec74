"""Drawing on a slide's thumbnail, in the slide's own pixels."""

from typing import Any

import cv2
import numpy as np
import simplejpeg
from numpy.typing import NDArray

from ..core.schema import SlideRecord

Picture = NDArray[np.uint8]


class SlideCanvas:
    """The scanned area, `side_px` along its longer side.

    A slide without a thumbnail is white up to `reach`.
    """

    def __init__(self, record: SlideRecord, side_px: int, reach: tuple[float, float] = (1, 1)) -> None:
        box = np.array(
            record.bounds_px or (0, 0, record.width_px or reach[0], record.height_px or reach[1]), float
        )
        self._record, self._corner, extent = record, box[:2], box[2:] - box[:2]
        physical = extent / (1, record.aspect)
        width, height = np.rint(physical * side_px / physical.max()).clip(1).astype(int).tolist()
        self._scale = (width, height) / extent
        self.picture: Picture = np.full((height, width, 3), 255, np.uint8)
        if record.thumbnail:
            stored = simplejpeg.decode_jpeg(record.thumbnail, min_width=width, min_height=height)
            cv2.resize(stored, (width, height), self.picture, interpolation=cv2.INTER_AREA)

    def box(self, xy: NDArray[Any], size: NDArray[Any]) -> NDArray[np.int64]:
        """Rows of left, top, right and bottom on the picture, at least a pixel each way."""
        starts, ends = (
            np.rint((corner - self._corner) * self._scale).astype(np.int64) for corner in (xy, xy + size)
        )
        return np.hstack([starts.clip(0), np.maximum(ends, starts + 1).clip(0)])

    def paint(self, layer: NDArray[Any], xy: NDArray[Any], size: NDArray[Any], values: NDArray[Any]) -> None:
        """Fill patches on an array of the picture's size."""
        for (left, top, right, bottom), value in zip(self.box(xy, size).tolist(), values, strict=True):
            layer[top:bottom, left:right] = value

    def greyed(self) -> Picture:
        return np.asarray(
            cv2.cvtColor(cv2.cvtColor(self.picture, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB), np.uint8
        )

    def fitted_mask(self, mask: Picture, px_per_patch: int) -> Picture:
        """The stored mask at the picture's size."""
        across = (self._record.base_footprint_px or 1) / px_per_patch
        scale = self._scale * across * (1, self._record.aspect)
        affine = np.column_stack([np.diag(scale), (scale - 1) / 2 - self._corner * self._scale])
        return np.asarray(
            cv2.warpAffine(mask, affine, self.picture.shape[1::-1], flags=cv2.INTER_NEAREST), np.uint8
        )
