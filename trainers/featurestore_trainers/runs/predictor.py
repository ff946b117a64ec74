"""What predicts: a run, or the model that it gives away. Loading either executes nothing."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import BaseModel, model_validator

from featurestore import FeatureStoreError, NotFoundError, PatchFilter, Recipe, Store, list_sets, open_store

from ..cohort.options import LabelColumns, SlideRule
from ..tasks import Task, task_class

if TYPE_CHECKING:
    from ..models.base import Model
    from ..models.own import OwnModel

RUN_FORMAT_VERSION = 2

Settings = TypeVar("Settings", bound=BaseModel)


class ModelSettings(BaseModel):
    """All that prediction needs, and nothing of any patient. `is_own_model` marks a user's class."""

    format: int = RUN_FORMAT_VERSION
    model: str
    is_own_model: bool = False
    task: str
    options: dict[str, Any]
    magnifications: list[float]
    classes: tuple[str, ...]
    columns: LabelColumns
    slide_rule: SlideRule
    recipe: Recipe
    patch_filter: PatchFilter = PatchFilter()
    max_patches: int | None = None
    by_slide: bool = False

    @model_validator(mode="before")
    @classmethod
    def _name_the_task(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Format 1 had two tasks, and told them apart by their classes."""
        return {"task": "classification" if values["classes"] else "survival", **values}


class Predictor(ABC):
    folder: Path
    settings: ModelSettings
    # Code that the caller has named. A folder never decides what code is run.
    own_models: "Sequence[OwnModel]" = ()

    @cached_property
    def task(self) -> Task:
        """For the whole cohort. Each fold has its own state beside it."""
        return task_class(self.settings.task)(self.settings.classes)

    @cached_property
    def model_class(self) -> "type[Model]":
        from ..models import find_models, model_class

        name = self.settings.model
        if not self.settings.is_own_model:
            return model_class(name)
        if (found := find_models(self.own_models).get(name)) is None:
            raise FeatureStoreError(
                f"{self.folder} holds a model of your own, {name}, whose code is never loaded unasked. Name "
                f"it with --model, as in my_models.py:{name}."
            )
        return found

    @property
    @abstractmethod
    def fold_count(self) -> int: ...

    @abstractmethod
    def weights_path(self, fold: int) -> Path: ...

    @abstractmethod
    def fold_task(self, fold: int) -> Task: ...

    def open_store(
        self, location: str | os.PathLike[str] | None = None, feature_set: str | None = None
    ) -> Store:
        """A set that these models can read. Its name is needed only if there are several such."""
        location = location or "fs-store"
        names = [feature_set] if feature_set else list_sets(location)
        readable = [name for name in names if self._can_read(location, name)] if len(names) > 1 else names
        return self.as_trained(open_store(location, readable[0] if len(readable) == 1 else feature_set))

    def as_trained(self, store: Store) -> Store:
        """The set under the models' patch filter, provided that its vectors are comparable with theirs."""
        recipe = self.settings.recipe
        # An import can be told its patch size later.
        recipe = replace(recipe, patch_size_px=recipe.patch_size_px or store.recipe.patch_size_px)
        recipe.require_comparable(
            store.recipe, f"The run {self.folder}", "Embed the slides as it was trained."
        )
        return store.filtered(**vars(self.settings.patch_filter))

    def __fspath__(self) -> str:
        return str(self.folder)

    def new_model(self, task: Task) -> "Model":
        settings = self.settings
        return self.model_class(settings.recipe.width, task, settings.magnifications, **settings.options)

    def load_model(self, fold: int) -> "Model":
        """One fold's trained model, on the CPU and ready to predict."""
        from safetensors import SafetensorError
        from safetensors.torch import load_file

        self.check_fold(fold)
        model, path = self.new_model(self.fold_task(fold)), self.weights_path(fold)
        try:
            model.load_state_dict(load_file(path))
        except (SafetensorError, RuntimeError, FileNotFoundError) as error:
            raise FeatureStoreError(f"{path} is damaged, or belongs to another model: {error}") from error
        return model.eval()

    def check_fold(self, number: int) -> None:
        if not 0 <= number < self.fold_count:
            raise NotFoundError(f"{self.folder} has folds 0 to {self.fold_count - 1}, not {number}.")

    def _can_read(self, location: str | os.PathLike[str], name: str) -> bool:
        try:
            self.as_trained(open_store(location, name))
        except FeatureStoreError:
            return False
        return True


def read_settings(path: Path, kind: type[Settings]) -> Settings:
    try:
        values = json.loads(path.read_bytes())
        if values["format"] > RUN_FORMAT_VERSION:
            raise FeatureStoreError(
                f"{path.parent} has run format {values['format']}. Upgrade wsi-featurestore."
            )
        return kind.model_validate(values | {"recipe": Recipe.from_dict(values["recipe"])})
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise FeatureStoreError(f"{path} is damaged: {error}") from error


def listed(models: "OwnModel | Sequence[OwnModel] | None") -> "list[OwnModel]":
    if models is None:
        return []
    return list(models) if isinstance(models, list | tuple) else [models]  # type: ignore[list-item]
