"""A run's folds, as an ensemble, on a store or straight on slide files."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from featurestore import (
    FeatureStoreError,
    PatchSource,
    Roster,
    SlideError,
    Store,
    open_store,
    progress_bar,
    say,
    with_keywords,
    write_csv,
)

from ..cohort.cases import SLIDE_SEPARATOR, Case, Labels, describe_left_out, some_of
from ..cohort.conditions import EVERY_ROW
from ..cohort.labels import read_labels
from ..cohort.matching import Cohort, contents_of, match_cohort, unusable_slides
from ..cohort.options import LabelColumns
from ..cohort.rows import Table, open_table
from ..models.own import OwnModel
from ..tasks.metrics import describe_metrics, summarise
from .ensemble import Ensemble
from .folder import Run
from .predictor import ModelSettings, Predictor
from .recognition import Recogniser
from .sharing import open_model


@dataclass
class Predictions:
    """One row a case. `metrics` covers the labelled ones that the folds in use never learned from."""

    rows: list[dict[str, object]] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    metrics: dict[str, Any] | None = None
    embedded_patches: int = 0

    def __repr__(self) -> str:
        scored = f"; {describe_metrics(self.metrics)}" if self.metrics else ""
        return f"<Predictions: {len(self.rows)} rows, {len(self.failed)} failed{scored}>"

    def write(self, path: str | os.PathLike[str]) -> None:
        """As CSV. `pandas.DataFrame(predictions.rows)` gives the same table."""
        write_csv(Path(path), list(self.rows[0]), (list(row.values()) for row in self.rows))


@with_keywords(columns=LabelColumns)
def predict(
    run: Predictor | str | os.PathLike[str],
    slides: Store | Iterable[str | os.PathLike[str]],
    labels: Table = None,
    columns: LabelColumns = LabelColumns(),  # noqa: B008 (it is frozen)
    *,
    model: OwnModel | None = None,
    fold: int | None = None,
    shares_ids: bool | None = None,
    max_patches: int | None = None,
    device: str = "auto",
    verbose: bool = True,
    encoder: Any = None,
    weights: Path | None = None,
    mpp: float | None = None,
    force_mpp: bool = False,
) -> Predictions:
    """Apply a run, or its `model` folder, to a store or to slide files and folders.

    With `labels` the predictions are also scored. `model` is the class of a model of your own. `shares_ids`
    says whether equal ids here and in the run mean the same slides and patients; by default their contents
    decide. `encoder`, `weights`, `mpp` and `force_mpp` are for slide files, as at ingest.
    """
    file_options = {"encoder": encoder, "weights": weights, "mpp": mpp, "force_mpp": force_mpp}
    if not isinstance(run, Predictor) or model is not None:
        run = open_model(run, model)
    task = run.task
    ensemble, settings, result = Ensemble(run, fold, device, max_patches), run.settings, Predictions()
    with _opened(run, slides, device, file_options) as found:
        known = Recogniser(run, found.roster, found.contents, shares_ids) if isinstance(run, Run) else None
        if labels is None:
            cohort = _unlabelled_cohort(settings, found, known)
            report = describe_left_out(cohort.slides_left_out, "slides")
        else:
            table = _read_like_run(labels, run, columns, found.roster)
            cohort = match_cohort(
                table, found.roster, settings.slide_rule, found.unusable, contents=found.contents
            )
            if table.is_survival != task.needs_times:
                raise FeatureStoreError(f"{run.folder} was trained for {task.name}, unlike these labels.")
            cohort = replace(cohort, patients=task.prepared(cohort.patients))
            report = table.describe() + cohort.describe()
            if known is None:
                report.append(
                    "Note     A model on its own does not know whom it was trained on, so all are scored"
                )
        if known and known.strangers:
            report.append(
                f"Note     {len(known.strangers)} slides have ids of the run's but other contents "
                f"({some_of(known.strangers)}), so equal ids are taken as chance. If not, give --shared-ids"
            )
        say(*report, verbose=verbose)
        cases, scores = [], []
        for case in progress_bar("Predicting", len(cohort.patients), verbose, iterable=cohort.patients):
            try:
                scores.append(ensemble.scores(ensemble.outputs(found.source, case.slides)))
                cases.append(case)
            except SlideError as error:
                result.failed[case.id] = str(error)
        result.embedded_patches = getattr(found.source, "embedded_patches", 0)

    seen = known.seen(cohort.patients, ensemble.folds) if known else set()
    if verbose and known and seen and not any(known.originals.values()):
        say(
            f"Note     {len(seen)} patients count as seen by their ids alone. If those are equal by chance, "
            "give --no-shared-ids",
        )
    for case, row in zip(cases, scores, strict=True):
        own = (task.truth_columns(case) if labels is not None else {}) | task.score_columns(row)
        origin = {
            "seen_in_training": case.id in seen if known else None,
            "slides": SLIDE_SEPARATOR.join(case.slides),
        }
        result.rows.append({**case.names(cohort.by_slide), **own, **origin})
    if labels is not None and (new := [number for number, case in enumerate(cases) if case.id not in seen]):
        result.metrics = summarise([([cases[n] for n in new], np.array(scores)[new])], task)
    return result


@dataclass(frozen=True)
class _Slides:
    source: PatchSource
    roster: Roster
    contents: Mapping[str, Iterable[str | None]]
    unusable: Mapping[str, str]


@contextmanager
def _opened(
    run: Predictor,
    slides: Store | Iterable[str | os.PathLike[str]],
    device: str,
    file_options: dict[str, Any],
) -> Iterator[_Slides]:
    levels = run.settings.magnifications
    if isinstance(slides, str | os.PathLike) and any(Path(slides).glob("*.lance")):
        slides = open_store(slides)
    if isinstance(slides, Store):
        store = run.as_trained(slides)
        yield _Slides(store, store.roster, contents_of(store.records), unusable_slides(store, [levels]))
        return
    from featurestore import open_slide_files

    paths = [slides] if isinstance(slides, str | os.PathLike) else slides
    with open_slide_files(
        paths,
        run.settings.recipe,
        levels,
        patch_filter=run.settings.patch_filter,
        device=device,
        **file_options,
    ) as opened:
        files, contents = opened.files, {}
        if isinstance(run, Run):
            # Reading a whole file takes longer than PATHS does, so only those of a known size are read.
            sizes = {then.size_bytes for then in run.settings.contents.values()}
            doubtful = [
                slide
                for slide, file in files.items()
                if run.settings.fingerprints or file.size_bytes in sizes
            ]
            contents = {slide: [opened.fingerprint(slide)] for slide in doubtful}
        yield _Slides(
            opened, Roster(files, paths={s: str(file.path) for s, file in files.items()}), contents, {}
        )


def _unlabelled_cohort(settings: ModelSettings, found: _Slides, known: Recogniser | None) -> Cohort:
    """Slides are pooled by their own patients. Only the run's very slides can take theirs from the run."""
    patients: dict[str, str | None] = {}
    for slide in found.roster.slides:
        trained = known.case_of(slide) if known else None
        patients[slide] = found.roster.patient_of(slide) or (trained.known_patient if trained else None)
    taken = set(patients.values())
    members: dict[tuple[str, str | None], list[str]] = defaultdict(list)
    for slide, patient in patients.items():
        own_name = f"slide/{slide}" if slide in taken and not settings.by_slide else slide
        members[patient if patient and not settings.by_slide else own_name, patient].append(slide)
    cases = [Case(name, tuple(own), patient=patient) for (name, patient), own in members.items()]
    table = Labels("", False, cases, {}, len(cases), 0, settings.by_slide)
    return match_cohort(table, found.roster, settings.slide_rule, found.unusable, contents=found.contents)


