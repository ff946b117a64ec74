"""Reading Aperio, OME, generic and flat TIFF files through tifffile, with OpenSlide as the reference."""

from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import cv2
import numpy as np
import tifffile

from ..core.errors import DamagedTileError, SlideError
from .openslide_scan import open_with_openslide
from .scans import FlatLevel, Level, Scan, check_colours, check_size
from .tiles import TiledLevel

MAX_TILE_SIDE_PX = 8192
_MAX_PROBE_ERROR, _PROBED_TILES = 1.5, 4
_MICRONS_PER_OME_UNIT = {"µm": 1, "um": 1, "nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6}


def is_tiff(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def open_tiff(path: Path, vendor: str | None, resources: ExitStack) -> Scan:
    """`vendor` is OpenSlide's name for the format, if it knows it."""
    try:
        # OME metadata can name other files, which are not opened.
        tiff = resources.enter_context(tifffile.TiffFile(path, _multifile=False))
        stacks = _pyramid(tiff, vendor == "aperio")
        scan = _scan_of(tiff, stacks, vendor == "aperio", resources)
    except SlideError:
        raise
    except Exception as error:  # A damaged header makes tifffile raise any kind.
        raise SlideError(
            f"It is cut short, or its TIFF header is damaged ({error}). Download or export it again."
        ) from error
    if vendor == "aperio":
        reference = open_with_openslide(path, resources)
    elif tiff.is_ome or stacks[0][0].keyframe.compression != tifffile.COMPRESSION.JPEG:
        return scan
    else:
        # Only in JPEG can the tags and the data disagree about colours.
        try:
            reference = open_with_openslide(path, resources)
        except SlideError:
            return scan
        reference = replace(scan, levels=reference.levels, reader=reference.reader)
    return (
        replace(reference, levels=scan.levels, reader=scan.reader) if _agree(scan, reference) else reference
    )


def _pyramid(tiff: tifffile.TiffFile, is_aperio: bool) -> list[list[Any]]:
    """Each level's pages.

    Writers put levels in SubIFDs, in later pages or in other series, flagged or not.
    """
    if is_aperio:
        stacks: list[list[Any]] = [[page] for page in tiff.pages if page.keyframe and page.keyframe.is_tiled]
    else:
        stacks = [[page for page in level.pages if page] for series in tiff.series for level in series.levels]
    stacks = sorted(filter(None, stacks), key=lambda pages: -_width(pages) * pages[0].keyframe.imagelength)
    if not stacks:
        raise ValueError("it holds no image")
    full = stacks[0][0].keyframe
    check_size(full.imagewidth, full.imagelength)
    check_colours(
        np.max(full.bitspersample), full.samplesperpixel if full.samplesperpixel > 1 else len(stacks[0])
    )
    if full.photometric not in (1, 2, 6) or (full.samplesperpixel == 1 and len(stacks[0]) == 4):
        check_colours(8, channels=len(stacks[0]) + 1)
    levels = stacks[:1]
    for pages in stacks[1:]:
        page = pages[0].keyframe
        is_level = _is_level_of(full, page, is_flagged=is_aperio or page.is_reduced)
        if is_level and page.is_tiled and page.imagewidth < _width(levels[-1]):
            if (page.bitspersample, page.samplesperpixel) == (full.bitspersample, full.samplesperpixel):
                levels.append(pages)
        elif tiff.is_ome and not is_level and max(page.imagewidth, page.imagelength) > MAX_TILE_SIDE_PX:
            raise SlideError("It holds several scanned regions. Export each series as a file of its own.")
    # Of several focal planes, the middle one.
    return [pages if full.samplesperpixel == 1 else [pages[len(pages) // 2]] for pages in levels]


def _is_level_of(full: Any, page: Any, is_flagged: bool) -> bool:
    """A label or a thumbnail is not a whole factor smaller on both axes. A flagged level need not be."""
    width, height = full.imagewidth, full.imagelength
    factor = round(width / page.imagewidth)
    if abs(width / factor - page.imagewidth) <= 1 and abs(height / factor - page.imagelength) <= 1:
        return True
    return bool(is_flagged and abs(height * page.imagewidth / width - page.imagelength) <= 2)


def _width(pages: list[Any]) -> int:
    return int(pages[0].keyframe.imagewidth)


def _scan_of(tiff: tifffile.TiffFile, stacks: list[list[Any]], is_aperio: bool, resources: ExitStack) -> Scan:
    for page in (page for pages in stacks for page in pages):
        if len(page.dataoffsets) != np.prod((layout := page.keyframe).chunked):
            check_size(layout.imagewidth, layout.imagelength, is_flat=not layout.is_tiled)
            raise ValueError(
                f"it lists too few tiles for {layout.imagewidth:,} × {layout.imagelength:,} pixels"
            )
        if (needed := int(np.add(page.dataoffsets, page.databytecounts).max())) > tiff.filehandle.size:
            raise SlideError(
                f"It is cut short: it has {tiff.filehandle.size:,} bytes of at least {needed:,}. Download "
                "it again."
            )
    full = stacks[0][0].keyframe
    levels: list[Level] = []
    if all(0 < max(p[0].keyframe.tilewidth, p[0].keyframe.tilelength) <= MAX_TILE_SIDE_PX for p in stacks):
        finest = TiledLevel(stacks[0], is_aperio)
        for level in (finest, *(TiledLevel(pages, is_aperio, finest) for pages in stacks[1:])):
            resources.callback(level.close)
            levels.append(level)
    else:
        check_size(max(full.imagewidth, full.tilewidth), max(full.imagelength, full.tilelength), is_flat=True)
        planes = [plane[0] for page in stacks[0] for plane in page.asarray(squeeze=False)]
        levels.append(FlatLevel(planes[0] if len(planes) == 1 else np.concatenate(planes, axis=2)))
    mpp_x, mpp_y, power = _stated_scale(tiff, full)
    vendor = "ome-tiff" if tiff.is_ome else "generic-tiff"
    return Scan(vendor, "tiles", levels, mpp_x, mpp_y, power, icc_profile=full.iccprofile)


def _stated_scale(tiff: tifffile.TiffFile, page: Any) -> tuple[float | None, float | None, float | None]:
    """µm per pixel across and down, and the objective's power."""
    if tiff.is_ome:
        with suppress(ElementTree.ParseError, KeyError, ValueError, StopIteration):
            root = ElementTree.fromstring(tiff.ome_metadata or "")
            pixels = next(p for p in root.iterfind(".//{*}Pixels") if p.get("SizeX") == str(page.imagewidth))
            across, down = (
                float(pixels.attrib[name]) * _MICRONS_PER_OME_UNIT[pixels.get(f"{name}Unit", "µm")]
                for name in ("PhysicalSizeX", "PhysicalSizeY")
            )
            powers = {lens.get("NominalMagnification") for lens in root.iterfind(".//{*}Objective")}
            return across, down, float(powers.pop() or 0) or None if len(powers) == 1 else None
    if page.resolutionunit in (tifffile.RESUNIT.INCH, tifffile.RESUNIT.CENTIMETER) and all(page.resolution):
        across, down = page.get_resolution(tifffile.RESUNIT.MICROMETER)
        return 1 / across, 1 / down, None
    return None, None, None


def _agree(ours: Scan, reference: Scan) -> bool:
    """Whether a tile of tissue comes out as OpenSlide has it. A damaged one shows nothing either way."""
    level = ours.levels[0]
    if isinstance(level, TiledLevel) and level.size == reference.levels[0].size:
        boxes, misread = level.busiest_boxes(_PROBED_TILES), 0
        for box in boxes:
            with suppress(DamagedTileError):
                expected = reference.levels[0].read(box)
                misread += 1
                return bool(cv2.absdiff(level.read(box), expected).mean() <= _MAX_PROBE_ERROR)
        return misread < len(boxes)
    return True
