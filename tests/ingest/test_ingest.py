"""Whole ingests, through real Ray actors."""

import hashlib
import io
import json
import pickle
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import openslide
import PIL.Image
import pytest
import timm
import torch
from torchvision.transforms import v2

from featurestore import FeatureStoreError, IngestResult, draw_tissue, open_store, remove_slides, write_slide
from featurestore.core.grid import z_order
from featurestore.encoders.engines import plan_engine
from featurestore.ingest import plan_ingest
from featurestore.ingest.pool import Node
from featurestore.ingest.scheduler import Scheduler
from featurestore.ingest.worker import Setup, Worker
from featurestore.slides.manifest import read_manifest
from featurestore.store.publishing import Publisher
from featurestore.store.writing import create_set
from helpers import contents, cosines, damage_tiles


def test_a_real_slide_matches_plain_openslide_and_timm(ingest, data, tmp_path):
    path = data / "slides/CMU-1-Small-Region.svs"
    assert ingest(path, tmp_path, encoder="resnet50").done == [path.stem]
    store = open_store(tmp_path, "resnet50")
    assert 30 < len(store.read(path.stem, 20)) < 60
    model = timm.create_model(
        "resnet50.tv_in1k", pretrained=True, features_only=True, out_indices=(3,)
    ).eval()
    normalise = v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    prepare = v2.Compose([v2.Resize(224), v2.ToImage(), v2.ToDtype(torch.float32, scale=True), normalise])
    for magnification, side in ((20, 256), (10, 512), (2.5, 2048)):
        bag = store.read(path.stem, magnification)
        regions = [openslide.OpenSlide(path).read_region(xy, 0, (side, side)) for xy in bag.xy.tolist()]
        white = PIL.Image.new("RGBA", (side, side), "white")
        images = [PIL.Image.alpha_composite(white, r).convert("RGB").reduce(side // 256) for r in regions]
        with torch.no_grad():
            expected = model(torch.stack([prepare(image) for image in images]))[0].mean((2, 3))
        assert cosines(bag.features, expected).min() >= 0.998


def test_a_slide_without_a_scale_names_the_option_and_then_ingests(ingest, data, tmp_path):
    path = data / "slides/tcga-cr-7395-01a-01-ts1.svs"
    assert "`mpp`" in ingest(path, tmp_path).failed[path.stem]
    assert open_store(tmp_path).slides()["status"].to_pylist() == ["failed"]
    assert ingest(path, tmp_path, mpp=0.25).done == [path.stem]
    store = open_store(tmp_path)
    assert store.catalog.to_table(["status", "mpp", "mpp_source"]).to_pylist() == [
        {"status": "done", "mpp": 0.25, "mpp_source": "user"}
    ]
    assert ingest(path, tmp_path).unchanged == [path.stem]
    assert ingest(path, tmp_path, mpp=0.125).done == [path.stem]
    assert open_store(tmp_path).footprint_px(path.stem, 20) == 1024


def test_one_tissue_at_any_scan_scale_gives_one_grid(ingest, tmp_path):
    image = np.full((1300, 2000, 3), 243, np.uint8)
    image[300:980, 560:1750] = draw_tissue(2400, 1600, seed=0, foci=1)[400:1080, 600:1790]
    for name, mpp in {"20x": 0.5, "40x": 0.25, "30x": 1 / 3}.items():
        write_slide(tmp_path / f"{name}.svs", cv2.resize(image, None, fx=0.5 / mpp, fy=0.5 / mpp), mpp)
    result = ingest(tmp_path, tmp_path / "store", magnifications=[5, 10, 20, 40])
    assert result.absent_magnifications == {"20x": [40], "30x": [40]}
    store = open_store(tmp_path / "store")
    assert sorted(store.keys("20x", 20).tolist()) == [[u, v] for u in range(2, 7) for v in range(1, 4)]
    for level in (5, 10, 20):
        assert store.keys("20x", level).tolist() == store.keys("40x", level).tolist()
        assert store.keys("20x", level).tolist() == store.keys("30x", level).tolist()
        assert np.array_equal(2 * store.read("20x", level).xy, store.read("40x", level).xy)
    assert len(ingest(tmp_path, tmp_path / "store", magnifications=[40]).unchanged) == 3


def test_rows_are_contiguous_by_level_and_in_z_order(ingested):
    for fragment in open_store(ingested).table.get_fragments():
        rows = fragment.to_table()
        order = list(
            zip(
                rows["magnification"].to_pylist(),
                z_order(np.column_stack([rows["u"], rows["v"]])),
                strict=True,
            )
        )
        assert len(set(rows["slide"].to_pylist())) == 1
        assert order == sorted(set(order))


def test_the_record_has_pictures_but_no_header_text(ingested):
    record = open_store(ingested).record("a")
    assert PIL.Image.open(io.BytesIO(record.thumbnail)).size == (900, 650)
    assert PIL.Image.open(io.BytesIO(record.mask)).size == (8 * 16, 6 * 16)
    assert not any(b"synthetic" in path.read_bytes() for path in ingested.rglob("*") if path.is_file())


def test_later_levels_and_other_workers_give_the_same_store(ingest, ingested, slides, tmp_path):
    first = ingest(slides, tmp_path, magnifications=[1.25, 10], workers=2)
    second = ingest(slides, tmp_path)
    assert first.patches + second.patches == len(contents(ingested))
    assert contents(tmp_path) == contents(ingested)
    version = open_store(tmp_path).version
    assert len(ingest(slides, tmp_path).unchanged) == 3
    assert open_store(tmp_path).version == version
    assert open_store(tmp_path).catalog.count_rows() == 3


def test_bad_slides_fail_alone_and_glass_is_empty(ingest, slides, tmp_path):
    whole = (slides / "a.svs").read_bytes()
    (tmp_path / "good.svs").write_bytes(whole)
    (tmp_path / "half.svs").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "text.svs").write_text("not a slide")
    damage_tiles(shutil.copy(slides / "a.svs", tmp_path / "tile.svs"), range(8, 32))
    write_slide(tmp_path / "coarse.svs", draw_tissue(600, 600, 0), mpp=2)
    write_slide(tmp_path / "white.svs", np.full((900, 900, 3), 255, np.uint8))
    write_slide(tmp_path / "noise.svs", np.random.default_rng(0).integers(228, 250, (900, 900, 3), np.uint8))
    result = ingest(tmp_path, tmp_path / "store", magnifications=[20])
    assert (result.done, sorted(result.empty)) == (["good"], ["noise", "white"])
    assert result.failed.keys() == {"half", "text", "tile", "coarse"}
    assert (
        "Damaged tiles touch more than 10%" in result.failed["tile"]
        and "too coarse" in result.failed["coarse"]
    )
    store = open_store(tmp_path / "store")
    assert set(store.table.to_table()["slide"].to_pylist()) == {"good"}
    with pytest.raises(FeatureStoreError, match="It is empty"):
        store.read("white", 20)


def test_moved_changed_and_namesake_files(ingest, ingested, slides, tmp_path):
    store = shutil.copytree(ingested, tmp_path / "store")
    moved = shutil.copytree(slides, tmp_path / "moved")
    assert ingest(moved, store).patches == 0
    assert open_store(store).record("a").path == str(moved / "a.svs")
    assert open_store(store).record("a").thumbnail

    shutil.copy(slides / "b.svs", moved / "a.svs")
    assert ingest(moved, store, magnifications=[20]).done == ["a"]
    assert np.array_equal(open_store(store).read("a", 5).features, open_store(store).read("b", 5).features)

    before = contents(store)
    assert "different slide with this id" in ingest(slides / "a.svs", store).failed["a"]
    assert contents(store) == before
    remove_slides(open_store(store), ["a"])
    assert ingest(slides / "a.svs", store).done == ["a"]
    assert contents(store) == contents(ingested)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"patch_size_px": 224}, "patch_size_px is 256 there and 224 here"),
        ({"magnifications": [15]}, "powers of two from 20×"),
    ],
)
def test_another_recipe_is_refused_by_name(ingest, ingested, slides, change, named):
    with pytest.raises(FeatureStoreError, match=named):
        ingest(slides, ingested, **change)


