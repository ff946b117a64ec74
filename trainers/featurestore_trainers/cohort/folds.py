"""Folds by patient: drawn here, or read from the split files of CLAM, HIPT and PATHS."""

import os
import re
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from featurestore import FeatureStoreError, NotFoundError, UsageError, barcode_patient, loose_id, read_sheet

from .cases import Patient
from .labels import table_slide_id

_ROLES = ("train", "val", "test")
_VALIDATION_PARTS = 6


@dataclass(frozen=True)
class Fold:
    """Patient ids. `overlap` were listed for training too, and have been taken out of it."""

    train: tuple[str, ...]
    test: tuple[str, ...]
    validation: tuple[str, ...] = ()
    overlap: tuple[str, ...] = ()


def stratified_splits(
    patients: Sequence[Patient], count: int, seed: int, grouped: bool
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Positions of the patients to fit and to hold out, with classes or events spread evenly."""
    from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

    splitter = (StratifiedGroupKFold if grouped else StratifiedKFold)(count, shuffle=True, random_state=seed)
    strata, groups = [p.stratum for p in patients], [p.group for p in patients]
    with warnings.catch_warnings(action="ignore"):  # A rare class shows later, as an undefined metric.
        return list(splitter.split(strata, strata, groups if grouped else None))


def make_folds(patients: Sequence[Patient], count: int = 5, seed: int = 0) -> list[Fold]:
    """Stratified folds. Patients who share a `group` stay on one side."""
    if count < 2:
        raise UsageError("--folds must be at least 2.")
    groups = {patient.group for patient in patients} - {None}
    if groups and len(groups) < count:
        raise FeatureStoreError(f"{len(groups)} groups cannot fill {count} folds. Lower --folds.")
    if _commonest(patients) < count:
        raise FeatureStoreError(
            f"No class or outcome has {count} patients, one for each fold. Lower --folds."
        )
    return [
        Fold(tuple(patients[i].id for i in train), tuple(patients[i].id for i in test))
        for train, test in stratified_splits(patients, count, seed, bool(groups))
    ]


def without_kin(fold: Fold, marks: Mapping[str, set[str]]) -> Fold:
    """Take out of training whoever shares a mark, such as a slide's contents, with a held-out patient."""
    held_out = {mark for patient in fold.test + fold.validation for mark in marks[patient]}
    kin = tuple(patient for patient in fold.train if marks[patient] & held_out)
    return replace(fold, train=tuple(p for p in fold.train if p not in kin), overlap=fold.overlap + kin)


def hold_out_validation(training: list[Patient], seed: int) -> tuple[list[Patient], list[Patient]]:
    """A sixth of the training patients, for early stopping."""
    parts = min(_VALIDATION_PARTS, _commonest(training))
    if parts < 2:
        return training, []
    fitting, held_out = stratified_splits(training, parts, seed, grouped=False)[0]
    return [training[i] for i in fitting], [training[i] for i in held_out]


def read_splits(location: str | os.PathLike[str], patients: Sequence[Patient]) -> list[Fold]:
    """A folder of `splits_K.csv`, or one such file. Without a `test` column, `val` is the test set."""
    path = Path(location)
    if not path.exists():
        raise NotFoundError(f"{path} does not exist.")
    by_name = {loose_id(name): patient.id for patient in patients for name in (patient.id, *patient.slides)}
    known = set(by_name.values())
    folds = []
    for file in _split_files(path) if path.is_dir() else [path]:
        roles = {
            role: {by_name.get(loose_id(name)) or barcode_patient(name) or "" for name in names} & known
            for role, names in _read_roles(file).items()
        }
        train, validation, test = roles["train"], roles.get("val", set()), roles.get("test")
        if test is None:
            validation, test = set(), validation
        if not test or not train - test - validation:
            raise FeatureStoreError(
                f"{file} names none of the labelled patients for training, or none for testing."
            )
        parts = train - test - validation, test, validation - test, train & (test | validation)
        folds.append(Fold(*(tuple(sorted(part)) for part in parts)))
    return folds


def _split_files(folder: Path) -> list[Path]:
    for pattern in (r"splits?_(\d+)\.csv", r"splits?_(\d+)_bool\.csv"):
        found = {
            int(m[1]): path for path in folder.iterdir() if (m := re.fullmatch(pattern, path.name, re.I))
        }
        if found:
            return [found[number] for number in sorted(found)]
    raise NotFoundError(f"{folder} has no files named splits_0.csv, splits_1.csv and so on.")


def _read_roles(file: Path) -> dict[str, list[str]]:
    """The ids under each role that has any: as columns of ids, or as True and False beside an id."""
    sheet = read_sheet(
        file, lambda names: "train" in names and bool(names & {"val", "test"}), "train, and val or test."
    )
    columns = {role: column for role in _ROLES if (column := sheet.find(role)) is not None}
    rows = [cells for _, cells in sheet.rows]
    if all(cells[columns["train"]].casefold() in ("true", "false") for cells in rows):
        listed = {
            role: [cells[0] for cells in rows if cells[c].casefold() == "true"] for role, c in columns.items()
        }
    else:
        listed = {role: [cells[c] for cells in rows if cells[c]] for role, c in columns.items()}
    return {
        role: list(map(table_slide_id, names)) for role, names in listed.items() if names or role == "train"
    }


def _commonest(patients: Sequence[Patient]) -> int:
    return max(Counter(patient.stratum for patient in patients).values())
