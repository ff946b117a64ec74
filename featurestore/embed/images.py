"""Single patches as pictures: embedding a user's, and reading stored ones back from their slides."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.errors import NotFoundError, SlideError
from ..core.recipe import Recipe
from ..core.schema import SlideRecord
from ..slides.discover import discover
from ..slides.pixels import Image, resize
from ..slides.slide import Slide
from .on_demand import embedder_for

_MAX_QUERY_SIDE_PX = 4096


def embed_image(
    path: str | os.PathLike[str],
    recipe: Recipe,
    encoder: Any = None,
    weights: Path | None = None,
    device: str = "auto",
) -> NDArray[Any]:
    """The features of a PNG, JPEG or TIFF, whose central square is taken as one patch."""
    if not Path(path).is_file():
        raise NotFoundError(f"{path} does not exist.")
    try:
        with Slide(Path(path), recipe.icc) as picture:
            if (side := min(picture.width_px, picture.height_px)) > _MAX_QUERY_SIDE_PX:
                raise SlideError(f"A query is one patch, of at most {_MAX_QUERY_SIDE_PX} pixels a side.")
            left, top = (picture.width_px - side) // 2, (picture.height_px - side) // 2
            pixels = picture.levels[0].read((left, top, left + side, top + side))
    except SlideError as error:
        raise SlideError(f"{path}: {error}") from error
    (encoding,) = embedder_for(recipe, encoder, weights, device, "The set").encodings.values()
    size_px = recipe.patch_size_px or side
    return np.asarray(encoding.engine([resize(pixels, size_px, size_px)])[0])


def patch_images(
    record: SlideRecord, recipe: Recipe, keys: Sequence[tuple[float, int, int]]
) -> list[Image] | None:
    """The pixels of these (magnification, u, v), or None if the slide's file is gone, changed or damaged."""
    base_px, base, size_px = record.base_footprint_px, recipe.base_magnification, recipe.patch_size_px
    if record.path and record.fingerprint and base_px and base and size_px:
        with suppress(SlideError, OSError), Slide(Path(record.path), recipe.icc) as slide:
            if discover([record.path]).files[0].size_bytes == record.size_bytes:
                return [slide.read_cell(base_px * base / m, size_px, u, v, record.aspect) for m, u, v in keys]
    return None


def images_of(
    keys: Sequence[tuple[str, float, int, int]], records: Mapping[str, SlideRecord], recipe: Recipe
) -> list[Image]:
    """In the order asked. Each slide is opened once."""
    by_slide: dict[str, list[tuple[float, int, int]]] = {}
    for key in keys:
        by_slide.setdefault(key[0], []).append(key[1:])
    pictures = {}
    for slide, own in by_slide.items():
        if (found := patch_images(records[slide], recipe, own)) is None:
            path = records[slide].slide_path
            cause = f"{path} is gone, changed or damaged" if path else "the store does not know its file"
            raise NotFoundError(f"The pixels of {slide} cannot be read: {cause}.")
        pictures[slide] = iter(found)
    return [next(pictures[key[0]]) for key in keys]
