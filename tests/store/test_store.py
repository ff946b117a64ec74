import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import duckdb
import lance
import lancedb
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from featurestore import (
    FeatureStoreError,
    NotFoundError,
    UsageError,
    feature_matrix,
    list_sets,
    open_store,
    remove_slides,
)
from featurestore.store import vectors as pages
from featurestore.store import writing
from featurestore.store.writing import commit
from helpers import random_levels
from made_stores import stage, store_of

WIDTH = 24
NAMES = ["plain", 'it\'s "quoted" \\ OR 1=1', "007", "schnitt-ü.1"]


def random_slides(seed=0):
    rng = np.random.default_rng(seed)
    return {name: random_levels(rng, WIDTH) for name in NAMES}


@pytest.fixture(scope="module", params=["as written", "compacted", "compacted, with deletions"])
def filled(request, tmp_path_factory):
    folder, slides = tmp_path_factory.mktemp("store"), random_slides()
    store_of(folder, {"gone": slides["plain"], **slides}, WIDTH)
    if request.param != "as written":
        lancedb.connect(folder).open_table("made").optimize()
        assert len(open_store(folder).table.get_fragments()) == 1
    remove_slides(open_store(folder), ["gone"])
    if request.param == "compacted":
        open_store(folder).table.optimize.compact_files(materialize_deletions_threshold=0)
    return open_store(folder), slides


def test_whole_levels_come_back_in_z_order(filled):
    store, slides = filled
    assert store.slides()["slide"].to_pylist() == sorted(NAMES)
    for slide, levels in slides.items():
        for level, (uv, features) in levels.items():
            bag = store.read(slide, level)
            assert np.array_equal(bag.uv, uv) and np.array_equal(bag.features, features)
            assert np.array_equal(bag.xy, uv * 256 * 20 / level)


@given(
    st.lists(st.tuples(st.sampled_from(NAMES), st.lists(st.tuples(*[st.integers(-1, 12)] * 2))), min_size=1)
)
def test_lookup_agrees_with_a_dictionary(filled, requests):
    store, slides = filled
    known = {
        (s, *key): row
        for s in NAMES
        for key, row in zip(slides[s][20][0].tolist(), slides[s][20][1], strict=True)
    }
    asked = [(number, (slide, *key)) for number, (slide, keys) in enumerate(requests) for key in keys]
    expected = [(position, number, key) for position, (number, key) in enumerate(asked) if key in known]
    found = store.lookup(requests, 20, missing="skip")
    assert found.asked.tolist() == [position for position, _, _ in expected]
    assert found.request.tolist() == [number for _, number, _ in expected]
    assert found.features.tolist() == [known[key].tolist() for _, _, key in expected]


