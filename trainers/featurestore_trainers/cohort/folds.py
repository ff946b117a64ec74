"""Folds in which no patient, group or copy of a slide lies on two sides."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from featurestore import FeatureStoreError, UsageError

from .cases import Case, Suspicion

_VALIDATION_PARTS = 6
# Large units are placed first, in an order blurred this much, so that seeds give different folds.
_SIZE_BLUR = 1.0


@dataclass(frozen=True)
class Fold:
    """Case ids.

    `overlap` were listed on two sides, and have been taken out of the one that is learned from.
    """

    train: tuple[str, ...]
    test: tuple[str, ...]
    validation: tuple[str, ...] = ()
    overlap: tuple[str, ...] = ()


def make_folds(patients: Sequence[Case], count: int = 5, seed: int = 0) -> list[Fold]:
    """Stratified folds. Cases that share a patient, a group or a copy of a slide stay on one side."""
    if count < 2:
        raise UsageError("--folds must be at least 2.")
    if _commonest(patients) < count:
        raise FeatureStoreError(
            f"No class or outcome has {count} patients, one for each fold. Lower --folds."
        )
    if (units := _unit_count(patients)) < count:
        kind = "groups" if patients[0].group else "patients without a copy of each other's slides"
        raise FeatureStoreError(f"{units} {kind} cannot fill {count} folds. Lower --folds.")
    return [
        Fold(tuple(patients[i].id for i in train), tuple(patients[i].id for i in test))
        for train, test in _splits(patients, count, seed)
    ]


def inner_splits(cases: Sequence[Case], count: int, seed: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Positions to fit and to hold out, in up to `count` parts. Only those that leave something to learn."""
    count = min(count, _commonest(cases), _unit_count(cases))
    strata = np.array([case.stratum for case in cases])

    def is_learnable(fitting: np.ndarray) -> bool:
        return "event" in strata[fitting] if cases[0].label is None else len(set(strata[fitting])) > 1

    return [split for split in (_splits(cases, count, seed) if count > 1 else []) if is_learnable(split[0])]


def hold_out_validation(training: list[Case], seed: int) -> tuple[list[Case], list[Case]]:
    """About a sixth of the training cases, for early stopping."""
    if not (splits := inner_splits(training, _VALIDATION_PARTS, seed)):
        return training, []
    sixth = -(-len(training) // _VALIDATION_PARTS)
    fitting, held_out = min(splits, key=lambda split: abs(len(split[1]) - sixth))
    return [training[i] for i in fitting], [training[i] for i in held_out]


def kept_apart(fold: Fold, cases: Sequence[Case]) -> Fold:
    """A unit that is listed on several sides stays on one: test before validation before training."""
    units = {case.id: case.unit_name for case in cases}
    tested = {units[name] for name in fold.test}
    validation = tuple(name for name in fold.validation if units[name] not in tested)
    held_out = tested | {units[name] for name in validation}
    train = tuple(name for name in fold.train if units[name] not in held_out)
    dropped = {*fold.train} - {*train} | {*fold.validation} - {*validation}
    return Fold(train, fold.test, validation, tuple(sorted({*fold.overlap, *dropped})))


def refuse_suspected_leaks(folds: Sequence[Fold], suspicions: Sequence[Suspicion]) -> None:
    sides = [
        {name: role for role in ("train", "validation", "test") for name in getattr(fold, role)}
        for fold in folds
    ]
    for suspicion in suspicions:
        parted = [
            group
            for group in suspicion.groups
            if any(len({side[name] for name in group if name in side}) > 1 for side in sides)
        ]
        # One pair of like names can be chance.
        if len(parted) > 1:
            raise FeatureStoreError(
                f"No patients are given, but the slides seem to share them. {suspicion.evidence}. A model "
                f"could then score by recognising patients. If those are patients, give {suspicion.remedy}, "
                "or add a column patient. If each slide is its own patient, give --slides-are-patients."
            )


def _splits(cases: Sequence[Case], count: int, seed: int) -> list[tuple[np.ndarray, np.ndarray]]:
    strata = [case.stratum for case in cases]
    if _unit_count(cases) < len(cases):
        parts = _parts_of_units(cases, count, seed)
        return [(np.flatnonzero(parts != part), np.flatnonzero(parts == part)) for part in range(count)]
    from sklearn.model_selection import StratifiedKFold

    with warnings.catch_warnings(action="ignore"):  # A rare class shows later, as absent from some folds.
        return list(StratifiedKFold(count, shuffle=True, random_state=seed).split(strata, strata))


def _parts_of_units(cases: Sequence[Case], count: int, seed: int) -> np.ndarray:
    """Each unit goes where its classes are scarcest.

    scikit-learn's StratifiedGroupKFold all but ignores seeds.
    """
    units = np.unique([case.unit_name for case in cases], return_inverse=True)[1]
    strata = np.unique([case.stratum for case in cases], return_inverse=True)[1]
    members = np.zeros((units.max() + 1, strata.max() + 1))
    np.add.at(members, (units, strata), 1)
    # The last column evens out the parts' sizes, and fills an empty part first.
    shares = np.column_stack([members / members.sum(0), members.sum(1) / len(cases)])
    blurred_sizes = members.sum(1) * np.random.default_rng(seed).lognormal(0, _SIZE_BLUR, len(members))
    filled, parts = np.zeros((count, shares.shape[1])), np.zeros(len(members), int)
    for unit in np.argsort(-blurred_sizes):
        parts[unit] = (filled @ shares[unit]).argmin()
        filled[parts[unit]] += shares[unit]
    return np.asarray(parts[units])


def _unit_count(cases: Sequence[Case]) -> int:
    return len({case.unit_name for case in cases})


def _commonest(cases: Sequence[Case]) -> int:
    return max(Counter(case.stratum for case in cases).values())
