"""Augmented views of a patch, which depend on its key and the view's number alone."""

import cv2
import numpy as np

from ..slides.patches import Patch
from ..slides.pixels import Image

# Stored in the recipe. Any change to what `augmented` returns needs a new name.
VIEW_RULE = "jitter-dihedral-1"
MAX_VIEWS = 16

_MAX_BRIGHTNESS, _MAX_CONTRAST, _MAX_SATURATION, _MAX_HUE_TURNS = 0.15, 0.2, 0.2, 0.04
_TO_GREY = np.tile([0.299, 0.587, 0.114], (3, 1))


def augmented(patch: Patch, view: int) -> Image:
    """Jittered in brightness, contrast, saturation and hue, turned by right angles, and perhaps mirrored."""
    assert patch.pixels is not None
    # Unlike a Generator's, a SeedSequence's numbers are the same in every NumPy release.
    seed = np.random.SeedSequence([view, round(1000 * patch.magnification), patch.u, patch.v])
    *draws, pose = seed.generate_state(5).tolist()
    brightness, contrast, saturation, hue = np.array(draws) / 2**31 - 1
    turn_about_grey = cv2.Rodrigues(np.full(3, 2 * np.pi * _MAX_HUE_TURNS * hue / 3**0.5))[0]
    mixing = turn_about_grey @ (_TO_GREY + (1 + _MAX_SATURATION * saturation) * (np.eye(3) - _TO_GREY))
    mean_grey = _TO_GREY @ np.array(cv2.mean(patch.pixels)[:3])
    affine = np.column_stack([(1 + _MAX_CONTRAST * contrast) * mixing, -_MAX_CONTRAST * contrast * mean_grey])
    image = cv2.transform(patch.pixels, (1 + _MAX_BRIGHTNESS * brightness) * affine)
    image = cv2.transpose(image) if pose & 4 else image
    return np.asarray(cv2.flip(image, pose % 4 - 2) if pose % 4 else image, np.uint8)
