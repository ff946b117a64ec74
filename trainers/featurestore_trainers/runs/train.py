"""Cross-validated training, from a label table to finished run folders."""

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from featurestore import (
    Store,
    StoreReadError,
    UsageError,
    choose_device,
    format_levels,
)

from ..cohort.cases import LabelColumns
from ..cohort.folds import Fold, make_folds, refuse_suspected_leaks
from ..cohort.labels import read_labels
from ..cohort.matching import Cohort, SlideRule, match_cohort, unusable_slides
from ..cohort.splits import read_splits
from ..models import model_class
from ..training.feeding import Feeder
from ..training.memory import check_memory
from ..training.planning import check_classes, check_learnable, describe_skipped_levels, plan_models
from .fitting import train_folds
from .folder import Run, RunSettings, SlideContent
from .results import write_results
from .resuming import begin, begun_run, check_folder, place_of, same_features


def train(
    models: str | Sequence[str],
    store: Store,
    labels: str | os.PathLike[str],
    out: str | os.PathLike[str],
    columns: LabelColumns | None = None,
    *,
    folds: int | None = None,
    splits: str | os.PathLike[str] | None = None,
    splits_by: str | None = None,
    options: Mapping[str, Any] | None = None,
    magnifications: Sequence[float] | None = None,
    slide_rule: SlideRule | None = None,
    standardize: bool = True,
    views: bool = True,
    max_patches: int | None = None,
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
    if max_patches is not None and max_patches < 1:
        raise UsageError("--max-patches must be above 0.")
    names = list(dict.fromkeys([models] if isinstance(models, str) else models))
    folders = {name: Path(out, name) if len(names) > 1 else Path(out) for name in names}

    with ExitStack() as held:
        store, begun = _held(store, held), begun_run(list(folders.values()))
        later: dict[str, str] = {}
        if begun:
            newest, store = store, _held(same_features(begun, store), held)
            if store.version != newest.version:
                say(
                    f"Note     Resuming on version {store.version} of the set. For later changes, "
                    "use another --out"
                )
            elif store.version != begun.settings.store_version:
                later = dict.fromkeys(store.records.keys() - begun.case_of_slide, "the run began without it")
        chosen_device = torch.device(choose_device(device))

        table = read_labels(labels, columns, store)
        say(*table.describe())
        plans = plan_models(
            names, store, table.is_survival, _with_former(options or {}, folders), magnifications
        )
        unusable = unusable_slides(store, [plan.magnifications for plan in plans]) | later
        cohort = match_cohort(table, store, slide_rule, unusable)
        if splits:
            partition = read_splits(splits, cohort.patients, store.roster, splits_by, say)
            cohort = _as_listed(cohort, partition)
        say(*cohort.describe())
        if not table.is_survival:
            check_classes(cohort.patients)
        if not splits:
            partition = _drawn_folds(cohort, 5 if folds is None else folds, seed, begun)
        if not begun:
            refuse_suspected_leaks(partition, table.suspicions)
        say(*_describe_folds(partition, cohort, table.noun))
        check_learnable(cohort.patients, partition, table.is_survival)

        slides = [slide for case in cohort.patients for slide in case.slides]
        planned = {
            folders[plan.name]: RunSettings(
                model=plan.name,
                options=plan.options.model_dump(),
                schedule=plan.schedule.model_dump(),
                magnifications=plan.magnifications,
                standardize=standardize,
                seed=seed,
                classes=tuple(sorted({case.label for case in cohort.patients if case.label})),
                columns=columns,
                private_conditions=table.private_conditions,
                slide_rule=slide_rule.under(table),
                by_slide=table.by_slide,
                recipe=store.recipe,
                patch_filter=store.patch_filter,
                max_patches=max_patches,
                draws_views=views and store.recipe.views > 0,
                patients=cohort.patients,
                folds=partition,
                contents={
                    slide: SlideContent.of(store.records[slide], plan.magnifications) for slide in slides
                },
                **place_of(store, folders[plan.name]),
            )
            for plan in plans
        }
        for folder, settings in planned.items():
            check_folder(folder, settings)
            say(*_describe_memory(settings, _feeder(settings, store, chosen_device)))
        runs = [begin(folder, settings) for folder, settings in planned.items()]
        if not store.pin():
            say(
                "Note     The store is read-only here, so the run can go on only while its slides "
                "are unchanged"
            )

    for run in runs:
        levels = run.settings.magnifications
        say(f"Model    {run.settings.model} on {store.name} at {format_levels(levels)}, on {chosen_device}")
        say(*describe_skipped_levels(store, cohort.patients, levels))
        store = _train_through_clean_ups(run, store, chosen_device, verbose)
        write_results(run)
    return runs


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


def _as_listed(cohort: Cohort, folds: Sequence[Fold]) -> Cohort:
    used = {name for fold in folds for name in fold.train + fold.validation + fold.test}
    crossing = {name for fold in folds for name in fold.overlap} - used
    left_out = {
        "on the wrong side of a split": sorted(crossing),
        "in no split file": [case.id for case in cohort.patients if case.id not in used | crossing],
    }
    kept = [case for case in cohort.patients if case.id in used]
    return replace(cohort, patients=kept, patients_left_out=cohort.patients_left_out | left_out)


def _drawn_folds(cohort: Cohort, count: int, seed: int, begun: Run | None) -> list[Fold]:
    """A run of format 1 goes on with its own folds, however they would be drawn today."""
    ids = {case.id for case in cohort.patients}
    if begun and (begun.settings.format, begun.fold_count, set(begun.patients)) == (1, count, ids):
        return begun.settings.folds
    return make_folds(cohort.patients, count, seed)


def _describe_folds(folds: Sequence[Fold], cohort: Cohort, noun: str) -> list[str]:
    lines = [f"Folds    {len(folds)}, testing {', '.join(str(len(fold.test)) for fold in folds)} {noun}"]
    if (units := len({case.unit_name for case in cohort.patients})) < len(cohort.patients):
        lines[0] += f". Those with a patient, group or slide in common stay together, in {units} units"
    if any(fold.overlap for fold in folds):
        counts = ", ".join(str(len(fold.overlap)) for fold in folds)
        lines.append(
            "Overlap  Some patients, or copies of their slides, are on two sides. Not learned from, by "
            f"fold: {counts}"
        )
    return lines


def _feeder(settings: RunSettings, store: Store, device: torch.device) -> Feeder:
    cases, levels = settings.patients, settings.magnifications
    return Feeder(store, cases, levels, device, settings.draws_views, settings.max_patches)


def _describe_memory(settings: RunSettings, feeder: Feeder) -> list[str]:
    sizes = {case.id: list(map(feeder.patches_of, case.slides)) for case in settings.patients}
    largest, model = max(sizes, key=lambda name: sum(sizes[name])), model_class(settings.model)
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
