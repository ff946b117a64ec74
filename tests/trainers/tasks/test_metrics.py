import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from featurestore_trainers import Case
from featurestore_trainers.tasks import Classification, Survival
from featurestore_trainers.tasks.metrics import summarise
from featurestore_trainers.tasks.survival import c_index


def test_all_75_published_c_indices_are_reproduced(data):
    risks = pd.read_csv(data / "tables/published_risks.csv").groupby(["model", "cohort", "fold"])
    published = pd.read_csv(data / "tables/published_c_index.csv")
    assert len(published) == 75
    for row in published.itertuples():
        fold = risks.get_group((row.model, row.cohort, row.fold))
        assert c_index(fold.survival_months, fold.censorship == 0, fold.risk.to_numpy()) == pytest.approx(
            row.c_index
        )


@pytest.mark.parametrize(
    ("events", "risks", "expected"),
    [
        ([1, 1, 0, 1, 0], [0.9, 0.5, 0.7, 0.5, 0.1], 0.8125),
        ([1, 1, 0, 1, 0], [5, 4, 3, 2, 1], 1),
        ([1, 1, 0, 1, 0], [1, 2, 3, 4, 5], 0),
        ([1, 1, 0, 1, 0], [1, 1, 1, 1, 1], 0.5),
        ([0, 0, 0, 0, 0], [5, 4, 3, 2, 1], None),
    ],
)
def test_known_c_indices(events, risks, expected):
    assert c_index([2, 4, 4, 6, 8], events, np.array(risks, float)) == expected


@given(st.integers(0, 999), st.sampled_from([(), ("a", "b"), ("a", "b", "c")]))
def test_the_bootstraps_weighted_metric_equals_the_library_on_repeated_patients(seed, classes):
    rng = np.random.default_rng(seed)
    patients = [
        Case("", label=rng.choice(classes or [None]), time=rng.integers(4), event=rng.random() < 0.5)
        for _ in range(9)
    ]
    scores, counts = rng.integers(4, size=(9, len(classes) or 1)) / 4, rng.integers(1, 4, 9)
    rows = np.arange(9).repeat(counts)
    task = Classification(classes) if classes else Survival()
    expected = task.measure([patients[row] for row in rows], scores[rows])
    found = task.measure_resamples(patients, scores, counts[None])[0]
    assert np.isnan(found) if expected is None else found == pytest.approx(expected)


def test_a_fold_of_one_class_is_undefined_and_left_out_of_the_mean():
    scores = np.array([[0.9, 0.1], [0.2, 0.8]])
    folds = [
        ([Case(f"{k}{n}", label=c) for n, c in enumerate(labels)], scores)
        for k, labels in enumerate(["ab", "aa"])
    ]
    summary = summarise(folds, Classification(("a", "b")))
    assert (summary["folds"], summary["mean"], summary["accuracy"]["folds"]) == ([1, None], 1, [1, 0.5])
    assert summarise(folds[1:], Classification(("a", "b")))["mean"] is None
