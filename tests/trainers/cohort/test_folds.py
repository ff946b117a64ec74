from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from featurestore import FeatureStoreError
from featurestore_trainers import Case, LabelColumns, make_folds, read_labels, read_splits
from helpers import write_rows


@given(st.integers(20, 80), st.integers(2, 5), st.integers(0, 99), st.booleans())
def test_folds_part_the_patients_and_keep_groups_whole(count, folds, seed, grouped):
    patients = {
        str(n): Case(str(n), label="ab"[n % 3 > 0], group=str(n % 7) if grouped else None)
        for n in range(count)
    }
    made = make_folds(list(patients.values()), folds, seed)
    assert Counter(patient for fold in made for patient in fold.test) == Counter(patients.keys())
    for fold in made:
        assert sorted(fold.train + fold.test) == sorted(patients)
        assert not {patients[p].group for p in fold.train} & {patients[p].group for p in fold.test} - {None}
    rare = [sum(patients[p].label == "a" for p in fold.test) for fold in made]
    assert grouped or max(rare) - min(rare) <= 1


@pytest.mark.parametrize(("cohort", "leaked"), [("tcga-lung", 7), ("tcga-kidney", 4)])
def test_published_subtype_folds_lose_their_leaks(data, cohort, leaked):
    patients = read_labels(
        data / "cohorts" / cohort / "labels.csv.zip", LabelColumns("oncotree_code")
    ).patients
    folds = read_splits(data / "cohorts" / cohort / "splits-subtype", patients)
    assert len(folds) == 10 and len(set(folds[0].overlap) & set(folds[0].test)) == leaked
    for fold in folds:
        assert len({*fold.train, *fold.validation, *fold.test}) == len(
            fold.train + fold.validation + fold.test
        )


def test_published_survival_folds_test_on_val(data):
    patients = read_labels(
        data / "cohorts/tcga-kidney/labels.csv.zip", LabelColumns("oncotree_code")
    ).patients
    folds = read_splits(data / "cohorts/tcga-kidney/splits-survival-kirc", patients)
    assert len(folds) == 5 and all(fold.test and not fold.validation and not fold.overlap for fold in folds)


def test_ragged_and_boolean_split_files_agree(tmp_path):
    patients = [Case(name, (f"{name}.x",)) for name in ("007", "7", "NA", "1e5")]
    ragged = write_rows(
        tmp_path / "splits_0.csv",
        ("", "train", "val", "test"),
        (0, "007", "NA", "1e5.x.svs"),
        (1, "7.x", "", ""),
    )
    rows = [
        ("007", True, False, False),
        ("7", True, False, False),
        ("NA", False, True, False),
        ("1e5", False, False, True),
    ]
    boolean = write_rows(tmp_path / "splits_0_bool.csv", ("", "train", "val", "test"), *rows)
    (fold,) = read_splits(tmp_path, patients)
    assert (fold.train, fold.validation, fold.test) == (("007", "7"), ("NA",), ("1e5",))
    assert read_splits(boolean, patients) == [fold]
    with pytest.raises(FeatureStoreError, match="none of the labelled"):
        read_splits(ragged, [Case("other")])


def test_site_comes_from_the_barcode(tmp_path):
    path = write_rows(tmp_path / "t.csv", ("case_id", "y"), ("tcga-aa-0001", 1), ("TCGA-05-0001-01Z", 0))
    patients = read_labels(path, LabelColumns("y", group_by="site")).patients
    assert [(patient.id, patient.group) for patient in patients] == [
        ("TCGA-05-0001", "Indivumed"),
        ("TCGA-AA-0001", "Indivumed"),
    ]
