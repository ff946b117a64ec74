"""Beginning a run, or going on with the one that its folder holds."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from featurestore import FeatureStoreError, Store, write_json

from ..cohort.cases import some_of
from ..cohort.folds import kept_apart
from .folder import Run, RunSettings

# These say where the features are, or follow from the rest.
_PLACE = ("store", "store_from_run", "feature_set", "store_version")
_NOT_COMPARED = {*_PLACE, "format", "recipe", "contents", "fingerprints", "private_conditions", "folds"}


def begun_run(folders: Sequence[Path]) -> Run | None:
    return next((Run(folder) for folder in folders if (folder / "run.json").is_file()), None)


def same_features(run: Run, store: Store) -> Store:
    """A version of the set that holds the features which the run began with."""
    store = run.features_in(store)
    if changed := run.changed_slides(store):
        raise FeatureStoreError(
            f"{run.folder} holds a run on other features: {len(changed)} of its slides are absent from "
            f"{store.name} in {store.location}, or differ there ({some_of(changed)}). Choose another --out."
        )
    return store


def place_of(store: Store, folder: Path) -> dict[str, Any]:
    is_local = isinstance(store.location, Path)
    from_run = os.path.relpath(store.location, folder.resolve()) if is_local else None
    return dict(zip(_PLACE, (str(store.location), from_run, store.name, store.version), strict=True))


def check_folder(folder: Path, settings: RunSettings) -> None:
    """Refuse a folder that holds anything but this very run."""
    if not (folder / "run.json").exists():
        if folder.exists() and any(not path.name.startswith(".") for path in folder.iterdir()):
            raise FeatureStoreError(f"{folder} is not empty, and is not a run. Choose another --out.")
        return
    begun = Run(folder).settings
    before, now = _compared(begun), _compared(settings)
    if changed := [name for name in now if before.get(name) != now[name]]:
        shown = ["model"] if "model" in changed else changed
        raise FeatureStoreError(
            f"{folder} holds a run that differs in: {', '.join(shown)}. Choose another --out."
        )
    if any({*kept_apart(fold, settings.patients).overlap} != {*fold.overlap} for fold in begun.folds):
        raise FeatureStoreError(
            f"{folder} holds a run whose folds have one patient, group or slide on two sides, by what is "
            "known now. Choose another --out."
        )


def begin(folder: Path, settings: RunSettings) -> Run:
    """A run that goes on keeps its settings, and notes where its features now are."""
    place = {name: getattr(settings, name) for name in _PLACE}
    if (folder / "run.json").exists():
        begun = Run(folder).settings
        if (settings := begun.model_copy(update=place)) == begun or begun.format == 1:
            return Run(folder)
    write_json(folder / "run.json", settings.model_dump(mode="json"))
    return Run(folder)


def _compared(settings: RunSettings) -> dict[str, Any]:
    values = settings.model_dump(mode="json", exclude=_NOT_COMPARED)
    values["patients"] = [(c.id, c.slides, c.label, c.time, c.event) for c in settings.patients]
    values["folds"] = [(fold.train, fold.validation, fold.test) for fold in settings.folds]
    # It only lets training start, and format 1 never asked.
    del values["columns"]["slides_are_patients"]
    return {**values.pop("options"), **values.pop("schedule"), **values}
