"""Making a good slide's picture faint, inked or otherwise stained."""

import cv2
import numpy as np

PENS = {
    "blue": (30, 60, 175),
    "green": (30, 140, 105),
    "black": (28, 24, 30),
    "red": (205, 20, 35),
    "violet": (105, 25, 165),
    "orange": (245, 125, 20),
}
_HAEMATOXYLIN, _FUCHSIN = (0.65, 0.70, 0.29), (0.10, 0.74, 0.67)
# The optical densities of two dyes, in red, green and blue.
STAINS = {
    "H&E": (_HAEMATOXYLIN, (0.07, 0.99, 0.11)),
    "blue trichrome": (_FUCHSIN, (0.80, 0.59, 0.11)),
    "green trichrome": (_FUCHSIN, (0.85, 0.35, 0.40)),
    "blue collagen": (_HAEMATOXYLIN, (0.85, 0.51, 0.11)),
    "Alcian blue": ((0.21, 0.85, 0.48), (0.87, 0.46, 0.16)),
    "toluidine blue": ((0.75, 0.63, 0.20), (0.80, 0.55, 0.20)),
    "Sirius red": ((0.10, 0.25, 0.96), (0.12, 0.80, 0.59)),
    "silver": ((0.56, 0.58, 0.59), (0.52, 0.60, 0.60)),
}
_GLASS = 243


def faded(image, stain):
    """With this share of the optical density."""
    return cv2.LUT(image, np.rint(_GLASS * (np.arange(256) / _GLASS) ** stain).clip(0, 255).astype(np.uint8))


def inked(image, colour, width_px, seed, strokes=2, opacity=0.85):
    """A ring and straight strokes, soft at their edges. Also returns where the ink is."""
    rng, size = np.random.default_rng(seed), np.array(image.shape[1::-1])
    cover = np.zeros(image.shape[:2], np.float32)
    cv2.ellipse(cover, (size * rng.uniform(0.4, 0.6, 2)).astype(int), size // 3, 0, 0, 360, 1, width_px)
    for start, end in (rng.random((strokes, 2, 2)) * size).astype(int).tolist():
        cv2.line(cover, start, end, 1, width_px)
    alpha = opacity * cv2.blur(cover, (1 + width_px // 8,) * 2)
    return cv2.blendLinear(np.full_like(image, colour), image, alpha, 1 - alpha), cover > 0.5


def restained(image, name):
    """An H&E picture with other dyes in the places of haematoxylin and eosin, each as dense as before."""
    densities = -np.log(np.clip(image / _GLASS, 0.01, 1))
    amounts = (densities @ np.linalg.pinv(_unit(STAINS["H&E"]))).clip(0)
    return np.rint(_GLASS * np.exp(-amounts @ _unit(STAINS[name]))).astype(np.uint8)


def _unit(dyes):
    return dyes / np.linalg.norm(dyes, axis=1, keepdims=True)
