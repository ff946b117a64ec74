"""Augmented views and patch filters, from ingest to training."""

import shutil

import numpy as np
import pytest
import torch

from featurestore import NotFoundError, Store, draw_tissue, open_store, verify, write_slide
from featurestore.embed.views import augmented
from featurestore.interop import export_features
from featurestore.slides.patches import Patch
from featurestore_trainers import BagDataset, LabelColumns, predict, train
from helpers import contents, write_rows


@pytest.fixture(scope="module")
def cohort(ingest, slides, tmp_path_factory):
    """Eight patients. The first has two slides, and the last one's is a copy of the second's."""
    folder = tmp_path_factory.mktemp("views")
    shutil.copy(slides / "a.svs", folder / "s0.svs")
    for number in range(1, 8):
        write_slide(folder / f"s{number}.svs", draw_tissue(1024, 768, number, foci=number % 2))
    shutil.copy(folder / "s1.svs", folder / "s8.svs")
    table = write_rows(
        folder / "t.csv", ("slide", "patient"), *((f"s{n}", f"p{n * (n != 2)}") for n in range(9))
    )
    ingest(folder, folder / "store", views=2, slide_table=table, magnifications=[20])
    ingest(folder, folder / "store", views=2, magnifications=[10])
    labels = write_rows(folder / "l.csv", ("slide", "y"), *((f"s{n}", n % 2 + (n == 8)) for n in range(9)))
    return open_store(folder / "store"), labels


def test_views_take_every_pose_and_keep_the_tissue():
    pixels = np.full((4, 4, 3), (200, 140, 180), np.uint8)
    pixels[0, 1] = 0
    views = [augmented(Patch(20, u, 0, pixels), 1) for u in range(80)]
    assert len({int(view.sum(2).argmin()) for view in views}) == 8
    colours = np.array([np.median(view, (0, 1)) for view in views])
    assert (colours.std(0) > 8).all() and np.allclose(colours.mean(0), (200, 140, 180), atol=8)
    assert np.array_equal(views[5], augmented(Patch(20, 5, 0, pixels), 1))


def test_views_are_stored_beside_unchanged_plain_features(cohort, ingested, tmp_path):
    store, _ = cohort
    plain, first, second = (store.read("s0", 20, view=view).features for view in range(3))
    assert np.array_equal(plain, open_store(ingested).read("a", 20).features)
    assert (plain != first).any(1).all() and (first != second).any(1).all()
    assert np.array_equal(store.read("s1", 10, view=2).features, store.read("s8", 10, view=2).features)
    assert verify(store.location).damage == []
    export_features(store, tmp_path / "copy", "store")
    assert contents(tmp_path / "copy") == contents(store.location)
    with pytest.raises(NotFoundError, match="views 0 to 2"):
        store.read("s0", 20, view=3)
    torch.manual_seed(0)
    drawn = {BagDataset(store, ["s0"], 20, augment=True)[0][0].features.numpy().tobytes() for _ in range(20)}
    assert drawn == {each.tobytes() for each in (plain, first, second)}


def test_training_draws_views_and_evaluation_does_not(cohort, tmp_path, monkeypatch):
    (store, labels), lookup, asked = cohort, Store.lookup, []

    def spy(self, requests, magnification, missing="error", view=0):
        asked.extend(np.ravel(view).tolist())
        return lookup(self, requests, magnification, missing, view)

    monkeypatch.setattr(Store, "lookup", spy)
    (run,) = train(
        "abmil", store, labels, tmp_path / "run", LabelColumns("y"), folds=2, options={"epochs": 3}
    )
    assert set(asked) == {0, 1, 2}
    asked.clear()
    rows = {row["patient"]: row["p_1"] for row in predict(run, store, fold=0).rows}
    patients, scores = run.out_of_fold()[0]
    assert [rows[patient.id] for patient in patients] == pytest.approx(scores[:, 1], abs=1e-5)
    train(
        "abmil",
        store,
        labels,
        tmp_path / "plain",
        LabelColumns("y"),
        folds=2,
        options={"epochs": 1},
        views=False,
    )
    assert set(asked) == {0}


def test_stated_patients_and_copies_never_straddle_a_fold(cohort, tmp_path):
    store, labels = cohort
    write_rows(tmp_path / "splits_0.csv", ("train", "test"), ("s8", "s1"), ("s3", "s4"), ("s2", ""))
    (run,) = train(
        "linear", store, labels, tmp_path / "run", LabelColumns("y"), splits=tmp_path / "splits_0.csv"
    )
    assert run.patients["p0"].slides == ("s0", "s2")
    assert (run.settings.folds[0].train, run.settings.folds[0].overlap) == (("p0", "p3"), ("p8",))


def test_a_runs_filter_holds_in_prediction_on_stores_and_files(fs, cohort, tiny_encoder, tmp_path):
    from featurestore_trainers import Run

    store, labels = cohort
    options = ["--labels", labels, "--target", "y", "--folds", 2, "--epochs", 1, "--store", store.location]
    assert fs("train", "abmil", *options, "--min-tissue", 0.7, "--out", tmp_path / "run").returncode == 0
    assert (
        "pass the filter"
        in fs("train", "abmil", *options, "--min-sharpness", 1, "--out", tmp_path / "x").stderr
    )
    run, path = Run(tmp_path / "run"), store.records["s3"].path
    (on_file,) = predict(run, [path], encoder=tiny_encoder).rows
    assert on_file["p_1"] == pytest.approx(
        {row["patient"]: row["p_1"] for row in predict(run, store).rows}["p3"]
    )
    run.settings.patch_filter = store.patch_filter
    assert predict(run, [path], encoder=tiny_encoder).rows[0]["p_1"] != pytest.approx(on_file["p_1"])