def test_a_manifest_catches_missing_short_and_corrupt_downloads(ingest, slides, tmp_path):
    whole = (slides / "a.svs").read_bytes()
    files = {"good": whole, "short": whole[:-9], "corrupt": whole[:-1] + b"x"}
    for name, data in files.items():
        (tmp_path / f"{name}.svs").write_bytes(data)
    rows = [
        f"id\t{name}.svs\t{hashlib.md5(whole).hexdigest()}\t{len(whole)}\treleased"
        for name in [*files, "absent"]
    ]
    (tmp_path / "manifest.txt").write_text(
        "\n".join(["id\tfilename\tmd5\tsize\tstate", *rows, "id\tnotes.xml\t\t\t"])
    )
    result = ingest(tmp_path, tmp_path / "store", manifest=tmp_path / "manifest.txt")
    assert result.done == ["good"]
    assert "not found" in result.failed["absent"] and "MD5" in result.failed["corrupt"]
    assert f"has {len(whole) - 9:,} of" in result.failed["short"]


def test_the_real_manifest_is_read(data):
    expected = read_manifest(data / "tables/gdc_manifest.2020-09-06-TCGA-LUAD.txt")
    assert len(expected) == 530 and all(slide.startswith("TCGA-") for slide in expected)


def test_a_dry_run_counts_the_patches_and_writes_nothing(fs, ingested, slides, tiny_encoder, tmp_path):
    ended = fs(
        "ingest", slides, "--store", tmp_path / "store", "--encoder", tiny_encoder, "--dry-run", "--json"
    )
    estimate, size = json.loads(ended.stdout), sum(path.stat().st_size for path in ingested.glob("*/data/*"))
    assert estimate["patches"] == len(contents(ingested)) and 0.7 < estimate["size_bytes"] / size < 1.3
    assert not (tmp_path / "store").exists()


