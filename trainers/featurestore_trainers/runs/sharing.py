"""`RUN/model/`: the trained folds, without any patient's id or outcome, or any local path."""

import filecmp
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from featurestore import FeatureStoreError, write_json, written_whole

from ..tasks import Task
from .folder import Run
from .predictor import RUN_FORMAT_VERSION, ModelSettings, Predictor, listed, read_settings

if TYPE_CHECKING:
    from ..models.own import OwnModel

MODEL_FOLDER, _SETTINGS_FILE = "model", "model.json"


class SharedSettings(ModelSettings):
    folds: list[dict[str, Any]]


class SharedModel(Predictor):
    settings: SharedSettings

    def __init__(
        self, folder: str | os.PathLike[str], model: "OwnModel | Sequence[OwnModel] | None" = None
    ) -> None:
        self.folder, self.own_models = Path(folder), listed(model)
        self.settings = read_settings(self.folder / _SETTINGS_FILE, SharedSettings)

    @property
    def fold_count(self) -> int:
        return len(self.settings.folds)

    def weights_path(self, fold: int) -> Path:
        return _weights_path(self.folder, fold)

    def fold_task(self, fold: int) -> Task:
        return self.task.with_state(self.settings.folds[fold])


def open_model(
    folder: str | os.PathLike[str], model: "OwnModel | Sequence[OwnModel] | None" = None
) -> Predictor:
    """A run, or a run's `model` folder. One that still lies in its run knows whom it was trained on.

    `model` is the class of a model of your own, or FILE.py:NAME.
    """
    if not Path(folder, _SETTINGS_FILE).is_file():
        return Run(folder, model)
    shared = SharedModel(folder, model)
    with suppress(FeatureStoreError, OSError):
        run = Run(Path(folder).resolve().parent, model)
        folds = range(max(run.fold_count, shared.fold_count))
        if all(filecmp.cmp(run.weights_path(n), shared.weights_path(n), shallow=False) for n in folds):
            return run
    return shared


def write_shared_model(run: Run) -> None:
    """model.json comes last, so that a folder without it is no model."""
    folder, settings = run.folder / MODEL_FOLDER, run.settings
    for number in range(run.fold_count):
        with written_whole(_weights_path(folder, number)) as partial:
            shutil.copyfile(run.weights_path(number), partial)
    # Format 1 did not note which conditions name patients.
    is_judged = settings.format > 1
    where = tuple(
        text for text in settings.columns.where if is_judged and text not in settings.private_conditions
    )
    columns = replace(
        settings.columns, where=where, patient=None, slide=None, group_by=None, patient_pattern=None
    )
    folds = [run.fold_task(number).anonymous_state() for number in range(run.fold_count)]
    values = {name: getattr(settings, name) for name in ModelSettings.model_fields}
    shared = SharedSettings.model_validate(
        values | {"format": RUN_FORMAT_VERSION, "columns": columns, "folds": folds}
    )
    write_json(folder / _SETTINGS_FILE, shared.model_dump(mode="json"))


def _weights_path(folder: Path, fold: int) -> Path:
    return folder / f"fold-{fold}.safetensors"