def _read_like_run(path: Table, run: Predictor, given: LabelColumns, roster: Roster) -> Labels:
    """The run's outcome and its conditions hold unless others are given."""
    trained, columns = run.settings.columns, given
    if not (given.target or given.time or given.endpoint):
        outcome = ("target", "time", "event", "censored", "endpoint")
        columns = replace(columns, **{name: getattr(trained, name) for name in outcome})
    columns = replace(columns, by=given.by or ("slide" if run.settings.by_slide else None), group_by=None)
    if not (given.patient or given.slide):
        with suppress(FeatureStoreError):  # This table need not have the columns that the run's had.
            alike = replace(columns, patient=trained.patient, slide=trained.slide)
            sheet = open_table(path, alike)
            if all(sheet.find(name) is not None for name in (trained.patient, trained.slide) if name):
                columns = alike
    # On ids of another style, the run's pattern could pool strangers.
    if (
        trained.patient_pattern
        and not given.patient_pattern
        and read_labels(path, columns, roster).suspicions
    ):
        columns = replace(columns, patient_pattern=trained.patient_pattern)
    if given.where or not trained.where:
        return read_labels(path, columns, roster)
    try:
        return read_labels(path, replace(columns, where=trained.where), roster, is_strict=False)
    except FeatureStoreError as error:
        read_labels(path, columns, roster)  # Raises if the conditions were not the cause.
        raise FeatureStoreError(
            f"{error} The run was trained under --where {' and '.join(trained.where)}. Give conditions for "
            f"this table, or --where {EVERY_ROW}."
        ) from error
