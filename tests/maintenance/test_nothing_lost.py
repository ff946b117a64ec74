"""Accidents, other tools and repeated commands cost nothing that was stored."""

import errno
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import h5py
import lance
import numpy as np
import pyarrow as pa
import pytest

import featurestore
from featurestore import collect_garbage, open_store, repair, verify
from featurestore.ingest import worker
from featurestore.interop import export_features, import_features
from helpers import bags_store, contents, files_in, read_rows, refused, succeeded, write_rows
from made_stores import stage, store_of

TRAIN = ["train", "linear", "--labels", "labels.csv", "--target", "y", "--out", "run", "--folds", 2]


@pytest.fixture
def store(ingested, here):
    return Path(shutil.copytree(ingested, here / "fs-store"))


def data_file(folder, slide):
    fragment = open_store(folder).placements[slide].extents[0].fragment
    return folder / "tiny.lance/data" / fragment.metadata.files[0].path


def test_a_slide_that_is_short_for_a_moment_is_not_stored_with_holes(quick_ingest, here, monkeypatch):
    import tifffile

    path = here / "a.svs"
    featurestore.write_slide(path, featurestore.draw_tissue(4096, 3072, 0))
    quick_ingest(path, "clean")
    whole, stat, embed = path.read_bytes(), path.stat(), worker.Embedder.embed
    page = tifffile.TiffFile(path).pages[0]
    busy = [offset for offset, size in zip(page.dataoffsets, page.databytecounts, strict=True) if size > 8000]

    def while_short(*arguments, **options):
        os.truncate(path, busy[-3])
        yield from embed(*arguments, **options)
        path.write_bytes(whole)
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))

    with monkeypatch.context() as patched:
        patched.setattr(worker.Embedder, "embed", while_short)
        quick_ingest(path)
    quick_ingest(path)
    assert contents("fs-store") == contents("clean")


def test_a_slide_replaced_after_planning_is_settled(quick_ingest, scans, here, monkeypatch):
    path, start = scans(0, here / "a.svs"), worker.Worker.start
    with monkeypatch.context() as patched:
        patched.setattr(worker.Worker, "start", lambda *arguments: (scans(1, path), start(*arguments)))
        quick_ingest(path)
    quick_ingest(path)
    assert open_store("fs-store").records["a"].size_bytes == path.stat().st_size


@pytest.mark.parametrize("error", [OSError(errno.EIO, "I/O error"), FileNotFoundError(), MemoryError()])
def test_a_passing_error_in_a_repair_costs_no_slide(fs, ingested, store, monkeypatch, error):
    from obstore.store import LocalStore

    get, errors = LocalStore.get, [error]

    def unreliable(self, path, **options):
        if path.startswith("tiny.lance/data") and errors:
            raise errors.pop()
        return get(self, path, **options)

    monkeypatch.setattr(LocalStore, "get", unreliable)
    ended = fs("verify", "--repair")
    assert not errors and contents(store) == contents(ingested)
    refused(ended, "no slide was set aside")


@pytest.mark.parametrize("is_compacted", [False, True])
def test_a_repair_cut_short_at_any_commit_leaves_damage_failed_or_still_found(
    store, monkeypatch, is_compacted
):
    if is_compacted:
        open_store(store).table.optimize.compact_files()
    data_file(store, "b").write_bytes(b"")
    commit, expected = (
        lance.LanceDataset.commit,
        ["failed"] * 3 if is_compacted else ["done", "failed", "done"],
    )
    for allowed in range(4):
        copy, commits = shutil.copytree(store, f"after-{allowed}"), iter(range(allowed))

        def mortal(*arguments, commits=commits, **options):
            if next(commits, None) is None:
                raise SystemExit
            return commit(*arguments, **options)

        with monkeypatch.context() as patched, suppress(SystemExit):
            patched.setattr(lance.LanceDataset, "commit", mortal)
            repair(copy, verbose=False)
        repair(copy, verbose=False)
        assert open_store(copy).slides()["status"].to_pylist() == expected


