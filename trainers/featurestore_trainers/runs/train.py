"""Cross-validated training, from a label table to finished run folders."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from featurestore import (
    PatchFilter,
    Store,
    StoreReadError,
    UsageError,
    choose_device,
    format_levels,
    open_store,
    say,
    with_keywords,
)

from ..cohort.cases import Labels
from ..cohort.labels import read_labels
from ..cohort.matching import match_cohort, unusable_slides
from ..cohort.options import LabelColumns, SlideRule
from ..cohort.rows import Table
from ..models import MODELS, find_models
from ..models.base import Model
from ..models.code_digest import code_digest
from ..models.own import OwnModel
from ..tasks import Task, task_class
from ..training.feeding import Feeder
from ..training.memory import check_memory
from ..training.plan import describe_skipped_levels, plan_models
from .fitting import train_folds
from .folder import Run, RunSettings, SlideContent
from .options import TrainOptions
from .predictor import listed
from .results import write_results
from .resuming import begin, begun_run, check_folder, place_of, same_features
from .study import divide


@with_keywords(columns=LabelColumns, slide_rule=SlideRule, patch_filter=PatchFilter, training=TrainOptions)
def train(
    models: OwnModel | Sequence[OwnModel],
    store: Store | str | os.PathLike[str],
    labels: Table,
    out: str | os.PathLike[str],
    columns: LabelColumns,
    *,
    slide_rule: SlideRule,
    patch_filter: PatchFilter,
    training: TrainOptions,
    feature_set: str | None = None,
    verbose: bool = True,
) -> list[Run]:
    """Cross-validate one model or several on the same folds, and return a finished `Run` for each.

    A model is a name, or a class of your own. `store` is an open store or its location, and `labels` is the
    path of a table or a DataFrame. The run is written to `out`, or to `out/MODEL` for several models. The
    same call resumes an interrupted run.
    """
    if training.splits and (training.folds or columns.group_by):
        raise UsageError("--splits already fixes the folds, so it goes with neither --folds nor --group-by.")
    tell, kinds = partial(say, verbose=verbose), find_models(listed(models))
    folders = {name: Path(out, name) if len(kinds) > 1 else Path(out) for name in kinds}
    opened = store if isinstance(store, Store) else open_store(store, feature_set)
    device = torch.device(choose_device(training.device))

    with ExitStack() as held:
        begun = begun_run(list(folders.values()))
        opened, later = _features(opened.filtered(**vars(patch_filter)), begun, held, tell)
        table = read_labels(labels, columns, opened)
        tell(*table.describe())
        task = _task_for(table, training.task)
        options = _with_former(training.model_options(), folders)
        plans = plan_models(kinds, opened, task, options, training.magnifications)
        unusable = unusable_slides(opened, [plan.magnifications for plan in plans]) | later
        cohort = match_cohort(table, opened, slide_rule, unusable)
        study = divide(cohort, table, task, opened.roster, training, begun, tell)

        planned = {}
        for plan in plans:
            kind = kinds[plan.name]
            is_own = MODELS.get(plan.name) is not kind
            planned[folders[plan.name]] = settings = RunSettings(
                model=plan.name,
                is_own_model=is_own,
                model_code=code_digest(getattr(kind, "module_class", kind)) if is_own else None,
                task=task.name,
                options=plan.options.model_dump(),
                schedule=plan.schedule.model_dump(),
                magnifications=plan.magnifications,
                standardize=training.standardize,
                seed=training.seed,
                classes=study.task.classes,
                columns=columns,
                private_conditions=table.private_conditions,
                slide_rule=slide_rule.under(table),
                by_slide=table.by_slide,
                recipe=opened.recipe,
                patch_filter=opened.patch_filter,
                max_patches=training.max_patches,
                draws_views=training.views and opened.recipe.views > 0,
                patients=study.cases,
                folds=study.folds,
                contents={s: SlideContent.of(opened.records[s], plan.magnifications) for s in study.slides},
                **place_of(opened, folders[plan.name]),
            )
            check_folder(folders[plan.name], settings)
            tell(*_describe_memory(settings, kind, _feeder(settings, opened, device)))
        runs = [begin(folder, settings) for folder, settings in planned.items()]
        if not opened.pin():
            tell(
                "Note     The store is read-only here, so the run can go on only while its slides "
                "are unchanged"
            )

    for run in runs:
        run.model_class, levels = kinds[run.settings.model], run.settings.magnifications
        tell(f"Model    {run.settings.model} on {opened.name} at {format_levels(levels)}, on {device}")
        tell(*describe_skipped_levels(opened, study.cases, levels))
        opened = _train_through_clean_ups(run, opened, device, verbose)
        write_results(run)
    return runs


def _task_for(table: Labels, name: str | None) -> type[Task]:
    task = task_class(name or ("survival" if table.is_survival else "classification"))
    if task.needs_times != table.is_survival:
        raise UsageError(f"The task {task.name} needs {'--time' if task.needs_times else '--target'}.")
    return task


def _features(
    store: Store, begun: Run | None, held: ExitStack, tell: Callable[..., None]
) -> tuple[Store, dict[str, str]]:
    """The version to train on, and why any of its slides came too late for a run that has begun."""
    newest = _held(store, held)
    if begun is None:
        return newest, {}
    store = _held(same_features(begun, newest), held)
    if store.version != newest.version:
        tell(f"Note     Resuming on version {store.version} of the set. For later changes, use another --out")
    elif store.version != begun.settings.store_version:
        return store, dict.fromkeys(store.records.keys() - begun.case_of_slide, "the run began without it")
    return store, {}


def _held(store: Store, held: ExitStack) -> Store:
    """Kept from `fs gc` from now on. If that has just dropped this version, the newest stands in."""
    held.enter_context(store.held())
    return store.at_version(None) if store.is_dropped else store


def _with_former(options: Mapping[str, Any], folders: Mapping[str, Path]) -> Mapping[str, Any]:
    """A run of format 1 goes on under the default that it began with."""
    begun = begun_run([folders["clam-sb"]]) if "clam-sb" in folders else None
    if begun and begun.settings.format == 1 and "subtyping" in begun.settings.options:
        return {"subtyping": begun.settings.options["subtyping"], **options}
    return options


def _feeder(settings: RunSettings, store: Store, device: torch.device) -> Feeder:
    cases, levels = settings.patients, settings.magnifications
    return Feeder(store, cases, levels, device, settings.draws_views, settings.max_patches)


def _describe_memory(settings: RunSettings, model: type[Model], feeder: Feeder) -> list[str]:
    sizes = {case.id: list(map(feeder.patches_of, case.slides)) for case in settings.patients}
    largest = max(sizes, key=lambda name: sum(sizes[name]))
    note = check_memory(largest, sizes[largest], model, settings.recipe, feeder.device, is_training=True)
    return [f"Note     {note}"] if note else []


def _train_through_clean_ups(run: Run, store: Store, device: torch.device, verbose: bool) -> Store:
    """The owner of a store that cannot be pinned may drop its version.

    A newer one can hold the same features.
    """
    while True:
        try:
            train_folds(run, _feeder(run.settings, store, device), verbose)
            return store
        except StoreReadError:
            if not store.is_dropped:
                raise
            store = same_features(run, store.at_version(None))
