"""A run's folder. It holds JSON, CSV, safetensors and pictures, so loading it executes nothing."""

import json
import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import BaseModel, ValidationError

from featurestore import FeatureStoreError, NotFoundError, PatchFilter, Recipe, Store, list_sets, open_store

from ..cohort.cases import LabelColumns, Patient
from ..cohort.folds import Fold
from ..cohort.matching import SlideRule

if TYPE_CHECKING:
    from ..models.base import Model
    from ..tasks.metrics import Scored

RUN_FORMAT_VERSION = 1


class RunSettings(BaseModel):
    """run.json: all that decides a run's results. `classes` is empty for survival."""

    format: int = RUN_FORMAT_VERSION
    model: str
    options: dict[str, Any]
    schedule: dict[str, Any]
    magnifications: list[float]
    standardize: bool
    seed: int
    classes: tuple[str, ...]
    columns: LabelColumns
    slide_rule: SlideRule
    store: str
    feature_set: str
    store_version: int
    recipe: Recipe
    patients: list[Patient]
    fingerprints: list[str]
    folds: list[Fold]
    patch_filter: PatchFilter = PatchFilter()
    draws_views: bool = False


class FoldResult(BaseModel):
    """fold-K/result.json, whose presence marks the fold as done. `scores` follow the fold's test patients."""

    bin_edges: tuple[float, ...]
    scores: list[list[float]]
    history: dict[str, list[float]]


class Run:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        path = self.folder / "run.json"
        if not path.is_file():
            inner = sorted(str(found.parent) for found in self.folder.glob("*/run.json"))
            raise NotFoundError(
                f"{self.folder} is not a run." + (f" It holds {', '.join(inner)}." if inner else "")
            )
        try:
            values = json.loads(path.read_bytes())
            if values["format"] > RUN_FORMAT_VERSION:
                raise FeatureStoreError(
                    f"{self.folder} has run format {values['format']}. Upgrade wsi-featurestore."
                )
            self.settings = RunSettings.model_validate(values)
        except (ValueError, LookupError, TypeError) as error:
            raise FeatureStoreError(f"{path} is damaged: {error}") from error

    @cached_property
    def patients(self) -> dict[str, Patient]:
        return {patient.id: patient for patient in self.settings.patients}

    @property
    def metrics(self) -> dict[str, Any]:
        metrics: dict[str, Any] = json.loads(self._finished(self.folder / "metrics.json").read_bytes())
        return metrics

    def fold_folder(self, number: int) -> Path:
        return self.folder / f"fold-{number}"

    def fold_result(self, number: int) -> FoldResult:
        if not 0 <= number < len(self.settings.folds):
            raise NotFoundError(f"{self.folder} has folds 0 to {len(self.settings.folds) - 1}, not {number}.")
        path = self._finished(self.fold_folder(number) / "result.json")
        try:
            return FoldResult.model_validate_json(path.read_bytes())
        except ValidationError as error:
            raise FeatureStoreError(f"{path} is damaged: {error}") from error

    def out_of_fold(self) -> list["Scored"]:
        """Each fold's test patients and their scores."""
        return [
            ([self.patients[patient] for patient in fold.test], np.array(self.fold_result(number).scores))
            for number, fold in enumerate(self.settings.folds)
        ]

    def open_store(
        self, location: str | os.PathLike[str] | None = None, feature_set: str | None = None
    ) -> Store:
        """A set that this run's models can read: by default its own, as it is now."""
        location = location or self.settings.store
        if feature_set is None and self.settings.feature_set in list_sets(location):
            feature_set = self.settings.feature_set
        return self.as_trained(open_store(location, feature_set))

    def as_trained(self, store: Store) -> Store:
        """The set under this run's patch filter, provided that it has this run's recipe."""
        self.settings.recipe.plain.require_same(
            store.recipe.plain, f"The run {self.folder}", "Embed the slides as it was trained."
        )
        bounds = self.settings.patch_filter
        return store if bounds == PatchFilter() else store.filtered(**vars(bounds))

    def new_model(self, bin_edges: tuple[float, ...]) -> "Model":
        from ..models import model_class
        from ..tasks.objectives import Classification, Survival

        settings = self.settings
        survival = Survival(bin_edges, settings.schedule["censored_weight"])
        objective = Classification(settings.classes) if settings.classes else survival
        return model_class(settings.model)(
            settings.recipe.width, objective, settings.magnifications, **settings.options
        )

    def load_model(self, fold: int) -> "Model":
        """One fold's trained model, on the CPU and ready to predict."""
        from safetensors import SafetensorError
        from safetensors.torch import load_file

        model = self.new_model(self.fold_result(fold).bin_edges)
        path = self.fold_folder(fold) / "weights.safetensors"
        try:
            model.load_state_dict(load_file(path))
        except (SafetensorError, RuntimeError) as error:
            raise FeatureStoreError(f"{path} is damaged, or belongs to another model: {error}") from error
        return model.eval()

    def _finished(self, path: Path) -> Path:
        if not path.is_file():
            raise FeatureStoreError(f"{self.folder} is not finished. The same `fs train` command resumes it.")
        return path
