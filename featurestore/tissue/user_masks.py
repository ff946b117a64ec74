"""Users' own masks and regions: GeoJSON from QuPath, ASAP's XML, or an image."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import cv2
import numpy as np
import shapely
import tifffile
from numpy.typing import NDArray
from xxhash import xxh3_64

from ..core.errors import SlideError
from ..slides.picture_scan import load_picture
from ..slides.scans import check_size
from ..slides.slide import Slide
from ..slides.tiff_scan import is_tiff

MASK_EXTENSIONS = (".geojson", ".json", ".xml", ".png", ".tif", ".tiff", ".jpg", ".jpeg")
MAX_OUTLINE_BYTES = 256 << 20
# QuPath's class for what is to be ignored, and CAMELYON's groups for the holes in a tumour.
_EXCLUDING = ("ignore*", "_2", "exclusion", "normal")
_MAX_ASPECT_ERROR = 0.02

Outline = tuple[Any, bool]
"""An area in level-0 pixels, and whether it takes area away."""


@dataclass(frozen=True)
class UserMasks:
    """A `mask` replaces the tissue that would be found. A `region` limits it."""

    mask: Path | None = None
    region: Path | None = None


def stored_name(path: Path) -> str:
    """The name of the store's copy of a mask or region: a hash of its bytes, and its extension."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxh3_64).hexdigest() + path.suffix.lower()


def draw_user_mask(
    path: Path, slide: Slide, px_per_slide_px: NDArray[Any], shape: tuple[int, ...]
) -> NDArray[np.bool_]:
    """The area that a file marks, on a canvas that starts at the slide's origin."""
    canvas = np.zeros(shape, np.uint8)
    try:
        if path.suffix.lower() in (".geojson", ".json", ".xml"):
            _draw_outlines(canvas, path, slide, px_per_slide_px)
        else:
            _draw_picture(canvas, path, slide, px_per_slide_px)
    except (
        SlideError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        SyntaxError,
        RuntimeError,
        OverflowError,
        shapely.errors.ShapelyError,
    ) as error:
        raise SlideError(f"Its mask {path} cannot be used: {error}") from error
    return canvas.view(np.bool_)


def _draw_outlines(
    canvas: NDArray[np.uint8], path: Path, slide: Slide, px_per_slide_px: NDArray[Any]
) -> None:
    if path.stat().st_size > MAX_OUTLINE_BYTES:
        raise ValueError(f"it is above the limit of {MAX_OUTLINE_BYTES >> 20} MB.")
    if path.suffix.lower() == ".xml":
        outlines, origin = list(_asap_outlines(ElementTree.parse(path).getroot())), (0, 0)
    else:
        # QuPath counts from the corner of the scanned area.
        outlines, origin = list(_geojson_outlines(json.loads(path.read_bytes()), False)), slide.bounds[:2]
    if not outlines:
        raise ValueError("it holds no polygon.")
    reach_px = 4 * max(slide.width_px, slide.height_px)
    if not np.abs(shapely.get_coordinates([area for area, _ in outlines])).max() <= reach_px:
        raise ValueError("it reaches far outside the slide. Coordinates must be level-0 pixels.")
    marked, excluded = (
        shapely.union_all([shapely.make_valid(area) for area, excludes in outlines if excludes == kind])
        for kind in (False, True)
    )
    marked = shapely.box(0, 0, slide.width_px, slide.height_px) if marked.is_empty else marked
    on_canvas = shapely.transform(marked - excluded, lambda xy: (xy + origin) * px_per_slide_px - 0.5)
    # Filling takes every pixel that the edge touches, so the edge is first moved in by half of one.
    for polygon in shapely.get_parts(on_canvas.buffer(-0.5, join_style="mitre")):
        rings = [
            np.rint(shapely.get_coordinates(ring)).astype(np.int32) for ring in shapely.get_rings(polygon)
        ]
        cv2.fillPoly(canvas, rings, [1])
    if not canvas.any():
        raise ValueError("it marks nothing on the slide. Coordinates must be level-0 pixels.")


def _geojson_outlines(node: Any, excludes: bool) -> Iterator[Outline]:
    """Points and lines have no area, and are passed over."""
    if isinstance(node, list):
        for each in node:
            yield from _geojson_outlines(each, excludes)
    elif node["type"] in ("FeatureCollection", "GeometryCollection"):
        yield from _geojson_outlines(node.get("features", node.get("geometries")), excludes)
    elif node["type"] == "Feature":
        kind = (node.get("properties") or {}).get("classification")
        name = kind.get("name") if isinstance(kind, dict) else kind
        yield from _geojson_outlines(node["geometry"] or [], str(name).casefold() == _EXCLUDING[0])
    elif node["type"] in ("Polygon", "MultiPolygon") and not (area := shapely.geometry.shape(node)).is_empty:
        yield area, excludes


def _asap_outlines(root: ElementTree.Element) -> Iterator[Outline]:
    for annotation in root.iter("Annotation"):
        corners = sorted(annotation.iter("Coordinate"), key=lambda corner: int(corner.get("Order", 0)))
        if len(corners) > 2 and annotation.get("Type") != "PointSet":
            # ASAP writes numbers as its user's locale does.
            ring = [[float(corner.attrib[axis].replace(",", ".")) for axis in "XY"] for corner in corners]
            yield shapely.Polygon(ring), annotation.get("PartOfGroup", "").casefold() in _EXCLUDING


def _draw_picture(canvas: NDArray[np.uint8], path: Path, slide: Slide, px_per_slide_px: NDArray[Any]) -> None:
    """Of any size, showing the whole slide or its scanned area.

    Whatever is not black or transparent is inside.
    """
    inside = _read_inside(path, canvas.shape[1])
    height, width = inside.shape
    for box in ((0, 0, slide.width_px, slide.height_px), slide.bounds):
        expected_height = width * (box[3] - box[1]) / (box[2] - box[0])
        if abs(expected_height - height) <= _MAX_ASPECT_ERROR * height + 1 + height / width:
            left, top, right, bottom = np.rint(box * np.tile(px_per_slide_px, 2)).astype(int).tolist()
            target = canvas[top : max(bottom, top + 1), left : max(right, left + 1)]
            target[:] = cv2.resize(
                inside.view(np.uint8), target.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT
            )
            return
    raise ValueError(
        f"{width} × {height} is not the shape of a slide of {slide.width_px} × {slide.height_px}."
    )


def _read_inside(path: Path, wanted_width_px: int) -> NDArray[np.bool_]:
    if is_tiff(path):
        with tifffile.TiffFile(path, _multifile=False) as tiff:
            levels = [level.keyframe for level in tiff.series[0].levels]
            page = next((each for each in reversed(levels) if each.imagewidth >= wanted_width_px), levels[0])
            check_size(page.imagewidth, page.imagelength, is_flat=True)
            values, is_lossy = page.asarray(squeeze=False)[:, 0].max(axis=0), page.compression == 7
    elif picture := load_picture(path):
        values, is_lossy = np.atleast_3d(np.asarray(picture)), picture.format == "JPEG"
    else:
        raise ValueError(f"it is none of {', '.join(MASK_EXTENSIONS)}.")
    colours, opacity = (values[..., :-1], values[..., -1]) if values.shape[2] in (2, 4) else (values, 1)
    return np.asarray((colours.max(axis=2) > (colours.max() / 2 if is_lossy else 0)) & (opacity > 0))