@pytest.mark.parametrize("harm", [b"", b"of a later Lance"])
def test_another_tools_broken_table_is_left_alone(fs, store, harm):
    for _ in range(2):
        lance.write_dataset(pa.table({"x": [1]}), store / "theirs.lance", mode="append")
    min((store / "theirs.lance/_versions").glob("*.manifest")).write_bytes(harm)
    before = files_in(store / "theirs.lance")
    for command in (["verify", "--repair", "--set", "tiny"], ["verify", "--repair"], ["gc"], ["status"]):
        succeeded(fs(*command))
        assert files_in(store / "theirs.lance") == before


@pytest.mark.parametrize("compacts", [False, True])
def test_reads_stay_right_after_another_tool_deletes_rows(store, compacts):
    table = open_store(store).table
    table.delete("slide = 'a' AND (magnification < 20 OR u = 2)")
    if compacts:
        table.optimize.compact_files()
    changed = open_store(store)
    first, second = (changed.read(slide, 20).features.astype(float).mean(0) for slide in "ab")
    scores = {hit["slide"]: hit["score"] for hit in changed.similar_slides("b", magnification=20).to_pylist()}
    assert scores["a"] == pytest.approx(
        first @ second / np.linalg.norm(first) / np.linalg.norm(second), abs=1e-6
    )
    assert changed.records["a"].patches_by_level == {20: len(changed.keys("a", 20))}
    with pytest.raises(IndexError):
        changed.rows.features([("a", np.array([len(changed.keys("a", 20))]), 0)])


def test_the_export_of_a_filtered_store_is_sound(store):
    filtered = open_store(store).filtered(min_tissue=0.5)
    export_features(filtered, "copy", "store", verbose=False)
    assert verify("copy", verbose=False).damage == []
    assert contents("copy") == filtered.scan().read_all().drop_columns("revision")


def test_an_export_never_replaces_a_different_slide(fs, store, quick_ingest, scans, here):
    quick_ingest(scans(0, here / "a.svs"), "theirs")
    before = contents("theirs")
    refused(fs("export", "theirs", "--format", "store", "--overwrite"), "different slide")
    assert contents("theirs") == before


def test_a_renamed_table_is_found_and_gets_its_records_back(fs, ingested, store):
    (store / "tiny.lance").rename(store / "other.lance")
    assert fs("verify").returncode == 1
    succeeded(fs("verify", "--repair"))
    succeeded(fs("gc"))
    assert "All is well" in fs("verify").stdout
    assert open_store(store).record("a").thumbnail == open_store(ingested).record("a").thumbnail


@pytest.fixture
def trainable(here):
    write_rows(here / "labels.csv", ("slide", "y"), *[(f"s{n}", n % 2) for n in range(8)])
    return bags_store("fs-store", [f"s{n}" for n in range(8)])


def test_nothing_of_the_users_is_replaced_unasked(fs, trainable, here, quick_ingest):
    succeeded(fs(*TRAIN))
    succeeded(fs("report"))
    (here / "s1.geojson").write_text("{}")
    before = files_in("fs-report") | {name: Path(name).read_bytes() for name in ("labels.csv", "s1.geojson")}
    succeeded(fs("report", "run"))
    ended = [
        fs("report", "run", "-o", "fs-report"),
        fs("heatmap", "run", "s1", "-o", "."),
        fs("demo", ".", "--quick"),
    ]
    assert {name: Path(name).read_bytes() for name in before} == before
    assert [each.returncode for each in ended] == [1, 1, 1]


def test_a_dry_run_on_a_damaged_store_writes_nothing(fs, store, slides, tiny_encoder):
    min((store / "tiny.lance/_versions").glob("*.manifest")).write_bytes(b"")
    before = files_in(store)
    ended = fs("ingest", slides, "--encoder", tiny_encoder, "--dry-run")
    assert files_in(store) == before
    refused(ended, "fs verify --repair")


