"""Folds from the split files of CLAM, HIPT and PATHS."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from featurestore import (
    PATIENT_COLUMNS,
    FeatureStoreError,
    NotFoundError,
    Roster,
    UsageError,
    barcode_patient,
    is_missing,
    plain_name,
    read_sheet,
)

from .cases import Case, some_of
from .folds import Fold, kept_apart
from .rows import name_space_of

_ROLES = {"train": ("train", "training"), "val": ("val", "validation", "valid"), "test": ("test", "testing")}
_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False, "": False}


def read_splits(
    location: str | os.PathLike[str],
    patients: Sequence[Case],
    roster: Roster | None = None,
    names: str | None = None,
    say: Callable[[str], object] = lambda line: None,
) -> list[Fold]:
    """A folder of `splits_K.csv`, or one such file. Without a `test` column, `val` is the test set.

    `names` says whether the files list each `slide` or each `patient`, where their ids could be either.
    """
    if names not in (None, "slide", "patient"):
        raise UsageError(f"--splits-by is slide or patient, not {names!r}.")
    if not (path := Path(location)).exists():
        raise NotFoundError(f"{path} does not exist.")
    files = {file: _read_roles(file) for file in (_split_files(path) if path.is_dir() else [path])}
    texts = {text for roles, _ in files.values() for own in roles.values() for text in own}
    stated = names or next((kind for _, kind in files.values() if kind), None)
    cases_named = _cases_named(sorted(texts), patients, roster, stated, str(path))
    if nobody := [text for text in texts if not cases_named[text]]:
        say(
            f"Splits   {len(nobody)} of {len(texts)} ids match nobody with a label and features "
            f"({some_of(nobody)})"
        )

    folds = []
    for file, (listed, _) in files.items():
        roles = {role: {case for text in own for case in cases_named[text]} for role, own in listed.items()}
        if empty := [role for role, cases in roles.items() if not cases]:
            raise FeatureStoreError(
                f"{file} names none of the labelled patients under {empty[0]} ({some_of(listed[empty[0]])})."
            )
        train, validation, test = roles["train"], roles.get("val", set()), roles.get("test")
        if test is None:
            validation, test = set(), validation
        folds.append(kept_apart(Fold(*(tuple(sorted(part)) for part in (train, test, validation))), patients))
        if not folds[-1].test or not folds[-1].train:
            raise FeatureStoreError(f"{file} leaves no patient for training, or none for testing.")
    return folds


def _cases_named(
    texts: list[str], cases: Sequence[Case], store: Roster | None, kind: str | None, place: str
) -> dict[str, set[str]]:
    """Patients are as the label table has them, or else as the store does.

    Slides without a label count too.
    """
    # A case that lists no slides gets a stand-in, which no text can name.
    slides = {case.id: case.slides or (f"\0{case.id}",) for case in cases}
    case_of = {slide: name for name, own in slides.items() for slide in own}
    in_table = {s: patient for case in cases if (patient := case.known_patient) for s in slides[case.id]}
    roster = (store or Roster([])).with_patients(in_table, case_of)
    kind = kind or name_space_of(texts, roster, place, "Give --splits-by slide or --splits-by patient.")

    def cases_of(patient: str) -> set[str]:
        return {case_of[s] for s in roster.slides_of(patient) if s in case_of}

    by_slide = any(case.patient and case.slides == (case.id,) != (case.patient,) for case in cases)
    found = {}
    for text, named in roster.slides_named(texts).items():
        is_a_patient = barcode_patient(text) == text.upper() or (kind != "slide" and not named)
        if kind == "patient" and (cases_of(text) or any(map(roster.patient_of, named))):
            is_a_patient, named = True, []
        found[text] = cases_of(text) if is_a_patient else {case_of[s] for s in named if s in case_of}
        if not found[text] and not by_slide:
            # A slide that is not used still says which side its patient is on.
            owners = [roster.patient_of(slide) for slide in named] or [barcode_patient(text)]
            found[text] = {name for owner in owners if owner for name in cases_of(owner)}
    return found


def _split_files(folder: Path) -> list[Path]:
    for pattern in (r"splits?_(\d+)\.csv", r"splits?_(\d+)_bool\.csv"):
        found = {
            int(m[1]): path for path in folder.iterdir() if (m := re.fullmatch(pattern, path.name, re.I))
        }
        if found:
            return [found[number] for number in sorted(found)]
    raise NotFoundError(f"{folder} has no files named splits_0.csv, splits_1.csv and so on.")


def _read_roles(file: Path) -> tuple[dict[str, list[str]], str | None]:
    """The ids under each role that has any, and whether a header calls them slides or patients."""

    def header_score(names: set[str]) -> int:
        return bool(names & {*_ROLES["train"]} and names & {*_ROLES["val"], *_ROLES["test"]})

    sheet = read_sheet(file, header_score, "train, and val or test.")
    columns = {role: column for role, names in _ROLES.items() if (column := sheet.find(*names)) is not None}
    rows, others = (
        [cells for _, cells in sheet.rows],
        [c for c in range(len(sheet.header)) if c not in columns.values()],
    )
    kind = None
    if others and all(cells[c].casefold() in _FLAGS for cells in rows for c in columns.values()):
        # pandas may have put its row numbers, without a header, before the ids.
        ids = next((column for column in others if sheet.header[column]), others[0])
        listed = {
            role: [cells[ids] for cells in rows if _FLAGS[cells[c].casefold()]] for role, c in columns.items()
        }
        header = plain_name(sheet.header[ids])
        kind = (
            "patient"
            if header in map(plain_name, PATIENT_COLUMNS)
            else "slide"
            if "slide" in header
            else None
        )
    else:
        listed = {role: _without_padding([cells[c] for cells in rows]) for role, c in columns.items()}
    return {role: texts for role, texts in listed.items() if texts or role == "train"}, kind


def _without_padding(texts: list[str]) -> list[str]:
    """R pads a short column with NA. A single one can be an id."""
    is_padded = sum(bool(text) and is_missing(text) for text in texts) > 1
    return [text for text in texts if text and not (is_padded and is_missing(text))]
