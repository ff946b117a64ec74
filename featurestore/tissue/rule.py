"""Telling tissue from glass, ink and shadow, in a picture of about 8 µm a pixel.

Stain is colour that glass lacks, or fine texture. Ink is a colour that stain seldom has, and it lies on the
coverslip, out of focus, so it is smooth. No threshold is fitted, so dark tissue cannot hide pale.
"""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from ..core.errors import SlideError
from ..core.schema import MASK_INK, MASK_TISSUE
from ..slides.pixels import Image

# Stored in the recipe. Any change to what `find_tissue` returns needs a new name.
TISSUE_RULE = "stain-texture-1"

Plane = NDArray[Any]
Area = NDArray[np.bool_]

# Colours and textures are in 255ths, after the glass has been made white.
_MIN_CHROMA, _MIN_PINKNESS, _MIN_TEXTURED_PINKNESS = 14, 7, 3
_MIN_TEXTURE, _MIN_TEXTURED_DARKNESS = 2, 10
# Dense stain has a texture of 6 to 16, and ink over tissue up to about 6.
_MAX_INK_TEXTURE, _MAX_DARK_INK_TEXTURE, _MAX_STROKE_TEXTURE = 7.0, 5.0, 2.5
# Area over the square of the half-width: about 3 for a disc, and 4 times length over width for a stroke.
_MIN_STROKE_ELONGATION = 16
_MIN_INK_PX, _MIN_STAINED_PX, _MIN_FAINT_PX, _MAX_HOLE_PX = 40, 64, 1024, 256
_INK_FRINGE_PX, _MAX_STREAK_PX, _MIN_SMOOTH_INK_PX = 12, 2000, 11
_MIN_STAIN_SHARE = 0.1
_SAMPLED_PX = 1 << 16