def test_workers_follow_a_nodes_gpus_or_cores():
    def workers(device, node, asked=None, jobs=99):
        setup = SimpleNamespace(device=device)
        return Scheduler(None, [None] * jobs, setup, asked, 1, print)._workers_for(Node("", "", *node))

    assert [workers("cuda", (64, 4)), workers("cuda", (64, 0)), workers("cuda", (64, 4), asked=8)] == [
        4,
        0,
        8,
    ]
    assert [
        workers("cpu", (2, 0)),
        workers("cpu", (64, 4)),
        workers("cpu", (0, 0)),
        workers("cpu", (64, 0), jobs=1),
    ] == [1, 8, 0, 1]


def test_slow_storage_is_read_in_large_requests_and_named_as_the_limit(
    slides, tiny_encoder, tmp_path, monkeypatch
):
    plan, requests = plan_ingest(slides / "a.svs", tmp_path, encoder=tiny_encoder, magnifications=[5]), []
    store, worker = create_set(tmp_path, "tiny", plan.sets["tiny"].recipe), Worker()

    class SlowFile(io.FileIO):
        def readinto(self, buffer):
            requests.append(len(buffer))
            time.sleep(1)
            return super().readinto(buffer)

    with Publisher(store, IngestResult("", "")) as publisher:
        engine = plan_engine(plan.sets["tiny"].encoder, 256, "cpu", tmp_path)
        worker.start(
            Setup({"tiny": engine}, pickle.dumps({"tiny": store}), publisher.lease_path, [], False), 1
        )
        monkeypatch.setattr(Path, "open", lambda path, *_, **__: SlowFile(path))
        seconds = worker.run(plan.jobs[0])[1].seconds
    assert requests == [8 << 20] * 2 and max(seconds, key=seconds.get) == "storage"
