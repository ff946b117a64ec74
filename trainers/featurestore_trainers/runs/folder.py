"""A run's folder. It names patients and their outcomes; only its `model/` is for giving away."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from featurestore import FeatureStoreError, NotFoundError, SlideRecord, Store, list_sets, open_store

from ..cohort.cases import Case
from ..cohort.folds import Fold
from ..tasks import Task
from ..tasks.metrics import describe_metrics
from .predictor import ModelSettings, Predictor, listed, read_settings

if TYPE_CHECKING:
    from ..models.own import OwnModel
    from ..tasks.base import Scored


class SlideContent(BaseModel):
    """What a slide was when the run began: its features, its levels among the run's, and its file."""

    features: str
    levels: list[float]
    fingerprint: str | None
    size_bytes: int | None

    @classmethod
    def of(cls, record: SlideRecord, levels: list[float]) -> "SlideContent":
        return cls(
            features=record.content,
            levels=[level for level in levels if level in record.magnifications],
            fingerprint=record.fingerprint,
            size_bytes=record.size_bytes if record.fingerprint else None,
        )


class RunSettings(ModelSettings):
    """run.json. The features are known by `contents`, and the four fields of the store only help find them.

    Format 1 has `fingerprints` in place of `contents`, and does not standardise its risks.
    """

    schedule: dict[str, Any]
    standardize: bool
    seed: int
    model_code: str | None = None
    draws_views: bool = False
    private_conditions: tuple[str, ...] = ()
    store: str
    store_from_run: str | None = None
    feature_set: str
    store_version: int
    patients: list[Case]
    folds: list[Fold]
    contents: dict[str, SlideContent] = Field(default_factory=dict)
    fingerprints: list[str] = Field(default_factory=list)


class FoldResult(BaseModel, extra="allow"):
    """fold-K/result.json, whose presence marks the fold as done. `scores` follow the fold's test patients.

    Its other keys are the state of the task.
    """

    chosen: dict[str, float] = {}
    scores: list[list[float]]
    history: dict[str, list[float]]


class Run(Predictor):
    """The folder that `train` wrote. For a model of your own, give its class as `model` before predicting."""

    settings: RunSettings

    def __init__(
        self, folder: str | os.PathLike[str], model: "OwnModel | Sequence[OwnModel] | None" = None
    ) -> None:
        self.folder, self.own_models = Path(folder), listed(model)
        if not (path := self.folder / "run.json").is_file():
            inner = sorted(str(found.parent) for found in self.folder.glob("*/run.json"))
            raise NotFoundError(
                f"{self.folder} is not a run." + (f" It holds {', '.join(inner)}." if inner else "")
            )
        self.settings = read_settings(path, RunSettings)

    def __repr__(self) -> str:
        is_finished = (self.folder / "metrics.json").is_file()
        outcome = describe_metrics(self.metrics) if is_finished else "not finished"
        return f"<Run {str(self.folder)!r}: {self.settings.model}, {outcome}>"

    @cached_property
    def patients(self) -> dict[str, Case]:
        return {case.id: case for case in self.settings.patients}

    @cached_property
    def case_of_slide(self) -> dict[str, Case]:
        return {slide: case for case in self.settings.patients for slide in case.slides}

    @property
    def fold_count(self) -> int:
        return len(self.settings.folds)

    @property
    def metrics(self) -> dict[str, Any]:
        """The contents of metrics.json."""
        metrics: dict[str, Any] = json.loads(self._finished(self.folder / "metrics.json").read_bytes())
        return metrics

    def fold_folder(self, number: int) -> Path:
        return self.folder / f"fold-{number}"

    def weights_path(self, fold: int) -> Path:
        return self.fold_folder(fold) / "weights.safetensors"

    def fold_result(self, number: int) -> FoldResult:
        self.check_fold(number)
        path = self._finished(self.fold_folder(number) / "result.json")
        try:
            return FoldResult.model_validate_json(path.read_bytes())
        except ValidationError as error:
            raise FeatureStoreError(f"{path} is damaged: {error}") from error

    def fold_task(self, fold: int) -> Task:
        return self.task.with_state(self.fold_result(fold).model_extra or {})

    def out_of_fold(self) -> list["Scored"]:
        """Each fold's test patients and their scores."""
        return [
            ([self.patients[patient] for patient in fold.test], np.array(self.fold_result(number).scores))
            for number, fold in enumerate(self.settings.folds)
        ]

    def open_store(
        self, location: str | os.PathLike[str] | None = None, feature_set: str | None = None
    ) -> Store:
        """A set that this run's models can read, as it is now: by default the one that it was trained on."""
        for store in self._likely_sets(location, feature_set):
            if any(map(self.knows, store.records.values())):
                return self.as_trained(store)
        if location is None and feature_set:
            return super().open_store(self.settings.store, feature_set)
        if location is None:
            raise NotFoundError(
                f"The features of {self.folder} are no longer in {self.settings.store}. Say where they are "
                "with --store."
            )
        if feature_set is None and self.settings.feature_set in list_sets(location):
            feature_set = self.settings.feature_set
        return super().open_store(location, feature_set)

    def knows(self, record: SlideRecord) -> bool:
        """Whether this is one of the run's slides, by its id and its file or features."""
        if then := self.settings.contents.get(record.slide):
            return then.features == record.content or (record.fingerprint or "") == then.fingerprint
        is_possible = (
            not (record.fingerprint and self._fingerprints) or record.fingerprint in self._fingerprints
        )
        return record.slide in self.case_of_slide and is_possible

    def changed_slides(self, store: Store) -> list[str]:
        """The run's slides whose features, at the levels that it reads, are not in this set."""

        def is_unchanged(slide: str) -> bool:
            if slide not in store.placements:
                return False
            if not (then := self.settings.contents.get(slide)):
                return store.version == self.settings.store_version and self.knows(store.records[slide])
            now = SlideContent.of(store.records[slide], self.settings.magnifications)
            return (now.features, now.levels) == (then.features, then.levels)

        return [slide for slide in self.case_of_slide if not is_unchanged(slide)]

    def features_in(self, store: Store) -> Store:
        """The version of this set that the run began with or, failing that, the one given."""
        if store.version != self.settings.store_version:
            with suppress(FeatureStoreError):
                if not self.changed_slides(first := store.at_version(self.settings.store_version)):
                    return first
        return store

    @cached_property
    def _fingerprints(self) -> set[str]:
        return set(self.settings.fingerprints)

    def _likely_sets(self, location: str | os.PathLike[str] | None, name: str | None) -> Iterator[Store]:
        settings = self.settings
        beside = [str(self.folder.resolve() / settings.store_from_run)] if settings.store_from_run else []
        for place in [os.fspath(location)] if location else [*beside, settings.store, "fs-store"]:
            with suppress(NotFoundError):
                for each in [name] if name else sorted(list_sets(place), key=settings.feature_set.__ne__):
                    if self._can_read(place, each):
                        yield open_store(place, each)

    def _finished(self, path: Path) -> Path:
        if not path.is_file():
            raise FeatureStoreError(f"{self.folder} is not finished. The same `fs train` command resumes it.")
        return path
