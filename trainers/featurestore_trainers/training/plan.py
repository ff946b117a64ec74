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
    base_magnification,
    format_levels,
    nearest_names,
)

from ..cohort.cases import Case
from ..cohort.folds import Fold
from ..models.base import Model
from ..models.schedules import Schedule, Settings
from ..tasks import Task

Kind = TypeVar("Kind", bound=Settings)


@dataclass(frozen=True)
class ModelPlan:
    name: str
    options: Settings
    schedule: Schedule
    magnifications: list[float]


def plan_models(
    models: Mapping[str, type[Model]],
    store: Store,
    task: type[Task],
    options: Mapping[str, Any],
    magnifications: Sequence[float] | None,
) -> list[ModelPlan]:
    """An option goes to every model that has it. `MODEL.NAME` goes to that model alone."""
    plans, known = [], set()
    for name, model in models.items():
        fields = {*model.Options.model_fields, *Schedule.model_fields}
        known |= fields | {f"{name}.{field}".replace("-", "_") for field in fields}
        spelled = {key.replace("-", "_"): value for key, value in options.items()}
        prefix = f"{name}.".replace("-", "_")
        given = spelled | {
            key.removeprefix(prefix): value for key, value in spelled.items() if key.startswith(prefix)
        }
        defaults = model.schedule_for(task)
        schedule = _checked(Schedule, defaults.model_dump() | given)
        plans.append(
            ModelPlan(
                name,
                _checked(model.Options, given),
                schedule,
                _choose_levels(name, model, store, magnifications),
            )
        )
    for key in options:
        if key.replace("-", "_") not in known:
            nearest = nearest_names(key, (each for each in known if "." not in each))
            raise UsageError(
                f"{' or '.join(models)} has no option {key!r}. Nearest: {nearest}. See `fs models`."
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


def check_learnable(cases: Sequence[Case], folds: Sequence[Fold], task: Task) -> None:
    by_id = {case.id: case for case in cases}
    for number, fold in enumerate(folds):
        if not fold.test:
            raise FeatureStoreError(f"Fold {number} has no test patients. Lower --folds.")
        if not fold.train:
            raise FeatureStoreError(
                f"Fold {number} has no patient to train on whose slides are not also tested."
            )
        if problem := task.what_prevents_learning([by_id[name] for name in fold.train]):
            raise FeatureStoreError(f"Fold {number} has {problem}")


def _checked(kind: type[Kind], values: Mapping[str, Any]) -> Kind:
    try:
        return kind(**{key: value for key, value in values.items() if key in kind.model_fields})
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"{first['loc'][0]}={first['input']} is not allowed. {first['msg']}.") from None


def _choose_levels(name: str, model: type[Model], store: Store, asked: Sequence[float] | None) -> list[float]:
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
