"""verify, repair and gc, and the store under any order of changes."""

import errno
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import lancedb
import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from featurestore import (
    FeatureStoreError,
    IngestResult,
    Recipe,
    collect_garbage,
    open_store,
    remove_slides,
    repair,
    verify,
)
from featurestore.encoders.engines import plan_engine
from featurestore.encoders.resolve import resolve_encoder
from featurestore.ingest import plan_ingest
from featurestore.ingest.worker import Setup, Worker
from featurestore.store import locations, tables
from featurestore.store.publishing import Publisher
from featurestore.store.writing import commit, create_set
from featurestore_trainers import LabelColumns, train
from helpers import contents, random_levels
from made_stores import stage, store_of

RNG = np.random.default_rng(0)


@pytest.fixture
def store(ingested, tmp_path):
    return shutil.copytree(ingested, tmp_path / "store")


def data_file(folder, slide):
    fragment = open_store(folder).placements[slide].extents[0].fragment
    return folder / "tiny.lance/data" / fragment.metadata.files[0].path


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 0x10
    path.write_bytes(data)


def newest_manifest(folder, name):
    return folder / max(tables.manifests(folder, name).items())[1]


def feature_offset(folder, slide):
    return (
        data_file(folder, slide).read_bytes().index(open_store(folder).read(slide, 20).features[3].tobytes())
    )


@pytest.mark.parametrize(
    "harm", ["emptied", "deleted", "flipped feature", "flipped footer", "compacted and flipped"]
)
def test_a_damaged_slide_is_named_set_aside_and_alone_redone(fs, ingest, ingested, slides, store, harm):
    if harm.startswith("compacted"):
        open_store(store).table.optimize.compact_files()
    path = data_file(store, "b")
    if harm in ("emptied", "deleted"):
        path.write_bytes(b"") if harm == "emptied" else path.unlink()
    else:
        flip(path, -2 if harm == "flipped footer" else feature_offset(store, "b"))
    damaged = path.exists() and path.read_bytes()

    ended = fs("verify", "--store", store)
    assert ended.returncode == 1 and ended.stdout.startswith("damaged  b: ") and "in 1 place" in ended.stdout
    assert fs("verify", "--store", store, "--repair").returncode == 0
    collect_garbage(store)
    assert [kept.read_bytes() for kept in (store / "_damaged").rglob("*/data/*")] == (
        [] if harm == "deleted" else [damaged]
    )
    assert open_store(store).slides()["status"].to_pylist() == ["done", "failed", "done"]
    assert ingest(slides, store).done == ["b"]
    assert contents(store) == contents(ingested) and verify(store).damage == []


@pytest.mark.parametrize("after_gc", [False, True])
@pytest.mark.parametrize("table", ["tiny", "slides"])
def test_an_emptied_newest_manifest_loses_no_slide(fs, ingested, store, table, after_gc):
    if after_gc:
        collect_garbage(store)
    newest_manifest(store, table).write_bytes(b"")
    assert "fs verify --repair" in fs("status", "--store", store).stderr
    assert [(damage.table, damage.is_manifest) for damage in verify(store).damage] == [(table, True)]
    repair(store)
    assert contents(store) == contents(ingested) and verify(store).damage == []
    assert open_store(store).record("b") == open_store(ingested).record("b")


def test_ingest_itself_gets_past_an_emptied_manifest(ingest, slides, store):
    newest_manifest(store, "tiny").write_bytes(b"")
    assert len(ingest(slides, store).unchanged) == 3


@pytest.mark.parametrize("harm", ["emptied", "flipped thumbnail"])
def test_damaged_records_leave_the_features_readable(ingest, ingested, slides, store, harm):
    thumbnail = open_store(store).record("b").thumbnail
    path = next(path for path in (store / "slides.lance/data").iterdir() if thumbnail in path.read_bytes())
    path.write_bytes(b"") if harm == "emptied" else flip(path, path.read_bytes().index(thumbnail) + 900)
    assert [damage.table for damage in repair(store).damage] == ["slides"]
    assert contents(store) == contents(ingested)
    assert "b" in ingest(slides, store).done
    assert open_store(store).record("b").thumbnail == thumbnail


def test_any_flipped_byte_is_found(store):
    path = data_file(store, "a")
    whole = path.read_bytes()
    for at in [*RNG.integers(len(whole), size=20), *RNG.integers(len(whole) - 2500, len(whole), 60)]:
        flip(path, at)
        found = verify(store, verbose=False).damage
        assert [damage.slide for damage in found] == ["a"]
        path.write_bytes(whole)


@pytest.mark.parametrize("problem", ["not finite", "stored twice", "do not nest"])
def test_wrong_rows_are_found_even_with_a_right_checksum(tmp_path, problem):
    levels = random_levels(RNG, 4)
    uv, features = levels[20]
    if problem == "not finite":
        features[0, 0] = np.inf
    else:
        uv[-1] = uv[-2] if problem == "stored twice" else (99, 99)
    store_of(tmp_path, {"good": random_levels(RNG, 4), "bad": levels}, 4, tissue_rule="any")
    (damage,) = verify(tmp_path).damage
    assert damage.slide == "bad" and problem in damage.problem


def test_gc_spares_a_running_writer_and_then_takes_its_orphans(tmp_path):
    store = store_of(tmp_path, {"old": random_levels(RNG, 4)}, 4)
    with Publisher(store, IngestResult("", "")) as publisher:
        update = stage(store, "new", random_levels(RNG, 4))
        stage(store, "abandoned", random_levels(RNG, 4))
        result = collect_garbage(tmp_path)
        assert (result.busy, result.orphans) == (["made"], 0)
        publisher.add(update, 1)
    assert collect_garbage(tmp_path).orphans == 1
    assert (verify(tmp_path).slides, verify(tmp_path).damage) == (2, [])


