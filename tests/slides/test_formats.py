"""Every kind of slide file, real and made, whole and damaged."""

import struct
import subprocess
import sys

import cv2
import numpy as np
import PIL.Image
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st

from featurestore import SlideError, draw_tissue, open_store, verify, write_slide
from featurestore.slides.slide import Slide
from helpers import cosines, damage_tiles
from made_slides import write_dicom, write_mirax

REAL_OUTCOMES = {
    "CMU-1-Small-Region": ("done", "aperio", 0.499),
    "OS-1-detail": ("done", "ome-tiff", 0.2271),
    "OS-2-ndpi": ("done", "ome-tiff", 0.2271),
    "tcga-cr-7395-01a-01-ts1": ("failed", "no µm per pixel", None),
    "test3-DAPI-2-(387)": ("failed", "fluorescence", None),
    "boxes-series": ("empty", "dicom", 0.499),
    "boxes": ("failed", "an implausible 352.8", None),
    "sm_image": ("empty", "dicom", 0.499),
    "small": ("empty", "aperio", 0.499),
    "valid_tiff": ("failed", "an implausible 1000", None),
}
AT_20X = {"resolution": (2e4, 2e4), "resolutionunit": "CENTIMETER"}
OME = {"PhysicalSizeX": 500, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": 0.5}


@pytest.fixture(scope="module")
def scene():
    return draw_tissue(2048, 1536, seed=3, foci=1)


def test_every_real_file_has_its_outcome(ingest, data, tmp_path):
    ingest(data / "slides", tmp_path)
    records = open_store(tmp_path).records
    assert records.keys() == REAL_OUTCOMES.keys()
    for slide, (status, words, mpp) in REAL_OUTCOMES.items():
        record = records[slide]
        assert (slide, record.status, record.mpp) == (slide, status, pytest.approx(mpp, abs=1e-4))
        assert words in (record.reason if status == "failed" else record.vendor)
    # The Ki67 section fills its picture.
    assert records["OS-2-ndpi"].patches[-1] >= 23


@pytest.mark.parametrize(
    "name", ["OS-1-detail.ome.tif", "OS-2-ndpi.ome.tif", "odd/boxes.tiff", "odd/valid_tiff.tif"]
)
def test_real_tiffs_read_as_tifffile_has_them(data, name):
    expected = tifffile.imread(data / "slides" / name)
    with Slide(data / "slides" / name) as slide:
        assert np.array_equal(slide.levels[0].read((0, 0, slide.width_px, slide.height_px)), expected)


def write_pyramid(path, scene, subifds, **options):
    first = {"metadata": {"axes": options.pop("axes", "YXS"), **OME}} if ".ome" in path.name else AT_20X
    planar = options.get("planarconfig") or options.get("photometric") == "minisblack"
    with tifffile.TiffWriter(path) as tiff:
        for factor, own in ((1, {"subifds": subifds, **first}), (4, {"subfiletype": subifds})):
            level = cv2.resize(scene, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA)
            tiff.write(
                np.moveaxis(level, 2, 0) if planar else level,
                tile=(256, 256),
                **{"photometric": "rgb", **own, **options},
            )


def test_one_scene_in_every_format_gives_the_same_patches(ingest, scene, tmp_path):
    write_slide(tmp_path / "svs.svs", scene)
    write_pyramid(tmp_path / "subifds.ome.tif", scene, 1, compression="jpeg")
    write_pyramid(
        tmp_path / "planar.ome.tiff", scene, 1, compression="zlib", planarconfig="separate", axes="SYX"
    )
    write_pyramid(
        tmp_path / "channels.ome.tif", scene, 1, compression="lzw", photometric="minisblack", axes="CYX"
    )
    write_pyramid(tmp_path / "unflagged.tif", scene, 0, compression="jpeg2000")
    tifffile.imwrite(tmp_path / "striped.tif", scene, compression="lzw", **AT_20X)
    hidden = np.dstack([scene, np.where(scene[..., 1] > 235, 0, 255).astype(np.uint8)])
    hidden[hidden[..., 3] == 0] = 0
    tifffile.imwrite(tmp_path / "alpha.tif", hidden, tile=(256, 256), extrasamples=["unassalpha"], **AT_20X)
    PIL.Image.fromarray(hidden).save(tmp_path / "clear.png")
    PIL.Image.fromarray(scene).save(tmp_path / "photo.JPG", quality=95)
    PIL.Image.fromarray(scene[::8, ::8]).save(tmp_path / "svs_thumbnail.png")
    write_dicom(tmp_path / "series", scene)
    write_dicom(tmp_path / "mixed", scene, "p")
    write_dicom(tmp_path / "mixed", scene, "q")
    write_mirax(tmp_path / "mirax.mrxs", scene, (24, 16))

    result = ingest(tmp_path, tmp_path / "store", mpp=0.5, magnifications=[5, 20])
    assert result.failed == {} and len(result.done) == 13 and {"series", "p-1", "q-1"} < {*result.done}
    store = open_store(tmp_path / "store")
    expected = store.read("svs", 20)
    expected_uv = expected.uv[expected.tissue > 0.15]
    for slide in result.done:
        shift = (24, 16) if slide == "mirax" else (0, 0)
        assert abs(len(store.keys(slide, 20)) - len(expected)) <= 1, slide
        bag = store.read(slide, 20, uv=expected_uv + shift)
        assert cosines(bag.features, expected.features[expected.tissue > 0.15]).min() > 0.995, slide
        assert np.array_equal(bag.xy, 256 * bag.uv)
        assert (store.records[slide].mpp_source == "user") == (slide in ("clear", "photo")), slide
    for name in ("subifds.ome.tif", "planar.ome.tiff", "channels.ome.tif", "unflagged.tif"):
        with Slide(tmp_path / name) as slide:
            assert slide.downsamples == [1, 4]
    mirax = store.record("mirax")
    assert mirax.bounds_px == [6144, 4096, 8192, 5632]
    assert cv2.imdecode(np.frombuffer(mirax.thumbnail, np.uint8), 1).shape == (768, 1024, 3)
    assert not any(
        b"ToBeStored" in path.read_bytes() for path in (tmp_path / "store").rglob("*.lance") if path.is_file()
    )

    assert ingest(tmp_path / "series/level-4.dcm", tmp_path / "store", magnifications=[20]).unchanged == [
        "series"
    ]
    with (tmp_path / "mirax/Data0000.dat").open("ab") as file:
        file.write(b"changed")
    assert ingest(tmp_path / "mirax.mrxs", tmp_path / "store", magnifications=[20]).done == ["mirax"]


def test_pixels_that_are_not_square_give_square_patches(ingest, scene, tmp_path):
    write_slide(tmp_path / "square.svs", scene)
    wide = cv2.resize(scene, None, fx=2, fy=1, interpolation=cv2.INTER_NEAREST)
    tifffile.imwrite(tmp_path / "wide.tif", wide, tile=(256, 256), resolution=(4e4, 2e4), resolutionunit=3)
    tifffile.imwrite(
        tmp_path / "near.tif", scene, tile=(256, 256), resolution=(2e4, 2.001e4), resolutionunit=3
    )
    ingest(tmp_path, tmp_path / "store", magnifications=[20])
    ingest(tmp_path, tmp_path / "store", magnifications=[10])
    store = open_store(tmp_path / "store")
    for level in (10, 20):
        square, stretched = store.read("near", level), store.read("wide", level)
        assert np.array_equal(square.features, stretched.features)
        assert np.array_equal(square.xy * (2, 1), stretched.xy)
    assert store.read("wide", 20, region=(2048, 768, 512, 256)).uv.tolist() == [[4, 3]]


def test_icc_correction_is_off_unless_asked_for(ingest, scene, tmp_path):
    profile = bytearray(PIL.ImageCms.ImageCmsProfile(PIL.ImageCms.createProfile("sRGB")).tobytes())
    red, blue = profile.index(b"rXYZ"), profile.index(b"bXYZ")
    profile[red], profile[blue] = ord("b"), ord("r")
    tifffile.imwrite(tmp_path / "s.tif", scene, tile=(256, 256), iccprofile=bytes(profile), **AT_20X)
    for icc, expected in ((False, scene), (True, scene[..., ::-1])):
        with Slide(tmp_path / "s.tif", icc) as slide:
            assert cv2.absdiff(slide.read_cell(256, 256, 3, 2), expected[512:768, 768:1024]).mean() < 1
    ingest(tmp_path, tmp_path / "store", icc=True, magnifications=[20])
    assert open_store(tmp_path / "store").recipe.icc


@pytest.mark.parametrize("downsamples", [(1,), (1, 4, 16)])
def test_a_damaged_tile_costs_only_the_patches_that_it_touches(ingest, scene, tmp_path, downsamples):
    for name in ("whole", "fine", "coarse", "hole"):
        write_slide(tmp_path / f"{name}.svs", scene, downsamples=downsamples, tile_px=256)
    damage_tiles(tmp_path / "fine.svs", [2 * 8 + 3])
    damage_tiles(tmp_path / "coarse.svs", [0] if len(downsamples) > 1 else [], page=len(downsamples) // 2)
    with tifffile.TiffFile(tmp_path / "hole.svs", mode="r+") as tiff:
        counts = tiff.pages[0].tags["TileByteCounts"]
        counts.overwrite([0 if index == 2 * 8 + 3 else count for index, count in enumerate(counts.value)])
    result = ingest(tmp_path, tmp_path / "store")
    store = open_store(tmp_path / "store")

    def rows(slide):
        table = store.read_table(slide).to_pylist()
        return {(row["magnification"], row["u"], row["v"]): row["feature"] for row in table}

    whole, fine, coarse = rows("whole"), rows("fine"), rows("coarse")
    touched = {(20 / 2**n, 3 >> n, 2 >> n) for n in range(2 if len(downsamples) > 1 else 6)}
    assert whole.keys() - fine.keys() == touched == set(map(tuple, store.records["fine"].lost_patches))
    assert result.lost_patches == {"fine": len(touched)} and all(whole[key] == fine[key] for key in fine)
    assert (
        coarse.keys() == whole.keys() and cosines(list(coarse.values()), list(whole.values())).min() > 0.999
    )
    assert whole.keys() - rows("hole").keys() == {(20, 3, 2)}
    assert (
        verify(tmp_path / "store").damage == [] and len(ingest(tmp_path, tmp_path / "store").unchanged) == 4
    )


def test_openslide_reads_on_after_a_damaged_tile(scene, tmp_path):
    path = damage_tiles(write_slide(tmp_path / "s.svs", scene, tile_px=256), [9])
    with Slide(path, fast=False) as slide:
        with pytest.raises(SlideError, match="damaged"):
            slide.read_cell(256, 256, 1, 1)
        assert cv2.absdiff(slide.read_cell(256, 256, 3, 2), scene[512:768, 768:1024]).mean() < 4


def test_what_cannot_be_embedded_says_what_it_is(scene, tmp_path):
    small = scene[:512, :512]
    tifffile.imwrite(tmp_path / "deep.tif", small[..., 0].astype(np.uint16) * 12, tile=(256, 256))
    tifffile.imwrite(tmp_path / "deep-rgb.tif", small.astype(np.uint16) * 256, photometric="rgb")
    tifffile.imwrite(tmp_path / "plex.ome.tif", np.zeros((7, 64, 64), np.uint8), metadata={"axes": "CYX"})
    PIL.Image.fromarray(small[..., 0]).save(tmp_path / "grey.png")
    PIL.Image.fromarray(small).save(tmp_path / "whole.jpg")
    whole = write_slide(tmp_path / "whole.svs", scene).read_bytes()
    for name, data in {"half.svs": whole, "half.jpg": (tmp_path / "whole.jpg").read_bytes()}.items():
        (tmp_path / name).write_bytes(data[: len(data) // 2])
    (tmp_path / "most.svs").write_bytes(whole[:-200])
    (tmp_path / "lone.mrxs").write_bytes((tmp_path / "whole.jpg").read_bytes())
    for name, words in {
        "deep.tif": "16-bit greyscale",
        "deep-rgb.tif": "16-bit colour",
        "plex.ome.tif": "7-channel image, as fluorescence",
        "grey.png": "8-bit greyscale",
        "half.svs": "cut short",
        "most.svs": "cut short",
        "half.jpg": "cut short",
        "lone.mrxs": "needs its folder",
    }.items():
        with pytest.raises(SlideError, match=words):
            Slide(tmp_path / name)


def test_a_picture_above_pillows_own_limit_opens(scene, tmp_path, monkeypatch):
    monkeypatch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", 1000)
    for name in ("large.jpg", "large.png"):
        PIL.Image.fromarray(scene).save(tmp_path / name)
        with Slide(tmp_path / name) as slide:
            assert slide.width_px == 2048 and PIL.Image.MAX_IMAGE_PIXELS == 1000


def test_absurd_sizes_are_refused_under_a_memory_cap(scene, tmp_path):
    def declare(name, tags, **options):
        tifffile.imwrite(tmp_path / name, scene[:64, :64], **options)
        with tifffile.TiffFile(tmp_path / name, mode="r+") as tiff:
            for tag in tags:
                tiff.pages[0].tags[tag].overwrite(tags[tag], dtype=4)

    for side in (900_000, 2**31 - 1):
        size = {"ImageWidth": side, "ImageLength": side}
        declare(f"tiled-{side}.tif", size, tile=(64, 64))
        declare(f"svs-{side}.svs", size, tile=(64, 64), description="Aperio x|MPP = 0.5", metadata=None)
        declare(f"striped-{side}.tif", size | {"RowsPerStrip": side})
    declare("one-tile.tif", {"TileWidth": 2**16, "TileLength": 2**16}, tile=(64, 64))
    jpeg = bytearray(cv2.imencode(".jpg", scene[:64, :64])[1])
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, 65000, 65000)
    (tmp_path / "huge.jpg").write_bytes(jpeg)
    program = """
import resource, sys, pytest
from pathlib import Path
from featurestore import SlideError
from featurestore.slides.slide import Slide
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
for path in Path(sys.argv[1]).iterdir():
    with pytest.raises(SlideError, match="declares|too few tiles"):
        Slide(path)
"""
    ended = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr


@pytest.fixture(scope="module")
def seeds(scene, tmp_path_factory):
    folder, small = tmp_path_factory.mktemp("fuzz"), scene[600:700, 600:728]
    write_slide(folder / "a.svs", small, downsamples=(1, 2), tile_px=64)
    write_pyramid(folder / "b.ome.tif", small, 1, compression="zlib")
    tifffile.imwrite(folder / "c.tif", small, compression="lzw", rowsperstrip=16, **AT_20X)
    PIL.Image.fromarray(small).save(folder / "d.png")
    return folder, {path.name: path.read_bytes() for path in sorted(folder.iterdir())}


@settings(max_examples=400)
@given(
    st.sampled_from(range(4)), st.lists(st.tuples(st.integers(-900, 700), st.integers(0, 255)), max_size=4)
)
def test_any_bytes_give_pixels_or_a_slide_error(seeds, number, edits):
    folder, files = seeds
    name, data = list(files)[number], bytearray(list(files.values())[number])
    for position, value in edits:
        data[position] = value
    (folder / name).write_bytes(data)
    try:
        with Slide(folder / name) as slide:
            assert slide.read_cell(128, 64, 0, 0).shape == slide.read_cell(64, 64, 1, 1).shape == (64, 64, 3)
    except SlideError:
        pass
