"""The tissue rule, on sections composed from real tiles and on real overviews."""

import cv2
import numpy as np
import pytest

from compose import Palette
from featurestore import draw_tissue, open_store, write_slide
from featurestore.slides.pixels import sharpness
from featurestore.tissue.masks import TissueMask
from featurestore.tissue.rule import find_tissue
from known_tissue import CHANGES, as_ihc, known_section, padded, patch_iou
from spoiling import PENS, STAINS, faded, inked, restained

MIN_IOU = 0.9


@pytest.fixture(scope="module")
def section(data):
    return known_section()


@pytest.mark.parametrize("change", CHANGES)
def test_tissue_is_found_whatever_surrounds_it(section, change):
    image, truth = section
    assert patch_iou(CHANGES[change](image), truth) >= MIN_IOU


@pytest.mark.parametrize("stain", [1, 0.25])
@pytest.mark.parametrize("pen", PENS)
def test_ink_is_not_tissue(section, pen, stain):
    image, truth = section
    image, ink = inked(faded(image, stain), PENS[pen], width_px=45, seed=1)
    assert patch_iou(image, truth & ~ink) >= MIN_IOU
    assert (find_tissue(image)[ink] == 128).mean() > 0.9


def test_a_blue_pen_is_found_on_a_blue_counterstain(section):
    image, ink = inked(as_ihc(section[0]), PENS["blue"], width_px=45, seed=1)
    assert patch_iou(image, section[1] & ~ink) >= MIN_IOU


@pytest.mark.parametrize("stain", sorted(STAINS.keys() - {"silver"}))
def test_special_stains_are_not_ink(data, section, stain):
    assert patch_iou(restained(section[0], stain), section[1]) >= MIN_IOU
    for name in ("tma_spots.jpeg", "slide-scan.png"):
        image = cv2.imread(data / "overviews" / name, cv2.IMREAD_COLOR_RGB)
        assert (find_tissue(restained(image, stain))[find_tissue(image) == 255] == 255).mean() > 0.85


def test_padding_is_not_ink(section):
    assert (find_tissue(padded(section[0])) == 128).mean() < 0.002


def test_flat_colours_dark_and_barely_pink_are_tissue():
    image = np.full((240, 320, 3), 245, np.uint8)
    cv2.circle(image, (80, 120), 60, (110, 40, 130), -1)
    cv2.circle(image, (240, 120), 60, (243, 230, 239), -1)
    assert patch_iou(image, image[..., 1] < 245) >= MIN_IOU


@pytest.mark.parametrize("name", ["no-tissue", "no-tissue-line", "no-tissue-green-pen"])
def test_real_glass_and_ink_hold_no_tissue(data, name):
    image = cv2.imread(data / f"overviews/no-tissue/{name}.png", cv2.IMREAD_COLOR_RGB)
    assert not len(TissueMask(find_tissue(image), 20).keys(20))


def test_in_real_overviews_plain_ink_is_dropped_and_plain_stain_kept(data):
    paths = list((data / "overviews").glob("*.*"))
    for path in paths:
        image = cv2.imread(path, cv2.IMREAD_COLOR_RGB)
        tissue, (red, green, blue) = find_tissue(image) == 255, np.moveaxis(image.astype(int), 2, 0)
        ink = (blue - red > 110) | (green - red > 50) | (image.max(2) < 35)
        stain = (red - green > 20) & (blue - green > 20) & (green > 110)
        assert (
            tissue[stain].mean() > 0.85 and (tissue & ink).sum() <= 0.05 * ink.sum() + 0.002 * tissue.sum()
        ), path
    assert len(paths) > 20


def test_sharpness_tells_blur_from_paleness(data):
    tiles = Palette(20).tiles[1::40]
    sharp, pale = ([sharpness(faded(tile, stain)) for tile in tiles] for stain in (1, 0.25))
    blurred = [sharpness(cv2.GaussianBlur(tile, (0, 0), 3)) for tile in tiles]
    assert min(sharp) > 0.2 > max(blurred) and min(pale) > 0.2


def test_reads_filter_on_ink_and_sharpness(ingest, fs, tmp_path):
    image = draw_tissue(4096, 2048, seed=0)
    image[:, :1536] = cv2.GaussianBlur(image[:, :1536], (0, 0), 6)
    image[:, 2690:2944] = PENS["blue"]
    ingest(write_slide(tmp_path / "s.svs", image), tmp_path / "store", magnifications=[10, 20])
    store = open_store(tmp_path / "store")
    bag = store.read("s", 20)
    middle = bag.uv[:, 1] == 4
    assert bag.uv[middle & (bag.ink > 0.3), 0].tolist() == [10, 11]
    clean = store.filtered(max_ink=0.1, min_sharpness=0.2)
    kept = clean.read("s", 20)
    assert {u for u, v in kept.uv.tolist() if v == 4} == {6, 7, 8, 9, 12, 13}
    assert np.array_equal(kept.features, store.read("s", 20, uv=kept.uv).features)
    assert clean.scan(magnification=20).read_all().num_rows == len(kept)
    assert len(clean.children("s", 10, [(5, 2)])) == 0
    query = fs(
        "query", "s", "-m", 20, "--max-ink", 0.1, "--min-sharpness", 0.2, "--store", tmp_path / "store"
    )
    assert f"of {len(kept)} patches" in query.stdout