def test_a_run_goes_on_wherever_its_features_are(fs, trainable, here, monkeypatch):
    succeeded(fs(*TRAIN))
    predictions = read_rows("run/predictions.csv")
    succeeded(fs("export", "copy", "--format", "store"))
    shutil.move("fs-store", "moved")
    shutil.rmtree("run/fold-1")
    succeeded(fs(*TRAIN, "--store", "copy"))
    assert read_rows("run/predictions.csv") == predictions
    shutil.rmtree("copy")
    refused(fs("report", "run", "-o", "page"), "--store")
    succeeded(fs(*TRAIN, "--store", "moved"))
    (here / "elsewhere").mkdir()
    for name in ("run", "moved"):
        shutil.move(name, here / "elsewhere")
    succeeded(fs("report", "elsewhere/run", "-o", "page"))
    assert len(list(Path("page/pictures").iterdir())) == 8
    bags_store("other", [f"s{n}" for n in range(8)], seed=1)
    refused(fs(*TRAIN[:7], "elsewhere/run", "--folds", 2, "--store", "other"), "other features")


def add_a_slide_and_collect(name="late", **options):
    from featurestore.store.writing import commit

    store = open_store("fs-store")
    commit(store.location, "made", [stage(store, name, {20: (np.zeros((1, 2), int), np.ones((1, 6)))})])
    collect_garbage("fs-store", **options)


def test_a_commit_and_gc_as_training_starts_do_not_strand_it(fs, trainable, monkeypatch):
    import featurestore_trainers

    train = featurestore_trainers.train
    with monkeypatch.context() as patched:
        patched.setattr(
            featurestore_trainers, "train", lambda *a, **k: (add_a_slide_and_collect(), train(*a, **k))[1]
        )
        succeeded(fs(*TRAIN))
    shutil.rmtree("run/fold-1")
    succeeded(fs(*TRAIN))


def test_a_run_outlives_its_version_while_its_slides_are_unchanged(
    fs, quick_ingest, scans, here, monkeypatch
):
    from featurestore_trainers import MODELS

    for number in range(5):
        scans(number, here / f"slides/s{number}.svs")
    write_rows(here / "labels.csv", ("slide", "y"), *[(f"s{n}", n % 2) for n in range(5)])
    quick_ingest([f"slides/s{n}.svs" for n in range(4)])
    build, levels = MODELS["linear"].build, [10]

    def as_the_owner_adds_a_level(*arguments):
        if levels:
            quick_ingest("slides", magnifications=[levels.pop(), 20])
            collect_garbage("fs-store", forget_runs=True)
        build(*arguments)

    monkeypatch.setattr(MODELS["linear"], "build", as_the_owner_adds_a_level)
    succeeded(fs(*TRAIN))
    predictions = read_rows("run/predictions.csv")
    shutil.rmtree("run/fold-1")
    succeeded(fs(*TRAIN))
    assert read_rows("run/predictions.csv") == predictions and len(predictions) == 4


def write_h5(path, name="features", rows=4, **attributes):
    Path(path).parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file[name], file["coords"] = (
            np.arange(rows * 3.0).reshape(rows, 3),
            [[256 * n, 0] for n in range(rows)],
        )
        file.attrs.update(attributes)


def test_importing_again_takes_a_scale_or_a_corrected_level(here):
    write_h5("stamp/a.h5", "feats", tile_size_um=256, unit="um")
    for options, right in (({}, -1), ({"mpp": 0.5}, 512), ({}, 512), ({"mpp": 0.25}, 1024)):
        import_features("stamp", "stamp", "one", **options)
        assert open_store("one").read("a").xy[1, 0] == right
    write_h5("clam/a.h5")
    steps = [
        ({}, 0),
        ({"magnification": 20}, 20),
        ({"magnification": 10, "patch_size_px": 256}, 10),
        ({}, 10),
    ]
    for options, level in steps:
        assert import_features("clam", "clam", "two", **options).failed == {}
        assert (
            open_store("two").magnifications("a") == [level]
            and open_store("two").footprint_px("a", level) == 256
        )
    export_features(open_store("two"), "out", "trident")


