"""Making a good slide's picture faint or inked."""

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