def test_children_name_their_parents(filled):
    store, slides = filled
    parents = slides["plain"][10][0][::-1]
    children = store.children("plain", 10, parents)
    assert np.array_equal(children.uv // 2, parents[children.parent])
    assert len(children) == len(slides["plain"][20][0])
    assert np.array_equal(children.features, store.read("plain", 20, uv=children.uv).features)


def test_a_region_takes_the_patches_that_overlap_it(filled):
    store, slides = filled
    expected = [key for key in slides["007"][20][0].tolist() if 1 <= key[0] <= 6 and 2 <= key[1] <= 7]
    assert store.read("007", 20, region=(300, 512, 1237, 1536)).uv.tolist() == expected


def test_scan_streams_the_chosen_rows(filled):
    store, slides = filled
    rows = store.scan([NAMES[1]], 10, ["u", "feature"]).read_all()
    assert rows.column_names == ["u", "feature"]
    assert np.array_equal(feature_matrix(rows), slides[NAMES[1]][10][1])
    assert store.scan().read_all().num_rows == store.table.count_rows()


def test_cold_reads_on_threads_give_the_same(filled, monkeypatch):
    store, slides = filled
    monkeypatch.setattr(pages, "_COLD_REQUEST_S", -1)
    found = store.lookup([(slide, slides[slide][20][0]) for slide in NAMES], 20)
    assert np.array_equal(found.features, np.concatenate([slides[slide][20][1] for slide in NAMES]))


def test_reads_that_cross_pages_equal_lances_own(tmp_path):
    rng = np.random.default_rng(0)
    store = store_of(tmp_path, {"big": random_levels(rng, 2048, 14000, 300)}, 2048)
    assert len(store.rows._features._pages_of(store.table.get_fragments()[0], 0).first_rows) > 1
    by_lance = feature_matrix(store.table.to_table(filter="magnification = 20"))
    assert np.array_equal(store.read("big", 20).features, by_lance)
    rows = rng.integers(len(by_lance), size=300)
    assert np.array_equal(store.read("big", 20, uv=store.keys("big", 20)[rows]).features, by_lance[rows])


def test_wrong_names_list_the_nearest(filled):
    store, _ = filled
    with pytest.raises(NotFoundError, match="Nearest: plain"):
        store.read("PLAIM", 20)
    with pytest.raises(NotFoundError, match="Its levels: 5×, 10×, 20×"):
        store.read("plain", 40)
    with pytest.raises(NotFoundError, match=r"no patch \(99, 0\).*nearest is"):
        store.read("plain", 20, uv=[(99, 0)])
    with pytest.raises(NotFoundError, match="Its sets: made"):
        open_store(store.location, "maid")


def test_a_missing_store_is_named_and_not_created(tmp_path):
    with pytest.raises(NotFoundError, match="no store at"):
        open_store(tmp_path / "none")
    assert not (tmp_path / "none").exists()


def test_several_sets_need_a_name_and_foreign_tables_are_not_sets(tmp_path):
    store_of(tmp_path, random_slides(), WIDTH, "one")
    lancedb.connect(tmp_path).create_table("notes", [{"a": 1}])
    assert open_store(tmp_path).name == "one"
    store_of(tmp_path, random_slides(), WIDTH, "two")
    assert list_sets(tmp_path) == ["one", "two"]
    with pytest.raises(UsageError, match="`feature_set`: one, two"):
        open_store(tmp_path)


def test_a_store_is_a_snapshot_and_pickles_as_one(tmp_path):
    old, new = random_slides(0), random_slides(1)
    store = store_of(tmp_path, old, WIDTH)
    commit(tmp_path, "made", [stage(store, "plain", new["plain"], store.records["plain"].revision)])
    assert len(pickle.dumps(store)) < 400
    for snapshot in (store, pickle.loads(pickle.dumps(store)), open_store(tmp_path, version=store.version)):
        assert np.array_equal(snapshot.read("plain", 20).features, old["plain"][20][1])
        assert snapshot.slides()["status"].to_pylist() == ["done"] * 4
    assert np.array_equal(open_store(tmp_path).read("plain", 20).features, new["plain"][20][1])
    assert open_store(tmp_path).catalog.count_rows() == 4


def test_a_newer_format_is_refused(tmp_path):
    store_of(tmp_path, random_slides(), WIDTH).table.update_schema_metadata({"featurestore.format": "3"})
    with pytest.raises(FeatureStoreError, match=r"format 3.*Upgrade"):
        open_store(tmp_path, "made")


def test_a_data_file_cut_short_is_an_error_not_wrong_numbers(tmp_path):
    store = store_of(tmp_path, {"plain": random_slides()["plain"]}, WIDTH)
    store.read("plain", 20)
    next((tmp_path / "made.lance/data").iterdir()).write_bytes(b"")
    for reader in (store, open_store(tmp_path)):
        with pytest.raises(FeatureStoreError, match="damaged"):
            reader.read("plain", 20)


def test_racing_writers_store_a_slide_once(tmp_path):
    store = store_of(tmp_path, {}, WIDTH)
    levels = random_slides()["plain"]
    updates = [[stage(store, "same", levels), stage(store, f"own-{n}", levels)] for n in range(6)]
    with ThreadPoolExecutor(6) as threads:
        lost = list(threads.map(lambda batch: commit(tmp_path, "made", batch), updates))
    assert sorted(map(len, lost)) == [0, 1, 1, 1, 1, 1]
    store = open_store(tmp_path)
    assert store.table.count_rows() == 7 * sum(len(uv) for uv, _ in levels.values())
    assert store.catalog.count_rows() == 7


def test_a_crash_before_the_commit_leaves_the_slide_undone(tmp_path, monkeypatch):
    store = store_of(tmp_path, {}, WIDTH)
    levels = random_slides()["plain"]
    with monkeypatch.context() as patched:
        patched.setattr(writing, "_swap_rows", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            commit(tmp_path, "made", [stage(store, "s", levels)])
    assert open_store(tmp_path).slides().num_rows == 0
    commit(tmp_path, "made", [stage(store, "s", levels)])
    assert open_store(tmp_path).slides().num_rows == open_store(tmp_path).catalog.count_rows() == 1


def test_lancedb_and_duckdb_read_the_store_alone(filled):
    store, slides = filled
    table = lancedb.connect(store.location).open_table("made")
    rows = table.search().where("slide = 'plain' AND magnification = 20").to_arrow()
    assert np.array_equal(rows["feature"].to_pylist(), slides["plain"][20][1])
    keys = lance.dataset(store.location / "made.lance").scanner(["slide", "magnification"]).to_reader()
    count = duckdb.from_arrow(keys).filter("slide = '007' AND magnification = 5").count("*").fetchall()
    assert count == [(len(slides["007"][5][0]),)]


def test_reading_loads_no_heavy_library(filled):
    program = (
        "import sys, featurestore; store = featurestore.open_store(sys.argv[1]); store.slides();"
        "store.read('plain', 20); print({'torch', 'ray', 'timm', 'openslide'} & sys.modules.keys())"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", program, filled[0].location], text=True) == "set()\n"
    )
