"""From what a user asked for to each model's settings, refusing early whatever cannot work."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import ValidationError

from featurestore import (
    FeatureStoreError,
    Store,
    UsageError,
    as_number,
    base_magnification,
    format_levels,
    nearest_names,
)

from ..cohort.cases import Case, some_of
from ..cohort.folds import Fold
from ..models import model_class
from ..models.schedules import Schedule, Settings

MAX_CLASSES = 200
_FEW_CLASSES, _MAX_GRADES, _MIN_CASES_OF_A_CODE = 5, 10, 3
Kind = TypeVar("Kind", bound=Settings)


@dataclass(frozen=True)
class ModelPlan:
    name: str
    options: Settings
    schedule: Schedule
    magnifications: list[float]


def plan_models(
    names: Sequence[str],
    store: Store,
    is_survival: bool,
    options: Mapping[str, Any],
    magnifications: Sequence[float] | None,
) -> list[ModelPlan]:
    """An option goes to every model that has it. `MODEL.NAME` goes to that model alone."""
    plans, known = [], set()
    for name in dict.fromkeys(names):
        model = model_class(name)
        fields = {*model.Options.model_fields, *Schedule.model_fields}
        known |= fields | {f"{name}.{field}".replace("-", "_") for field in fields}
        spelled = {key.replace("-", "_"): value for key, value in options.items()}
        prefix = f"{name}.".replace("-", "_")
        given = spelled | {
            key.removeprefix(prefix): value for key, value in spelled.items() if key.startswith(prefix)
        }
        defaults = model.survival_schedule if is_survival else model.classification_schedule
        schedule = _checked(Schedule, defaults.model_dump() | given)
        plans.append(
            ModelPlan(
                name, _checked(model.Options, given), schedule, _choose_levels(name, store, magnifications)
            )
        )
    for key in options:
        if key.replace("-", "_") not in known:
            nearest = nearest_names(key, (each for each in known if "." not in each))
            raise UsageError(
                f"{' or '.join(names)} has no option {key!r}. Nearest: {nearest}. See `fs models`."
            )
    return plans


def describe_skipped_levels(store: Store, patients: Sequence[Case], levels: Sequence[float]) -> list[str]:
    slides = [slide for patient in patients for slide in patient.slides]
    lacking = Counter(
        level for s in slides for level in levels if level not in store.records[s].magnifications
    )
    return [
        f"Note     {count} slides have no patches at {level:g}×, and skip it"
        for level, count in lacking.items()
    ]


def check_learnable(patients: Sequence[Case], folds: Sequence[Fold], is_survival: bool) -> None:
    strata = {patient.id: patient.stratum for patient in patients}
    for number, fold in enumerate(folds):
        seen = {strata[patient] for patient in fold.train}
        if not fold.test:
            raise FeatureStoreError(f"Fold {number} has no test patients. Lower --folds.")
        if not seen:
            raise FeatureStoreError(
                f"Fold {number} has no patient to train on whose slides are not also tested."
            )
        if is_survival and "event" not in seen:
            raise FeatureStoreError(f"Fold {number} has no event to train on. Check --event and --censored.")
        if not is_survival and len(seen) < 2:
            raise FeatureStoreError(f"Fold {number} has only the class {seen.pop()} to train on.")


def check_classes(cases: Sequence[Case]) -> None:
    """Ages or ids are not classes. Many classes that are numbered from 0 or 1, and each well filled, are."""
    counts = Counter(case.stratum for case in cases)
    numbers = [number for number in map(as_number, counts) if number is not None]
    is_numeric = len(numbers) == len(counts)
    is_numbering = is_numeric and sorted(numbers) in ([*range(len(counts))], [*range(1, len(counts) + 1)])
    are_codes = is_numbering and min(counts.values()) >= _MIN_CASES_OF_A_CODE
    is_thin = len(counts) > max(_FEW_CLASSES, sum(counts.values()) / 2)
    if is_thin or (is_numeric and len(counts) > _MAX_GRADES and not are_codes):
        raise FeatureStoreError(
            f"The target has {len(counts)} different values among {sum(counts.values())} cases "
            f"({some_of(counts)}), so it is a measurement rather than classes, and there is no regression "
            "yet. Put the values into classes in the table. If they are classes, give them names."
        )
    if len(counts) > MAX_CLASSES:
        raise FeatureStoreError(f"The target has {len(counts)} classes, above the limit of {MAX_CLASSES}.")


def _checked(kind: type[Kind], values: Mapping[str, Any]) -> Kind:
    try:
        return kind(**{key: value for key, value in values.items() if key in kind.model_fields})
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"{first['loc'][0]}={first['input']} is not allowed. {first['msg']}.") from None


def _choose_levels(name: str, store: Store, asked: Sequence[float] | None) -> list[float]:
    model = model_class(name)
    stored = sorted({level for record in store.records.values() for level in record.magnifications})
    if not stored:
        raise FeatureStoreError(f"The set {store.name!r} has no patches. See `fs status`.")
    if model.needs_coordinates and store.recipe.coordinates == "none":
        raise FeatureStoreError(
            f"{name} needs to know where patches lie, and the set {store.name!r} has no coordinates. "
            "Use a bag model such as abmil, or import files that have them."
        )
    levels = sorted(set(map(float, asked or model.default_magnifications)))
    if len(model.default_magnifications) == 1:
        # A one-level model takes the finest asked for, or the set's finest if it lacks the usual one.
        levels = levels[-1:] if asked or levels[0] in stored else stored[-1:]
    elif store.recipe.coordinates != "grid":
        raise FeatureStoreError(
            f"{name} needs nested levels, and the patches of {store.name!r} lie on no one grid."
        )
    else:
        base_magnification(levels)
    if lacking := [level for level in levels if level not in stored]:
        raise FeatureStoreError(
            f"{name} reads {format_levels(lacking)}, which the set {store.name!r} lacks. It has "
            f"{format_levels(stored)}. Ingest more levels, or choose with --magnifications."
        )
    return levels