def test_a_file_that_cannot_be_imported_fails_alone(fs, here, monkeypatch):
    write_h5("in/good.h5")
    write_h5("in/x.h5")
    write_h5("in/huge.h5", rows=5)
    Path("in/x.h5").rename(os.fsdecode(b"in/bi\xf3psia.h5"))
    Path("in/gone.h5").symlink_to("nowhere")
    read = h5py.Dataset.__getitem__

    def beyond_memory(dataset, key):
        if len(dataset) == 5:
            raise MemoryError
        return read(dataset, key)

    monkeypatch.setattr(h5py.Dataset, "__getitem__", beyond_memory)
    result = json.loads(fs("import", "in", "--format", "clam", "--json").stdout)
    assert result["done"] == ["good"] and sorted(result["failed"]) == ["bi\\xf3psia", "gone", "huge"]


@pytest.mark.parametrize("file_format", ["store", "clam"])
def test_an_interrupted_export_never_looks_whole_and_resumes(fs, trainable, monkeypatch, file_format):
    command, started = ["export", "out", "--format", file_format], []
    method = "scan" if file_format == "store" else "read"
    read = getattr(featurestore.Store, method)

    def interrupted(*arguments):
        started.append(1)
        if len(started) == 5:
            raise KeyboardInterrupt
        return read(*arguments)

    with monkeypatch.context() as patched:
        patched.setattr(featurestore.Store, method, interrupted)
        assert fs(*command).returncode
        use = (
            ["verify", "--store", "out"]
            if file_format == "store"
            else ["import", "out", "--format", "clam", "--store", "back"]
        )
        refused(fs(*use), "only part of an export")
        assert not list(Path("out").glob("*_files"))
        succeeded(fs(*command))
    assert len(started) == 9 and ("8 slides" in fs(*use).stdout or len(open_store("back").records) == 8)
    refused(fs(*command), "not empty")


def test_gc_takes_what_a_killed_index_left(trainable, here):
    (left := here / "fs-store/made.lance/_indices/0000-killed").mkdir(parents=True)
    (left / "auxiliary.idx").write_bytes(b"part")
    collect_garbage("fs-store")
    assert not left.exists()


@pytest.fixture
def one_huge_bag(here):
    uv = featurestore.child_keys(np.zeros((1, 2), int), 8)
    rng, sizes = np.random.default_rng(0), [len(uv) if n == 3 else 4 for n in range(8)]
    levels = {f"s{n}": {20: (uv[:size], rng.normal(size=(size, 8)))} for n, size in enumerate(sizes)}
    write_rows(here / "labels.csv", ("slide", "y"), *[(f"s{n}", n % 2) for n in range(8)])
    return store_of(here / "fs-store", levels, 8)


def test_a_bag_beyond_memory_is_named_with_its_remedy_before_training(fs, one_huge_bag, monkeypatch):
    import psutil

    command = ["train", "abmil", *TRAIN[2:], "--epochs", 1]
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=300_000_000))
    refused(fs(*command), "s3 has 65,536 patches")
    assert not Path("run").exists()
    succeeded(fs(*command, "--max-patches", 500))
    succeeded(fs("heatmap", "run", "s3"))
    assert len(json.loads(Path("run/heatmaps/s3.geojson").read_text())["features"]) == 500


def test_a_huge_heatmap_is_written_in_blocks(fs, one_huge_bag):
    succeeded(fs(*TRAIN))
    succeeded(fs("heatmap", "run", "s3"))
    blocks = json.loads(Path("run/heatmaps/s3.geojson").read_text())["features"]
    rings = np.array([block["geometry"]["coordinates"][0] for block in blocks])
    assert len(blocks) == 128**2 and (rings[:, 2] - rings[:, 0] == 512).all() and rings.max() == 256**2


def test_a_set_that_exists_gives_its_own_recipe(fs, quick_ingest, scans, here):
    quick_ingest(scans(0, here / "a.svs"), name="mine", patch_size_px=128, views=1, dtype="float32")
    succeeded(fs("ingest", scans(1, here / "b.svs"), "--set", "mine", "--magnifications", 20))
    assert open_store("fs-store").slides()["status"].to_pylist() == ["done", "done"]


def test_a_recipe_from_a_later_release_is_named(fs, trainable):
    recipe = json.loads(trainable.recipe.to_json()) | {"stain_rule": "macenko"}
    trainable.table.update_schema_metadata({"featurestore.recipe": json.dumps(recipe)})
    refused(fs("status"), "'stain_rule'")
