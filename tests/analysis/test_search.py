import json
import shutil

import lancedb
import numpy as np
import PIL.Image
import pytest
from hypothesis import given
from hypothesis import strategies as st

from featurestore import FeatureStoreError, build_index, collect_garbage, open_store, remove_slides, verify
from featurestore.analysis import search as searching
from featurestore.slides.slide import Slide
from featurestore.store.writing import commit
from helpers import cosines, random_levels, write_rows
from made_stores import stage, store_of

SLIDES = [f"TCGA-AA-000{number // 2}-01Z-00-DX{number % 2}" for number in range(8)] + ["it's"]


def plain_search(store, vector, k, level=None, slides=None, per_slide=None):
    rows = [row for row in store.scan(slides).read_all().to_pylist() if level in (None, row["magnification"])]
    scores = cosines([row["feature"] for row in rows], [vector] * len(rows)) if rows else np.empty(0)
    hits = []
    for number in np.argsort(-scores):
        key = tuple(rows[number][name] for name in ("slide", "magnification", "u", "v"))
        if len(hits) < k and sum(hit[0] == key[0] for hit in hits) < (per_slide or k):
            hits.append(key)
    return hits


def keys(hits):
    return list(zip(*(hits[name].to_pylist() for name in ("slide", "magnification", "u", "v")), strict=True))


def made(folder, width):
    rng = np.random.default_rng(0)
    return store_of(folder, {slide: random_levels(rng, width) for slide in SLIDES}, width)


@pytest.fixture(scope="module", params=["as written", "compacted, with a slide removed"])
def store(request, tmp_path_factory):
    store = made(tmp_path_factory.mktemp("search"), 12)
    if request.param != "as written":
        lancedb.connect(store.location).open_table("made").to_lance().optimize.compact_files(
            target_rows_per_fragment=200
        )
        remove_slides(open_store(store.location), [SLIDES[3]])
    build_index(open_store(store.location), verbose=False)
    return open_store(store.location)


@given(
    st.integers(0, 99),
    st.integers(1, 60),
    st.sampled_from([None, 5, 20]),
    st.sampled_from([None, 1, 3]),
    st.data(),
)
def test_search_equals_a_plain_loop_with_the_index_and_without(store, seed, k, level, per_slide, draws):
    slides = draws.draw(st.none() | st.lists(st.sampled_from(sorted(store.placements)), unique=True))
    vector = np.random.default_rng(seed).standard_normal(12)
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(searching, "MAX_EXACT_VALUES", draws.draw(st.sampled_from([0, 10**9])))
        hits = store.search(vector, k, magnification=level, slides=slides, per_slide=per_slide)
    assert keys(hits) == plain_search(store, vector, k, level, slides, per_slide)


def test_a_patch_finds_itself_and_can_leave_out_its_slide_or_patient(store):
    key = (SLIDES[0], 10.0, *store.keys(SLIDES[0], 10)[2].tolist())
    everything = store.search(key, 999)
    assert keys(everything)[0] == key and everything["score"][0].as_py() == pytest.approx(1)
    assert set(everything["magnification"].to_pylist()) == {10}
    for exclude, gone in (("slide", SLIDES[:1]), ("patient", SLIDES[:2])):
        assert keys(store.search(key, 999, exclude=exclude)) == [
            hit for hit in keys(everything) if hit[0] not in gone
        ]
    assert store.patch_at(*key[:2], key[2] * 512 + 511, key[3] * 512) == key


def test_rows_added_after_the_index_are_found_and_removed_ones_are_not(tmp_path, monkeypatch):
    monkeypatch.setattr(searching, "MAX_EXACT_VALUES", 0)
    before, rng = made(tmp_path, 512), np.random.default_rng(1)
    version, gone = before.version, before.read(SLIDES[0], 20).features[0]
    assert (
        build_index(before, verbose=False).added_rows == before.table.count_rows()
        and before.version == version
    )
    new = random_levels(rng, 512)
    commit(tmp_path, "made", [stage(before, "new", new)])
    remove_slides(open_store(tmp_path), SLIDES[:1])
    for added in (sum(len(uv) for uv, _ in new.values()), 0):
        store = open_store(tmp_path)
        assert store.table.has_index and keys(store.search(new[20][1][3], 1)) == [("new", 20, *new[20][0][3])]
        # Among noise an index finds nearly the best, and not always the very best.
        assert set(keys(store.search(gone, 5))) <= set(plain_search(store, gone, 12))
        assert keys(store.search(gone, 5, exact=True)) == plain_search(store, gone, 5)
        assert build_index(store, verbose=False).added_rows == added
        collect_garbage(tmp_path)
    assert verify(tmp_path, verbose=False).damage == []


