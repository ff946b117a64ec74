"""Reading slides and finding their tissue, against OpenSlide and the codec alone."""

import os

import cv2
import imagecodecs
import numpy as np
import openslide
import simplejpeg
import tifffile

from compose import composed
from featurestore import Recipe, ScaleOption
from featurestore.core.grid import SlideGrid, z_sorted
from featurestore.slides.patches import read_patches
from featurestore.slides.slide import Slide
from featurestore.system.threads import Threads
from featurestore.tissue.mapping import map_slide
from known_tissue import CHANGES, known_section, patch_iou
from peers import tissue_corners
from spoiling import PENS, STAINS, inked, restained
from timing import main, median_seconds, report


def reading_rates(path, footprint_px, fast=True):
    keys = z_sorted(np.argwhere(np.ones((20, 20))) + 4)

    def ours():
        with Slide(path, fast=fast) as slide:
            grid = SlideGrid(slide.width_px, slide.height_px, 256, 20, footprint_px)
            for _ in read_patches(slide, grid, {20: keys}, Threads(1, "read")):
                pass

    def per_patch():
        with openslide.OpenSlide(path) as slide:
            for corner in (keys * footprint_px).tolist():
                region = np.asarray(slide.read_region(corner, 0, (footprint_px, footprint_px)).convert("RGB"))
                cv2.resize(region, (256, 256), interpolation=cv2.INTER_AREA)

    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages[0]
        tiles = [data for data, _ in tiff.filehandle.read_segments(page.dataoffsets, page.databytecounts)]
    tiles = tiles[: round(len(keys) * (footprint_px / page.tilewidth) ** 2)]
    side_px = page.tilewidth // (2 if footprint_px == 512 else 1)

    def codec():
        for tile in tiles:
            simplejpeg.decode_jpeg(
                tile, min_width=side_px
            ) if page.compression == 7 else imagecodecs.jpeg2k_decode(tile, numthreads=1)

    rates = [len(keys) / median_seconds(work, 3) for work in (ours, per_patch, codec)]
    return [*map(round, rates), rates[0] / rates[1]]


def reader():
    jpeg = composed("dense-40x", 15000, 15000, tissue_share=2)
    cases = {
        "40× JPEG": (jpeg, 512),
        "20× JPEG": (composed("dense-20x", 7500, 7500, 20, tissue_share=2), 256),
        "30× JPEG, resampled": (jpeg, 384),
        "40× JPEG 2000": (
            composed("dense-j2k", 15000, 15000, codec="j2k", downsamples=[1], tissue_share=2),
            512,
        ),
        "40×, our OpenSlide path": (jpeg, 512, False),
    }
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    rows = [[name, *reading_rates(*case)] for name, case in cases.items()]
    os.sched_setaffinity(0, cores)
    report(
        "Patches a second at 20× on one core",
        ["scan", "ours", "OpenSlide per patch", "the codec alone", "ratio"],
        rows,
    )


def tissue():
    recipe = Recipe(width=1, patch_size_px=256, base_magnification=20, scale_tolerance=0.1)
    threads, rows = Threads(len(os.sched_getaffinity(0)), "read"), []
    for name, size in {"small": (4000, 3000), "huge": (100_000, 80_000)}.items():
        path = composed(name, *size)

        def ours(path=path):
            with map_slide(path, recipe, ScaleOption(), threads) as mapped:
                return mapped.mask.keys(20), mapped.mask.png

        plain = median_seconds(lambda path=path: tissue_corners(openslide.OpenSlide(path), 0.495), 3)
        rows.append([f"{size[0]:,} × {size[1]:,}", median_seconds(ours), plain])
    report(
        "Seconds from a path to its mask, keys and thumbnail",
        ["40× slide", "ours", "Otsu on OpenSlide's thumbnail"],
        rows,
    )


def masks():
    image, truth = known_section()
    rows = [[name, patch_iou(change(image), truth)] for name, change in CHANGES.items()]
    rows += [[name, patch_iou(restained(image, name), truth)] for name in STAINS]
    for name, colour in PENS.items():
        marked, ink = inked(image, colour, width_px=45, seed=2)
        rows.append([f"{name} pen", patch_iou(marked, truth & ~ink)])
    report("Patches kept against the truth", ["", "IoU"], rows)


if __name__ == "__main__":
    main(reader=reader, tissue=tissue, masks=masks)