def test_a_fragment_that_gc_took_is_never_committed(tmp_path):
    store = store_of(tmp_path, {}, 4)
    update = stage(store, "late", random_levels(RNG, 4))
    collect_garbage(tmp_path)
    with pytest.raises(FileNotFoundError):
        commit(tmp_path, "made", [update])
    assert not open_store(tmp_path).records


def test_gc_spares_the_version_that_a_run_rests_on(fs, planted, tmp_path):
    folder = shutil.copytree(planted[0].location, tmp_path / "store")
    (run,) = train("linear", open_store(folder), planted[1], tmp_path / "run", LabelColumns("kind"), folds=2)
    remove_slides(open_store(folder), ["s7.0"])
    assert "for training runs" in fs("gc", "--store", folder).stdout
    assert len(open_store(folder, version=run.settings.store_version).read("s7.0", 20))
    assert collect_garbage(folder, forget_runs=True).freed_bytes > 0
    with pytest.raises(FeatureStoreError, match="has dropped it"):
        open_store(folder, version=run.settings.store_version)


def test_racing_creators_make_one_empty_set(tmp_path):
    for attempt in range(10):
        with ThreadPoolExecutor(6) as threads:
            list(threads.map(create_set, [tmp_path / str(attempt)] * 6, ["s"] * 6, [Recipe(width=4)] * 6))
        assert [list(tables.manifests(tmp_path / str(attempt), name)) for name in ("s", "slides")] == [
            [1],
            [1],
        ]


@pytest.mark.parametrize("flaw", ["no hard links", "overwrites"])
def test_a_place_that_cannot_commit_atomically_is_refused_before_any_work(
    ingest, slides, tmp_path, monkeypatch, flaw
):
    class Files:
        def put(self, *_, **__):
            if flaw == "no hard links":
                raise OSError(errno.EOPNOTSUPP, "Operation not supported")

        def delete(self, _):
            pass

    monkeypatch.setattr(locations, "files_of", lambda _: Files())
    with pytest.raises(FeatureStoreError, match="commit atomically"):
        ingest(slides, tmp_path)
    assert list(tmp_path.iterdir()) == []


class StoreAgainstDictionary(RuleBasedStateMachine):
    """The real plan, worker and commits, without Ray between them. A slide is one of three pictures."""

    names = st.sampled_from(["a", "b'", "c"])

    def __init__(self, folder, pictures, engine, encoder, features):
        super().__init__()
        self.folder, self.pictures, self.engine, self.encoder, self.features = (
            folder,
            pictures,
            engine,
            encoder,
            features,
        )
        self.root, self.expected = folder / "store", {}

    @rule(slide=names, picture=st.sampled_from("abc"), level=st.sampled_from([2.5, 5.0, 10.0]))
    def ingest_add_a_level_or_replace(self, slide, picture, level):
        path = shutil.copy(self.pictures / f"{picture}.svs", self.folder / f"{slide}.svs")
        plan = plan_ingest(path, self.root, encoder=self.encoder, magnifications=[level], verbose=False)
        store, worker = create_set(self.root, "tiny", plan.sets["tiny"].recipe), Worker()
        with Publisher(store, IngestResult("", "")) as publisher:
            worker.start(
                Setup({"tiny": self.engine}, pickle.dumps({"tiny": store}), publisher.lease_path, [], False),
                1,
            )
            for job in plan.jobs:
                publisher.add(*worker.run(job)[0].updates[0])
        self.expected[slide] = picture, self.expected.get(slide, ("", set()))[1] | {level}

    @rule(slide=names)
    def remove(self, slide):
        if self.expected.pop(slide, None):
            remove_slides(open_store(self.root), [slide])

    @precondition(lambda self: self.root.exists())
    @rule(rows=st.sampled_from([7, 20, None]), table=st.sampled_from(["tiny", "slides"]))
    def compact_as_an_outsider(self, rows, table):
        opened = lancedb.connect(self.root).open_table(table)
        opened.to_lance().optimize.compact_files(target_rows_per_fragment=rows) if rows else opened.optimize()

    @precondition(lambda self: self.root.exists())
    @rule()
    def collect(self):
        collect_garbage(self.root)

    @precondition(lambda self: self.root.exists())
    @invariant()
    def equals_the_dictionary(self):
        store = open_store(self.root)
        assert store.records.keys() == self.expected.keys()
        rows = [self.features.read_table(picture, levels) for picture, levels in self.expected.values()]
        for slide, expected in zip(self.expected, rows, strict=True):
            assert store.read_table(slide).drop_columns("slide") == expected.drop_columns("slide")
        assert store.table.count_rows() == sum(map(len, rows))
        assert verify(self.root, verbose=False).damage == []


def test_any_order_of_changes_equals_a_dictionary(ingested, slides, tiny_encoder, tmp_path_factory):
    engine = plan_engine(resolve_encoder(tiny_encoder), 256, "cpu", tmp_path_factory.mktemp("engine"))
    run_state_machine_as_test(
        lambda: StoreAgainstDictionary(
            tmp_path_factory.mktemp("machine"), slides, engine, tiny_encoder, open_store(ingested)
        ),
        settings=settings(max_examples=14, stateful_step_count=14),
    )
