"""Stored patches as pictures."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from ..analysis.search import PatchKey
from ..core.errors import UsageError
from ..core.grid import format_levels
from ..store.snapshot import Snapshot
from .canvas import Picture, SlideCanvas
from .figures import literal

MAX_SHEET_PATCHES = 200
_COLUMNS, _MAX_NAME_LENGTH = 6, 26


def patch_pictures(
    store: Snapshot, slide: str, keys: Sequence[tuple[float, int, int]]
) -> tuple[list[Picture], bool]:
    """The real pixels and True; or, if the slide's file is out of reach, cuts of its thumbnail and False."""
    from ..embed.images import patch_images

    if (real := patch_images(store.records[slide], store.recipe, keys)) is not None:
        return real, True
    record = store.record(slide)
    if not record.thumbnail:
        return [np.full((8, 8, 3), 235, np.uint8)] * len(keys), False
    canvas, cuts = SlideCanvas(record, 1024), []
    for level, u, v in keys:
        size = store.extent_px(slide, level)
        left, top, right, bottom = canvas.box(np.array([[u, v]]) * size, size)[0].tolist()
        padded = np.pad(canvas.picture, [(0, bottom), (0, right), (0, 0)], constant_values=255)
        cuts.append(padded[top:bottom, left:right].copy())
    return cuts, False


def contact_sheet(store: Snapshot, patches: Sequence[tuple[PatchKey, str]]) -> Figure:
    """Each patch under its title."""
    if not 1 <= len(patches) <= MAX_SHEET_PATCHES + 1:
        raise UsageError(f"A contact sheet shows 1 to {MAX_SHEET_PATCHES} hits.")
    pictures: dict[PatchKey, tuple[Picture, bool]] = {}
    for slide in {key[0] for key, _ in patches}:
        keys = [key for key, _ in patches if key[0] == slide]
        own, is_real = patch_pictures(store, slide, [key[1:] for key in keys])
        pictures |= {key: (picture, is_real) for key, picture in zip(keys, own, strict=True)}
    columns = min(_COLUMNS, len(patches))
    rows = math.ceil(len(patches) / columns)
    figure = Figure((2 * columns, 2.5 * rows))
    for number, (key, title) in enumerate(patches):
        (slide, level, u, v), (picture, is_real), (row, column) = key, pictures[key], divmod(number, columns)
        axes = figure.add_axes(
            ((column + 0.04) / columns, 1 - (row + 0.84) / rows, 0.92 / columns, 0.736 / rows)
        )
        axes.imshow(picture)
        axes.set_axis_off()
        axes.set_title(title, fontsize=9, fontweight="bold", pad=3)
        name = slide if len(slide) <= _MAX_NAME_LENGTH else slide[: _MAX_NAME_LENGTH - 1] + "…"
        caption = f"{literal(name)}\n{format_levels([level])} ({u}, {v})"
        if not is_real:
            caption += ", no slide file"
        axes.text(0.5, -0.03, caption, ha="center", va="top", fontsize=7.5, transform=axes.transAxes)
    return figure
