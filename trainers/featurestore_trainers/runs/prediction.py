"""A run's folds, as an ensemble, on a store or straight on slide files."""

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from featurestore import (
    FeatureStoreError,
    PatchSource,
    SlideError,
    Store,
    barcode_patient,
    choose_device,
    loose_id,
    progress_bar,
    write_csv,
)

from ..cohort.cases import SLIDE_SEPARATOR, LabelColumns, Patient, describe_left_out
from ..cohort.labels import read_labels
from ..cohort.matching import Cohort, match_cohort
from ..cohort.values import class_key
from ..data.loaders import Pyramid
from ..models.base import Model, Output
from ..tasks.metrics import summarise
from ..training.planning import unusable_slides
from .folder import Run
from .results import score_columns


@dataclass
class Predictions:
    """One row a patient. `metrics` covers the labelled patients whom the run never saw."""

    rows: list[dict[str, object]] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    metrics: dict[str, Any] | None = None
    embedded_patches: int = 0

    def write(self, path: Path) -> None:
        write_csv(path, list(self.rows[0]), (list(row.values()) for row in self.rows))


class Ensemble:
    """The models of a run's folds, or of one."""

    def __init__(self, run: Run, fold: int | None, device: str) -> None:
        self.device = torch.device(choose_device(device))
        numbers = range(len(run.settings.folds)) if fold is None else [fold]
        self.models: list[Model] = [run.load_model(number).to(self.device) for number in numbers]

    @torch.no_grad()
    def outputs(self, source: PatchSource, slides: Sequence[str]) -> list[Output]:
        first = self.models[0]
        pyramid = Pyramid.load(source, slides, first.magnifications[0])
        if len(first.magnifications) == 1 and not len(pyramid.top):
            raise SlideError(f"No patch of {', '.join(slides)} passes the run's filter.")
        return first.ensemble(self.models, pyramid.to(self.device))

    def scores(self, outputs: Sequence[Output]) -> np.ndarray:
        each = [
            model.objective.scores(output.logits)[0]
            for model, output in zip(self.models, outputs, strict=True)
        ]
        return torch.stack(each).mean(0).cpu().numpy()


def predict(
    run: Run,
    slides: Store | Iterable[str | os.PathLike[str]],
    labels: str | os.PathLike[str] | None = None,
    columns: LabelColumns | None = None,
    *,
    fold: int | None = None,
    device: str = "auto",
    verbose: bool = True,
    **file_options: Any,
) -> Predictions:
    """Predict for a store, or for slide files and folders. `file_options` are those of `open_slide_files`."""
    ensemble, settings, result = Ensemble(run, fold, device), run.settings, Predictions()
    with _opened(run, slides, device, file_options) as (source, fingerprints, unusable):
        owners = slides.patients if isinstance(slides, Store) else {}
        if labels is None:
            cohort, report = _unlabelled_cohort(run, fingerprints, unusable, owners), []
            report += describe_left_out(cohort.slides_left_out, "slides")
        else:
            table = read_labels(labels, _columns_like_run(run, columns or LabelColumns()), owners)
            cohort = match_cohort(table.patients, fingerprints, settings.slide_rule, unusable, owners)
            cohort = replace(cohort, patients=_in_run_classes(run, cohort.patients, table.is_survival))
            report = table.describe() + cohort.describe()
        if verbose and report:
            print(*report, sep="\n", file=sys.stderr)
        patients, scores = [], []
        with progress_bar("Predicting", len(cohort.patients), verbose) as bar:
            for patient in cohort.patients:
                try:
                    scores.append(ensemble.scores(ensemble.outputs(source, patient.slides)))
                    patients.append(patient)
                except SlideError as error:
                    result.failed[patient.id] = str(error)
                bar.update()
        result.embedded_patches = getattr(source, "embedded_patches", 0)

    is_known = _recogniser(run, fingerprints)
    for patient, values in zip(
        patients, score_columns(patients, np.array(scores), settings.classes, bool(labels)), strict=True
    ):
        joined = SLIDE_SEPARATOR.join(patient.slides)
        result.rows.append(
            {"patient": patient.id, **values, "seen_in_training": is_known(patient), "slides": joined}
        )
    if labels and (new := [number for number, patient in enumerate(patients) if not is_known(patient)]):
        result.metrics = summarise([([patients[n] for n in new], np.array(scores)[new])], settings.classes)
    return result


@contextmanager
def _opened(
    run: Run, slides: Store | Iterable[str | os.PathLike[str]], device: str, file_options: dict[str, Any]
) -> Iterator[tuple[PatchSource, Mapping[str, str | None], dict[str, str]]]:
    """The source, every slide with its fingerprint if known, and the slides that cannot be used."""
    levels = run.settings.magnifications
    if isinstance(slides, Store):
        slides = run.as_trained(slides)
        fingerprints = {slide: record.fingerprint for slide, record in slides.records.items()}
        yield slides, fingerprints, unusable_slides(slides, [levels])
        return
    from featurestore.ingest import open_slide_files

    with open_slide_files(
        slides,
        run.settings.recipe,
        levels,
        patch_filter=run.settings.patch_filter,
        device=device,
        **file_options,
    ) as files:
        yield files, dict.fromkeys(files.paths), {}


def _unlabelled_cohort(
    run: Run, slides: Iterable[str], unusable: Mapping[str, str], stated: Mapping[str, str]
) -> Cohort:
    """Slides are pooled as they were in the run, by their stated patient, or by barcode."""
    owners = {
        **stated,
        **{slide: patient.id for patient in run.settings.patients for slide in patient.slides},
    }
    by_patient: dict[str, list[str]] = defaultdict(list)
    for slide in sorted(slides):
        by_patient[owners.get(slide) or barcode_patient(slide) or slide].append(slide)
    patients = [Patient(name, tuple(own)) for name, own in by_patient.items()]
    return match_cohort(patients, slides, run.settings.slide_rule, unusable)


def _columns_like_run(run: Run, given: LabelColumns) -> LabelColumns:
    if given.target or given.time or given.endpoint:
        return given
    trained = run.settings.columns
    return replace(trained, patient=given.patient, slide=given.slide, where=given.where, group_by=None)


def _in_run_classes(run: Run, patients: list[Patient], is_survival: bool) -> list[Patient]:
    classes = {class_key(name): name for name in run.settings.classes}
    if is_survival == bool(classes):
        raise FeatureStoreError(
            f"{run.folder} predicts {'classes' if classes else 'survival'}, unlike these labels."
        )
    if is_survival:
        return patients
    if unknown := sorted({p.label for p in patients if p.label and class_key(p.label) not in classes}):
        raise FeatureStoreError(
            f"{run.folder} knows the classes {', '.join(classes.values())}, but not {', '.join(unknown)}. "
            "Leave those patients out with --where."
        )
    return [replace(patient, label=classes[class_key(patient.label or "")]) for patient in patients]


def _recogniser(run: Run, fingerprints: Mapping[str, str | None]) -> Callable[[Patient], bool]:
    """Whether some fold learned from a patient: by their id, a slide's id, or a slide's contents."""
    trained = {patient for fold in run.settings.folds for patient in fold.train + fold.validation}
    names = {loose_id(name) for patient in trained for name in (patient, *run.patients[patient].slides)}
    contents = set(run.settings.fingerprints)
    return lambda patient: any(
        loose_id(name) in names or fingerprints.get(name) in contents
        for name in (patient.id, *patient.slides)
    )