def find_tissue(image: Image) -> NDArray[np.uint8]:
    """MASK_GLASS, MASK_INK or MASK_TISSUE for each pixel."""
    step = max(1, round((image.size / 3 / _SAMPLED_PX) ** 0.5))
    _require_brightfield(image[::step, ::step])
    texture = _texture(cv2.extractChannel(image, 1))
    glass = _glass_colour(image[::step, ::step], texture[::step, ::step])
    red, green, blue = cv2.split(cv2.blur(cv2.transform(image, np.diag(255 / glass)), (3, 3)))
    brightest, darkest = cv2.max(cv2.max(red, green), blue), cv2.min(cv2.min(red, green), blue)
    chroma, darkness = brightest - darkest, 255 - darkest
    pinkness = cv2.subtract(cv2.addWeighted(red, 0.5, blue, 0.5, 0), green)

    # Shadows and thin ink have a tint too, but a slight one for their darkness.
    is_pink = (pinkness >= _MIN_PINKNESS) & (pinkness >= darkness // 6)
    is_coloured = (chroma >= _MIN_CHROMA) & (chroma >= darkness // 5 * 2)
    is_faint = (texture > 0) & (pinkness >= _MIN_TEXTURED_PINKNESS) & (pinkness >= darkness // 5)
    is_faint = _opened(is_faint, 5)
    is_textured = _opened((texture >= _MIN_TEXTURE) & (darkness >= _MIN_TEXTURED_DARKNESS), 9)

    ink, padding = _find_ink(red, green, blue, brightest, darkest, texture)
    tissue = is_pink | is_coloured | is_faint | is_textured
    if ink.any() or padding.any():
        fringe = _grown(ink | padding, _INK_FRINGE_PX)
        tissue &= ~_grown(ink | padding, 2) & (~fringe | is_pink | is_faint | (texture > _MIN_TEXTURE))
        tissue &= ~fringe | _opened(tissue, 7)
    tissue = _without_specks(tissue, is_coloured | (is_pink & (pinkness >= _MIN_CHROMA)))
    # Fat cells and small lumina are tissue, though they hold no stain.
    tissue |= _smaller_than(~tissue, min(_MAX_HOLE_PX, tissue.size // 16)) & ~ink
    return np.asarray(tissue.view(np.uint8) * np.uint8(MASK_TISSUE) | ink.view(np.uint8) * np.uint8(MASK_INK))


def _require_brightfield(sample: Image) -> None:
    """Black padding is dark too, but what lies beside it is pale."""
    brightest, darkest = sample.max(2), sample.min(2)
    lit = darkest[(brightest > 8) & (darkest < 250)]
    if len(lit) and np.mean(darkest < 25) > 0.25 and np.quantile(lit, 0.8) < 60:
        raise SlideError(
            "It looks like a fluorescence scan: light on a dark ground. Only brightfield can be embedded."
        )


def _texture(plane: Plane) -> Plane:
    """How far pixels typically stand out from their neighbours. Medians leave edges and lines out of it."""
    return cv2.medianBlur(cv2.absdiff(plane, cv2.medianBlur(plane, 5)), 5)


def _glass_colour(sample: Image, texture: Plane) -> NDArray[np.float64]:
    """The typical pale, smooth pixel. A pink tint is more likely stain, so less of it is allowed."""
    colours = sample[texture == 0].astype(np.int16)
    pinkness = (colours[:, 0] + colours[:, 2]) / 2 - colours[:, 1]
    pale = colours[(colours.min(1) > 170) & (np.ptp(colours, axis=1) <= 35) & (pinkness <= 10)]
    # Pure white is often only where nothing was scanned.
    scanned = pale[pale.min(1) < 254]
    chosen = scanned if len(scanned) > len(pale) / 5 else pale
    if len(chosen) < texture.size / 100:
        return np.full(3, 245.0)
    return np.asarray(np.median(chosen[chosen.sum(1) >= np.median(chosen.sum(1))], axis=0), float)


def _find_ink(
    red: Plane, green: Plane, blue: Plane, brightest: Plane, darkest: Plane, texture: Plane
) -> tuple[Area, Area]:
    """Pen marks, and opaque black padding."""
    red_over_green, green_over_red = cv2.subtract(red, green), cv2.subtract(green, red)
    chroma = brightest - darkest
    is_blue = (cv2.subtract(blue, red) > 70) & (green_over_red > 0)
    is_green = (green_over_red > 14) & (cv2.subtract(blue, green) < 25)
    is_reddish = (red_over_green > 90) & (cv2.subtract(blue, green) < red_over_green // 3)
    is_yellow = (cv2.subtract(green, blue) > 80) & (red > 200)
    # The darkest stain is still brown or purple.
    is_neutral = (cv2.subtract(red, blue) <= 25) & (chroma <= brightest // 2 + 2)
    is_black = (brightest < 30) | ((brightest < 70) & is_neutral)
    is_dark = (brightest < 115) & (chroma < 42) & is_neutral
    is_grey = (brightest < 190) & (chroma < 24)

    ink = _regions(is_blue | is_green | is_yellow, texture, _MAX_INK_TEXTURE)
    # A thin or streaked line is mostly edge, which adds texture.
    ink |= _regions(is_blue | is_green, texture, 2 * _MAX_INK_TEXTURE, max_px=_MAX_STREAK_PX)
    ink |= _opened(is_blue & (cv2.subtract(blue, red) > 120), 3)
    is_tinted = green_over_red > 8
    if ink.any() and _is_common_stain(is_tinted & (chroma > 30), darkest, texture, ink):
        # As in a trichrome. Colour then proves nothing, and only what is quite smooth is ink.
        is_smooth = texture < _MAX_STROKE_TEXTURE
        ink = _opened((is_blue | is_green | is_yellow) & is_smooth, _MIN_SMOOTH_INK_PX)
        is_blue, is_green, is_tinted = is_blue & is_smooth, is_green & is_smooth, is_tinted & is_smooth
    ink |= _regions(is_reddish & (red_over_green > 140), texture, _MAX_DARK_INK_TEXTURE)
    ink |= _regions(is_black, texture, _MAX_INK_TEXTURE)
    ink |= _regions(is_dark, texture, _MAX_DARK_INK_TEXTURE)
    # A violet, pink, brown or dry pen has a stain's colour, so it must also be shaped like a stroke.
    for colour in ((chroma > 90) & (darkest < brightest // 9 * 4) & ~ink, is_grey):
        ink |= _regions(colour, texture, _MAX_STROKE_TEXTURE, _MIN_STROKE_ELONGATION)
    if not ink.any():
        return ink, ink
    padding = _padding(ink & is_black, brightest)
    ink &= ~_grown(padding, 2)
    # A stroke is paler where the pen was lifted, and towards its edges.
    is_thin_ink = is_blue | is_green | is_tinted | is_dark | is_grey
    is_thin_ink |= is_black | ((is_reddish | (brightest < 110)) & (texture < _MAX_STROKE_TEXTURE))
    return ink | (_grown(ink, _INK_FRINGE_PX) & is_thin_ink), padding


def _is_common_stain(colour: Area, darkest: Plane, texture: Plane, ink: Area) -> bool:
    """Whether much of what is plainly tissue, clear of any supposed ink, has this colour."""
    plain = (texture >= _MIN_TEXTURE) & (darkest < 225) & ~_grown(ink, 3)
    coloured_px, plain_px, ink_px = map(np.count_nonzero, (plain & colour, plain, ink))
    return bool(coloured_px > _MIN_STAIN_SHARE * max(plain_px, ink_px))


def _regions(
    candidates: Area, texture: Plane, max_texture: float, min_elongation: float = 0, max_px: float = np.inf
) -> Area:
    """The connected parts of `candidates` that are of ink's size, smoothness and shape."""
    candidates = _opened(candidates, 3)
    if not candidates.any():
        return candidates
    labels, areas = _parts(candidates)
    count = len(areas)
    inside = labels[candidates]
    kept = (areas >= _MIN_INK_PX) & (areas <= max_px)
    kept &= np.bincount(inside, texture[candidates], count) <= max_texture * areas
    if min_elongation and kept.any():
        half_widths = np.zeros(count, np.float32)
        depths = cv2.distanceTransform(candidates.view(np.uint8), cv2.DIST_L2, 3)
        np.maximum.at(half_widths, inside, depths[candidates])
        kept &= (half_widths >= 5) & (areas >= min_elongation * half_widths**2)
    candidates[candidates] = kept[inside]
    return candidates


def _padding(black: Area, brightest: Plane) -> Area:
    """Unlike ink, it is exactly black, and reaches the picture's edge."""
    if not (exact := black & (brightest <= 4)).any():
        return exact
    labels, areas = _parts(black)
    count = len(areas)
    kept = np.bincount(labels[exact], minlength=count) > 0.8 * areas
    kept &= np.isin(np.arange(count), np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1]]))
    return np.asarray(kept[labels])


def _without_specks(tissue: Area, stained: Area) -> Area:
    """A fragment needs some clear stain, or else some size. On a tiny picture less will do."""
    labels, areas = _parts(tissue)
    stained_px = np.bincount(labels[stained & tissue], minlength=len(areas))
    kept = stained_px >= min(_MIN_STAINED_PX, tissue.size // 16)
    kept |= areas >= min(_MIN_FAINT_PX, tissue.size // 4)
    return np.asarray(kept.take(labels) & tissue)


def _smaller_than(area: Area, size_px: int) -> Area:
    labels, areas = _parts(area, connectivity=4)
    return np.asarray((areas < size_px).take(labels) & area)


def _parts(area: Area, connectivity: int = 8) -> tuple[Plane, Plane]:
    """Each pixel's connected part, and each part's size. Part 0 is the outside."""
    _, labels, stats, _ = cv2.connectedComponentsWithStats(area.view(np.uint8), connectivity=connectivity)
    return labels, stats[:, cv2.CC_STAT_AREA]


def _opened(area: Area, side_px: int) -> Area:
    square = np.ones((side_px, side_px), np.uint8)
    return cv2.morphologyEx(area.view(np.uint8), cv2.MORPH_OPEN, square).view(np.bool_)


def _grown(area: Area, margin_px: int) -> Area:
    return cv2.dilate(area.view(np.uint8), np.ones((2 * margin_px + 1,) * 2, np.uint8)).view(np.bool_)
