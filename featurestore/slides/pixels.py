"""Pictures as arrays."""

import cv2
import numpy as np
from numpy.typing import NDArray

Image = NDArray[np.uint8]
"""Rows × columns × RGB."""
Box = tuple[int, int, int, int]
"""Left, top, right and bottom."""

WHITE = 255


def resize(image: Image, width_px: int, height_px: int) -> Image:
    """By area averaging."""
    if image.shape[:2] == (height_px, width_px):
        return image
    return np.asarray(cv2.resize(image, (width_px, height_px), interpolation=cv2.INTER_AREA), np.uint8)


def on_white(image: NDArray[np.uint8]) -> Image:
    """RGB from RGB or RGBA. Dropping the alpha would turn what was never scanned black."""
    if image.shape[2] == 3:
        return image
    colours = np.asarray(cv2.cvtColor(image, cv2.COLOR_RGBA2RGB), np.uint8)
    alpha = cv2.extractChannel(image, 3)
    if alpha.min() == 255:
        return colours
    opacity = cv2.cvtColor(alpha, cv2.COLOR_GRAY2RGB)
    return WHITE - np.asarray(cv2.multiply(WHITE - colours, opacity, scale=1 / 255), np.uint8)


def sharpness(image: Image) -> float:
    """From 0 to 1: the share of the steps between neighbours that blurring removes, whatever the contrast."""
    green = cv2.extractChannel(image, 1)
    before, after = (
        cv2.norm(plane[1:], plane[:-1]) + cv2.norm(plane[:, 1:], plane[:, :-1])
        for plane in (green, cv2.blur(green, (5, 5)))
    )
    return max(0.0, 1 - after / before) if before else 0.0
