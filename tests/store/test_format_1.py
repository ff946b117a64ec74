"""What the first release wrote, every later one must open whole. The fixtures are never regenerated."""

import json
import shutil

import numpy as np
import pytest

from featurestore import list_sets, open_store, verify
from featurestore.store.writing import commit
from featurestore_trainers import Run, predict
from helpers import TESTS
from made_stores import stage

FIXTURES = TESTS / "fixtures"


# The first has another tissue rule and fewer columns. The second has views, patients and lost patches.
KINDS = pytest.mark.parametrize("kind", ["1", "1-full"])


@KINDS
def test_a_store_of_format_1_opens_whole_and_can_be_added_to(tmp_path, kind):
    folder = shutil.copytree(FIXTURES / f"store-{kind}", tmp_path / "store")
    expected = json.loads((FIXTURES / f"store-{kind}.json").read_text())
    assert list_sets(folder) == sorted(expected) and verify(folder).damage == []
    for name, held in expected.items():
        store = open_store(folder, name)
        assert json.loads(store.recipe.to_json()).items() >= held["recipe"].items()
        assert store.slides().select(list(held["slides"])).to_pydict() == held["slides"]
        for slide, rows in held["rows"].items():
            assert store.scan([slide]).read_all().select(list(rows)).to_pydict() == rows
    store = open_store(folder, "ingested")
    assert store.record("a").thumbnail.startswith(b"\xff\xd8") and store.record("a").mask.startswith(
        b"\x89PNG"
    )
    commit(
        folder,
        "ingested",
        [
            stage(
                store,
                "new",
                {20: (np.zeros((1, 2), int), np.ones((1 + store.recipe.views, store.recipe.width)))},
            )
        ],
    )
    assert verify(folder).damage == [] and "new" in open_store(folder, "ingested").records


@KINDS
def test_a_run_of_format_1_predicts_as_it_did(kind):
    run, store = Run(FIXTURES / f"run-{kind}"), open_store(FIXTURES / f"store-{kind}", "ingested")
    ((patients, scores),) = run.out_of_fold()
    rows = {row["patient"]: row for row in predict(run, store).rows}
    assert [rows[patient.id]["p_1"] for patient in patients] == pytest.approx(scores[:, 1], abs=1e-5)
