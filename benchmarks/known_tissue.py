"""A section whose tissue is known, and what can happen to its picture."""

import cv2
import numpy as np
from skimage.color import hed2rgb, rgb2hed

from compose import Palette
from featurestore.tissue.masks import TissueMask
from featurestore.tissue.rule import find_tissue
from spoiling import faded


def known_section():
    """At 8 µm a pixel, with its truth: a resection, a needle core and microarray spots."""
    palette, layout = Palette(20), np.zeros((128, 160), np.uint8)
    cv2.ellipse(layout, (52, 60), (40, 48), 20, 0, 360, 1, -1)
    cv2.line(layout, (105, 10), (150, 60), 1, 6)
    for centre in [(u, v) for u in (115, 130, 145) for v in (85, 100, 115)]:
        cv2.circle(layout, centre, 4, 1, -1)
    tiles = layout * np.random.default_rng(0).integers(1, len(palette.tiles), layout.shape)
    return palette.shrunk(16)[tiles].swapaxes(1, 2).reshape(128 * 9, 160 * 9, 3), np.kron(
        layout, np.ones((9, 9))
    ) > 0


def patch_iou(image, truth):
    found, true = (
        set(map(tuple, TissueMask(pixels, 20).keys(20).tolist()))
        for pixels in (find_tissue(image), truth * np.uint8(255))
    )
    return len(found & true) / len(found | true)


def padded(image):
    image = image.copy()
    image[:, :90] = image[-70:] = 0
    return image


def shadowed(image):
    shade = 1 - np.exp(-np.arange(image.shape[0]) / 60)[:, None, None] * (0.45, 0.47, 0.53)
    image = (image * shade).astype(np.uint8)
    return cv2.rectangle(image, (25, 25), (image.shape[1] - 25, image.shape[0] - 25), (70, 70, 75), 3)


def as_ihc(image):
    """Haematoxylin as the counterstain, and DAB where there was eosin."""
    return (255 * hed2rgb(rgb2hed(image)[..., [0, 2, 1]] * (0.5, 0, 1))).astype(np.uint8)


CHANGES = {
    "clean": np.copy,
    "a quarter of the stain": lambda image: faded(image, 0.25),
    "overstained": lambda image: faded(image, 1.5),
    "black padding": padded,
    "shadow and coverslip": shadowed,
    "IHC": as_ihc,
    "yellowed glass": lambda image: (image * (1, 0.97, 0.88)).astype(np.uint8),
    "blur": lambda image: cv2.GaussianBlur(image, (0, 0), 1),
    "pale beside dark": lambda image: np.hstack([image[:, :880], faded(image[:, 880:], 0.2)]),
}