def test_slides_are_ranked_by_their_mean(store):
    means = {slide: store.read(slide, 20).features.mean(0, float) for slide in store.placements}
    others = [slide for slide in means if slide != "it's"]
    scores = cosines([means[slide] for slide in others], [means["it's"]] * len(others))
    hits = store.similar_slides("it's", 3)
    assert hits["slide"].to_pylist() == [others[n] for n in np.argsort(-scores)[:3]]
    assert hits["score"].to_pylist() == pytest.approx(sorted(scores)[::-1][:3], abs=1e-4)


@pytest.mark.parametrize(
    ("query", "options", "words"),
    [
        (np.ones(5), {}, "has 12 numbers"),
        (np.zeros(12), {}, "not all zeros"),
        (np.full(12, np.nan), {}, "finite"),
        (np.ones(12), {"magnification": 40}, "Its levels: 5×"),
        (np.ones(12), {"slides": ["its"]}, "Nearest: it's"),
        (np.ones(12), {"exclude": "slide"}, "stored slide"),
        (("it's", 5, 0, 0), {"exclude": "patient"}, "patient is unknown"),
    ],
)
def test_a_wrong_query_says_why(store, query, options, words):
    with pytest.raises(FeatureStoreError, match=words):
        store.search(query, **options)


def test_the_command_takes_every_kind_of_query(fs, ingested, slides, tiny_encoder, tmp_path):
    def hits(*arguments):
        return json.loads(fs("search", *arguments, "--store", ingested, "--json").stdout)

    with Slide(slides / "b.svs") as slide:
        PIL.Image.fromarray(slide.read_cell(256, 256, 3, 2)).save(tmp_path / "q.png")
    np.save(tmp_path / "q.npy", open_store(ingested).read("b", 20, uv=[(3, 2)]).features)
    expected = hits("b", "--at", "20,3,2", "-k", 1)
    assert expected == [
        {"slide": "b", "magnification": 20, "u": 3, "v": 2, "x": 768, "y": 512, "score": pytest.approx(1)}
    ]
    for query in (
        ["b.svs", "--point", "800,600"],
        ["--vector", tmp_path / "q.npy"],
        ["--image", tmp_path / "q.png", "--encoder", tiny_encoder],
    ):
        assert hits(*query, "-k", 1) == [expected[0] | {"score": pytest.approx(1, abs=1e-5)}]
    labels = write_rows(
        tmp_path / "l.csv", ("patient", "slide", "grade"), ("p", "a", 3), ("p", "b", 1), ("q", "c", 1)
    )
    query = ["b", "--at", "20,3,2", "--labels", labels, "--per-slide", 1]
    assert [hit["slide"] for hit in hits(*query, "--where", "grade>2")] == ["a"]
    assert [hit["slide"] for hit in hits(*query, "--exclude", "patient")] == ["c"]
    assert sorted(hit["slide"] for hit in hits("b")) == ["a", "c"]
    full = hits("b", "--at", "20,3,2", "-k", 500, "--min-tissue", 0.99)
    assert (
        len(full) == open_store(ingested).filtered(min_tissue=0.99).scan(magnification=20).read_all().num_rows
    )


def test_a_contact_sheet_shows_real_pixels_or_says_that_it_cannot(fs, ingest, slides, tmp_path):
    from featurestore.reports import contact_sheet

    path = shutil.copy(slides / "c.svs", tmp_path)
    ingest(path, tmp_path / "store", magnifications=[10])
    store, patches = open_store(tmp_path / "store"), [(("c", 10, 2, 1), "Query")]
    with Slide(slides / "c.svs") as slide:
        assert np.array_equal(
            contact_sheet(store, patches).axes[0].images[0].get_array(), slide.read_cell(512, 256, 2, 1)
        )
    shutil.copy(slides / "a.svs", path)
    assert "no slide file" in contact_sheet(store, patches).axes[0].texts[0].get_text()
    assert (
        fs("search", "c", "--at", "10,2,1", "--store", store.location, "-o", tmp_path / "s.png").returncode
        == 0
    )
    assert PIL.Image.open(tmp_path / "s.png").width > 1000
