"""Cross-validated training, from a label table to finished run folders."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from featurestore import (
    FeatureStoreError,
    Store,
    UsageError,
    choose_device,
    format_levels,
    progress_bar,
    write_json,
    written_whole,
)

from ..cohort.cases import LabelColumns
from ..cohort.folds import hold_out_validation, make_folds, read_splits, without_kin
from ..cohort.labels import read_labels
from ..cohort.matching import SlideRule, match_cohort
from ..models.schedules import Schedule
from ..tasks.objectives import Survival
from ..training.feeding import Feeder
from ..training.loop import History, Trainer, logits_of, seed_torch, standardize
from ..training.planning import check_learnable, describe_skipped_levels, plan_models, unusable_slides
from .folder import FoldResult, Run, RunSettings
from .results import write_results


def train(
    models: str | Sequence[str],
    store: Store,
    labels: str | os.PathLike[str],
    out: str | os.PathLike[str],
    columns: LabelColumns | None = None,
    *,
    folds: int | None = None,
    splits: str | os.PathLike[str] | None = None,
    options: Mapping[str, Any] | None = None,
    magnifications: Sequence[float] | None = None,
    slide_rule: SlideRule | None = None,
    standardize: bool = True,
    views: bool = True,
    seed: int = 0,
    device: str = "auto",
    verbose: bool = True,
) -> list[Run]:
    """Train each model on the same folds, in `out`, or in `out/MODEL` if there are several. Resumes."""

    def say(*lines: str) -> None:
        if verbose and lines:
            print(*lines, sep="\n", file=sys.stderr)

    columns, slide_rule = columns or LabelColumns(), slide_rule or SlideRule()
    if splits and (folds or columns.group_by):
        raise UsageError("--splits already fixes the folds, so it goes with neither --folds nor --group-by.")
    if not 0 <= seed < 2**32:
        raise UsageError("--seed must be from 0 to 4294967295.")
    names = list(dict.fromkeys([models] if isinstance(models, str) else models))
    folders = {name: Path(out, name) if len(names) > 1 else Path(out) for name in names}
    newest_version, store = store.version, _as_first_opened(store, list(folders.values()))
    if store.version != newest_version:
        say(f"Note     Resuming on version {store.version} of the set. For later changes, use another --out")
    chosen_device = torch.device(choose_device(device))

    table = read_labels(labels, columns, store.patients)
    say(*table.describe())
    plans = plan_models(names, store, table.is_survival, options or {}, magnifications)
    unusable = unusable_slides(store, [plan.magnifications for plan in plans])
    cohort = match_cohort(table.patients, store.records, slide_rule, unusable, store.patients)
    if splits:
        partition = read_splits(splits, cohort.patients)
        listed = {patient for fold in partition for patient in fold.train + fold.validation + fold.test}
        unlisted = {"in no split file": [p.id for p in cohort.patients if p.id not in listed]}
        kept = [patient for patient in cohort.patients if patient.id in listed]
        cohort = replace(cohort, patients=kept, patients_left_out=cohort.patients_left_out | unlisted)
    say(*cohort.describe())
    if not splits:
        partition = make_folds(cohort.patients, 5 if folds is None else folds, seed)
    marks = {
        patient.id: {
            mark
            for s in patient.slides
            for mark in (store.records[s].fingerprint, store.patients.get(s))
            if mark
        }
        for patient in cohort.patients
    }
    partition = [without_kin(fold, marks) for fold in partition]
    say(f"Folds    {len(partition)}, testing {', '.join(str(len(f.test)) for f in partition)} patients")
    if any(fold.overlap for fold in partition):
        counts = ", ".join(str(len(fold.overlap)) for fold in partition)
        say(
            "Overlap  Some patients, or copies of their slides, are on both sides. Not trained on, by "
            f"fold: {counts}"
        )
    check_learnable(cohort.patients, partition, table.is_survival)

    runs = []
    for plan in plans:
        slides = [slide for patient in cohort.patients for slide in patient.slides]
        settings = RunSettings(
            model=plan.name,
            options=plan.options.model_dump(),
            schedule=plan.schedule.model_dump(),
            magnifications=plan.magnifications,
            standardize=standardize,
            seed=seed,
            classes=tuple(sorted({patient.label for patient in cohort.patients if patient.label})),
            columns=columns,
            slide_rule=slide_rule,
            store=str(store.location),
            feature_set=store.name,
            store_version=store.version,
            recipe=store.recipe,
            patients=cohort.patients,
            fingerprints=sorted(filter(None, (store.records[slide].fingerprint for slide in slides))),
            folds=partition,
            patch_filter=store.patch_filter,
            draws_views=views and store.recipe.views > 0,
        )
        runs.append(_begin(folders[plan.name], settings))
    if not store.pin():
        say("Note     The store is read-only here, so `fs gc` may drop the version that this run rests on")
    for run in runs:
        levels = run.settings.magnifications
        say(f"Model    {run.settings.model} on {store.name} at {format_levels(levels)}, on {chosen_device}")
        say(*describe_skipped_levels(store, cohort.patients, levels))
        with _repeatable(chosen_device):
            _train_folds(
                run, Feeder(store, cohort.patients, levels, chosen_device, run.settings.draws_views), verbose
            )
        write_results(run)
    return runs


def _as_first_opened(store: Store, folders: list[Path]) -> Store:
    """A resumed run reads the version that it began with, whatever has been ingested since."""
    for folder in folders:
        if (folder / "run.json").is_file():
            begun = Run(folder).settings
            if (begun.store, begun.feature_set) == (str(store.location), store.name):
                return Store(store.location, store.name, begun.store_version, patch_filter=store.patch_filter)
    return store


def _begin(folder: Path, settings: RunSettings) -> Run:
    if not (folder / "run.json").exists():
        if folder.exists() and any(not path.name.startswith(".") for path in folder.iterdir()):
            raise FeatureStoreError(f"{folder} is not empty, and is not a run. Choose another --out.")
        write_json(folder / "run.json", settings.model_dump(mode="json"))
    run = Run(folder)

    def flattened(of: RunSettings) -> dict[str, Any]:
        values = of.model_dump(mode="json", exclude={"fingerprints"})
        return {**values.pop("options"), **values.pop("schedule"), **values}

    before, now = flattened(run.settings), flattened(settings)
    if changed := [name for name in now if before.get(name) != now[name]]:
        shown = ["model"] if "model" in changed else changed
        raise FeatureStoreError(
            f"{folder} holds a run that differs in: {', '.join(shown)}. Choose another --out."
        )
    return run


def _train_folds(run: Run, feeder: Feeder, verbose: bool) -> None:
    count, epochs = len(run.settings.folds), run.settings.schedule["epochs"]
    pending = [number for number in range(count) if not (run.fold_folder(number) / "result.json").exists()]
    with progress_bar("Training", len(pending) * epochs, verbose and bool(pending)) as bar:
        for position, number in enumerate(pending):

            def report(
                done: float, history: History, number: int = number, before: int = position * epochs
            ) -> None:
                loss = f", loss {history.train_loss[-1]:.3f}" if history.train_loss else ""
                bar.set_postfix_str(
                    f"fold {number + 1}/{count}, epoch {len(history.train_loss) + 1}{loss}", False
                )
                bar.update(before + done - bar.n)

            _train_fold(run, number, feeder, report)
            bar.update((position + 1) * epochs - bar.n)


def _train_fold(run: Run, number: int, feeder: Feeder, report: Callable[[float, History], None]) -> None:
    settings, fold, folder = run.settings, run.settings.folds[number], run.fold_folder(number)
    schedule = Schedule(**settings.schedule)
    training, validation, test = (
        [run.patients[p] for p in part] for part in (fold.train, fold.validation, fold.test)
    )
    bin_edges = () if settings.classes else Survival.bin_edges(training)
    if not schedule.patience:
        validation = []
    elif not validation:
        training, validation = hold_out_validation(training, settings.seed)

    seed_torch(settings.seed, number)
    model = run.new_model(bin_edges).to(feeder.device)
    if settings.standardize:
        standardize(model, feeder, training)
    checkpoint = folder / "checkpoint.pt"
    history = Trainer(model, schedule, feeder, (settings.seed, number)).fit(
        training, validation, checkpoint, report
    )
    scores = model.objective.scores(logits_of(model, feeder, test))
    if not scores.isfinite().all():
        raise FeatureStoreError(f"Fold {number}'s predictions are not finite. Lower --lr.")
    with written_whole(folder / "weights.safetensors") as partial:
        partial.write_bytes(
            save({name: value.cpu().contiguous() for name, value in model.state_dict().items()})
        )
    result = FoldResult(bin_edges=bin_edges, scores=scores.tolist(), history=vars(history))
    write_json(folder / "result.json", result.model_dump())
    checkpoint.unlink(missing_ok=True)


@contextmanager
def _repeatable(device: torch.device) -> Iterator[None]:
    """CUDA adds in a different order each time unless told not to."""
    if device.type != "cuda" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
