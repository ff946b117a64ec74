"""The fast reader, with OpenSlide as the oracle."""

import cv2
import numpy as np
import openslide
import PIL.Image
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

from featurestore import ScaleOption, draw_tissue, write_slide
from featurestore.core.grid import SlideGrid, pixel_scale, z_sorted
from featurestore.slides.openslide_scan import OpenSlideLevel
from featurestore.slides.patches import read_patches
from featurestore.slides.scale import Scale
from featurestore.slides.slide import Slide
from featurestore.slides.tiles import TiledLevel
from featurestore.system.threads import Threads

THREADS = Threads(2, "test")
MAX_ERROR = 1.5


@pytest.fixture(scope="module")
def scene():
    return draw_tissue(2051, 1539, seed=1, foci=2)


def every_key(grid, magnification):
    return z_sorted(np.argwhere(np.ones(grid.shape(magnification)))[:, ::-1])


def patches_of(slide, footprint_px, wanted):
    grid = SlideGrid(slide.width_px, slide.height_px, 256, 20, footprint_px)
    if not isinstance(wanted, dict):
        wanted = {level: every_key(grid, level) for level in wanted}
    return {patch[:3]: patch.pixels for patch in read_patches(slide, grid, wanted, THREADS)}


def oracle(handle, footprint_px, magnification, u, v, level=0):
    side_px = footprint_px * 20 / magnification / round(handle.level_downsamples[level])
    left, top, right, bottom = (round(index * side_px) for index in (u, v, u + 1, v + 1))
    origin = [round(edge * handle.level_downsamples[level]) for edge in (left, top)]
    region = handle.read_region(origin, level, (right - left, bottom - top))
    on_white = PIL.Image.alpha_composite(PIL.Image.new("RGBA", region.size, "white"), region).convert("RGB")
    return cv2.resize(np.asarray(on_white), (256, 256), interpolation=cv2.INTER_AREA)


def mean_error(path, footprint_px, magnification, level=0, read_by=TiledLevel):
    with Slide(path) as slide, openslide.OpenSlide(path) as handle:
        assert isinstance(slide.levels[level], read_by)
        patches = patches_of(slide, footprint_px, [magnification])
        errors = [
            cv2.absdiff(pixels, oracle(handle, footprint_px, *key, level)) for key, pixels in patches.items()
        ]
    return np.mean(errors)


CODECS = {
    "jpeg-rgb": {},
    "jpeg-ycbcr-420": {"compression": "jpeg", "subsampling": (2, 2)},
    "jpeg-ycbcr-444": {"compression": "jpeg", "subsampling": (1, 1)},
    "jpeg2000-rgb": {"compression": 33005, "compressionargs": {"codecformat": "j2k", "level": 45}},
    "jpeg2000-ycbcr": {"compression": 33003, "compressionargs": {"codecformat": "j2k", "level": 45}},
}


@pytest.mark.parametrize("codec", CODECS)
def test_every_codec_matches_openslide_to_the_edges(tmp_path, scene, codec):
    image = cv2.cvtColor(scene, cv2.COLOR_RGB2YCrCb)[..., [0, 2, 1]] if codec == "jpeg2000-ycbcr" else scene
    path = write_slide(tmp_path / "s.svs", image, downsamples=[1], **CODECS[codec])
    assert mean_error(path, 256, 20) < 0.3
    assert mean_error(path, 512, 20) < MAX_ERROR
    assert mean_error(path, 512, 5) < MAX_ERROR
    with Slide(path) as slide:
        assert cv2.absdiff(slide.read_cell(256, 256, 3, 2), scene[512:768, 768:1024]).mean() < 4


@pytest.mark.parametrize("name", ["CMU-1-Small-Region.svs", "tcga-cr-7395-01a-01-ts1.svs"])
@pytest.mark.parametrize("footprint_px", [256, 320])
def test_real_slides_match_openslide(data, name, footprint_px):
    assert mean_error(data / "slides" / name, footprint_px, 20) < 0.01


def test_half_scale_decoding_of_a_real_slide_with_shared_tables(data):
    assert mean_error(data / "slides/CMU-1-Small-Region.svs", 512, 20) < MAX_ERROR


def test_other_formats_go_through_openslide(data):
    path = data / "slides/test3-DAPI-2-(387).ndpi"
    assert mean_error(path, 512, 20, level=1, read_by=OpenSlideLevel) < 0.01


