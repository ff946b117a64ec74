"""`RUN/model/`: the trained folds, without any patient's id or outcome, or any local path."""

import filecmp
import os
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel

from featurestore import FeatureStoreError, write_json, written_whole

from .folder import Run
from .predictor import RUN_FORMAT_VERSION, ModelSettings, Predictor, read_settings

if TYPE_CHECKING:
    from ..tasks.objectives import Objective

MODEL_FOLDER, _SETTINGS_FILE = "model", "model.json"


class SharedFold(BaseModel):
    """Only the number of a survival model's bins is kept, since an edge can be one patient's time."""

    bins: int
    risk_mean: float
    risk_std: float


class SharedSettings(ModelSettings):
    folds: list[SharedFold]


class SharedModel(Predictor):
    settings: SharedSettings

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        self.settings = read_settings(self.folder / _SETTINGS_FILE, SharedSettings)

    @property
    def fold_count(self) -> int:
        return len(self.settings.folds)

    def weights_path(self, fold: int) -> Path:
        return _weights_path(self.folder, fold)

    def objective(self, fold: int) -> "Objective":
        from ..tasks.objectives import Classification, Survival

        if self.settings.classes:
            return Classification(self.settings.classes)
        own = self.settings.folds[fold]
        return Survival(tuple(range(1, own.bins)), risk_mean=own.risk_mean, risk_std=own.risk_std)


def open_model(folder: str | os.PathLike[str]) -> Predictor:
    """A run, or a run's `model` folder. One that still lies in its run knows whom it was trained on."""
    if not Path(folder, _SETTINGS_FILE).is_file():
        return Run(folder)
    model = SharedModel(folder)
    with suppress(FeatureStoreError, OSError):
        run = Run(Path(folder).resolve().parent)
        folds = range(max(run.fold_count, model.fold_count))
        if all(filecmp.cmp(run.weights_path(n), model.weights_path(n), shallow=False) for n in folds):
            return run
    return model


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
    results = map(run.fold_result, range(run.fold_count))
    folds = [
        SharedFold(bins=len(r.bin_edges) + 1, risk_mean=r.risk_mean, risk_std=r.risk_std) for r in results
    ]
    values = {name: getattr(settings, name) for name in ModelSettings.model_fields}
    shared = SharedSettings.model_validate(
        values | {"format": RUN_FORMAT_VERSION, "columns": columns, "folds": folds}
    )
    write_json(folder / _SETTINGS_FILE, shared.model_dump(mode="json"))


def _weights_path(folder: Path, fold: int) -> Path:
    return folder / f"fold-{fold}.safetensors"