def test_a_generic_pyramid_is_read_directly(tmp_path, scene):
    with tifffile.TiffWriter(tmp_path / "s.tiff") as tiff:
        tiff.write(scene[:1536, :2048], tile=(256, 512), compression="jpeg")
        tiff.write(scene[:1536:2, :2048:2], tile=(128, 128), compression="jpeg", subfiletype=1)
    assert mean_error(tmp_path / "s.tiff", 512, 20, level=1) < 0.01


def test_a_downsample_just_above_four_serves_a_request_for_four(tmp_path, scene):
    path = write_slide(tmp_path / "s.svs", scene)
    assert 4 < openslide.OpenSlide(path).level_downsamples[1] < 4.01
    assert mean_error(path, 256, 5, level=1) < MAX_ERROR
    with Slide(path) as slide:
        patch = patches_of(slide, 256, [5])[5, 1, 0]
        assert slide.levels[0].decoded_tiles == 1  # The probe made on opening.
    assert cv2.absdiff(patch, tifffile.imread(path, key=1)[:256, 256:512]).max() == 0


def test_a_file_that_the_fast_reader_would_misread_goes_to_openslide(tmp_path, scene):
    path = write_slide(tmp_path / "s.svs", scene, downsamples=[1], **CODECS["jpeg-ycbcr-444"])
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages[0].tags["PhotometricInterpretation"].overwrite(2)
    with Slide(path) as slide:
        assert slide.scan.reader.startswith("openslide")


@pytest.mark.parametrize("fast", [True, False])
def test_absent_tiles_and_the_outside_are_white(tmp_path, scene, fast):
    path = write_slide(tmp_path / "s.svs", scene // 2, tile_px=256)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        counts = tiff.pages[0].tags["TileByteCounts"]
        counts.overwrite([0 if index == 1 else count for index, count in enumerate(counts.value)])
    with Slide(path, fast=fast) as slide:
        assert slide.read_cell(256, 256, 1, 0).min() == slide.read_cell(256, 256, 50, 0).min() == 255
        edge = slide.read_cell(256, 256, 8, 0)
    assert edge[:, :3].max() < 140 and edge[:, 3:].min() == 255


@pytest.mark.parametrize("downsamples", [[1], [1, 4, 16]])
def test_all_levels_together_decode_each_tile_about_once(tmp_path, scene, downsamples):
    path = write_slide(tmp_path / "s.svs", np.tile(scene, (2, 2, 1)), downsamples=downsamples)
    stored_tiles = sum(len(page.dataoffsets) for page in tifffile.TiffFile(path).pages)
    with Slide(path) as slide:
        patches_of(slide, 256, [0.625, 1.25, 2.5, 5, 10, 20])
        assert stored_tiles <= sum(level.decoded_tiles for level in slide.levels) < 1.1 * stored_tiles


@pytest.fixture(scope="module", params=[(0.25, [1, 4]), (0.5, [1]), (0.37, [1, 2, 8])])
def fully_read(request, scene, tmp_path_factory):
    mpp, downsamples = request.param
    footprint_px = 256 * pixel_scale(mpp, 20, 0.1)
    with Slide(write_slide(tmp_path_factory.mktemp("s") / "s.svs", scene, mpp, None, downsamples)) as slide:
        yield slide, footprint_px, patches_of(slide, footprint_px, [1.25, 2.5, 5, 10, 20])


@given(st.data())
def test_pixels_depend_on_the_key_alone(fully_read, draws):
    slide, footprint_px, everything = fully_read
    keys = draws.draw(st.sets(st.sampled_from(sorted(everything)), min_size=1, max_size=4))
    wanted = {level: np.array([key[1:] for key in keys if key[0] == level]) for level, _, _ in keys}
    alone = patches_of(slide, footprint_px, wanted)
    assert alone.keys() == keys
    assert all(np.array_equal(alone[key], everything[key]) for key in keys)


@pytest.mark.parametrize(
    ("mpp", "power", "option", "expected"),
    [
        (0.2325, 20, ScaleOption(), (0.2325, "header")),
        (0.25, None, ScaleOption(0.5), (0.25, "header")),
        (0.25, None, ScaleOption(0.5, force=True), (0.5, "user")),
        (None, 40, ScaleOption(), (0.25, "objective")),
        (1000, 20, ScaleOption(), (0.5, "objective")),
        (-1, None, ScaleOption(0.3), (0.3, "user")),
    ],
)
def test_where_the_scale_comes_from(tmp_path, scene, mpp, power, option, expected):
    with Slide(write_slide(tmp_path / "s.svs", scene[:64, :64], mpp, power)) as slide:
        assert option.choose(slide.scan) == Scale(*expected)
