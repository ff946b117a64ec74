"""The report on training runs."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from featurestore import FeatureStoreError, NotFoundError, Store, format_levels, progress_bar
from featurestore.reports import Page, patch_pictures

from ..cohort.cases import Case, describe_strata
from ..models.own import OwnModel
from ..runs.comparison import Runs, compare, plot_comparison, standings_table
from ..runs.ensemble import Ensemble
from ..runs.folder import Run
from ..runs.results import run_plots
from ..tasks.base import Verdict
from ..tasks.metrics import describe_metrics
from .heatmaps import UnplacedError, attention_of

_LISTED_MISTAKES, _TOP_PATCHES, _HEATMAP_PX = 10, 4, 512


@dataclass(frozen=True)
class _Case:
    patient: Case
    fold: int
    score: float
    verdict: Verdict


def report_runs(
    folders: Runs,
    out: str | os.PathLike[str],
    store: str | os.PathLike[str] | None = None,
    feature_set: str | None = None,
    *,
    model: OwnModel | Sequence[OwnModel] | None = None,
    heatmaps: int | None = None,
    device: str = "auto",
    verbose: bool = True,
) -> Path:
    """Write index.html. `heatmaps` limits each run's pictures to that many slides, the most wrong first."""
    standings = compare(folders, paired=None)
    page, sections, lost = Page(out, "runs", __package__), [], None
    for standing in standings:
        run = Run(standing.run, model)
        settings, cases = run.settings, sorted(_cases(run), key=lambda case: -case.verdict.error)
        section: dict[str, Any] = {
            "run": run,
            "name": standing.run,
            "headline": describe_metrics(run.metrics),
            "levels": format_levels(settings.magnifications),
            "cohort": f"{len(settings.patients)} {'slides' if settings.by_slide else 'patients'} "
            f"({describe_strata(settings.patients)})",
            "by_fold": ", ".join(
                "undefined" if each is None else f"{each:.3f}" for each in run.metrics["folds"]
            ),
            "plots": [page.inline(figure) for figure in run_plots(run).values()],
            "mistakes": [case for case in cases if case.verdict.is_mistake][:_LISTED_MISTAKES],
            "cards": {},
            "note": None,
        }
        try:
            if heatmaps != 0:
                own = _store_of(run, store, feature_set)
                section["cards"] = _cards(run, own, cases, page, heatmaps, device, verbose)
        except FeatureStoreError as error:
            section["note"] = f"No heatmaps. {error}"
            lost = lost if isinstance(error, UnplacedError) else error
        sections.append(section)
    headers, rows = standings_table(standings)
    comparison = {
        "headers": headers,
        "rows": rows,
        "is_paired": any(standing.difference is not None for standing in standings),
        "plot": page.inline(plot_comparison(standings)),
    }
    path = page.write("runs.html", sections=sections, comparison=comparison)
    if lost:
        raise FeatureStoreError(f"Wrote {path}, but without heatmaps. {lost} Or set --heatmaps to 0.")
    return path


def _store_of(run: Run, location: str | os.PathLike[str] | None, feature_set: str | None) -> Store:
    store = run.features_in(run.open_store(location, feature_set))
    if not any(map(run.knows, store.records.values())):
        raise NotFoundError(f"{store.name} in {store.location} holds none of the slides of {run.folder}.")
    return store


def _cases(run: Run) -> Iterator[_Case]:
    for fold, (cases, scores) in enumerate(run.out_of_fold()):
        for case, own, verdict in zip(cases, scores, run.task.verdicts(cases, scores), strict=True):
            yield _Case(case, fold, own[-1], verdict)


def _cards(
    run: Run, store: Store, cases: list[_Case], page: Page, limit: int | None, device: str, verbose: bool
) -> dict[str, dict[str, Any]]:
    ensemble = cache(lambda fold: Ensemble(run, fold, device))
    owners = {
        slide: case
        for case in cases
        for slide in case.patient.slides
        if slide in store.placements and run.knows(store.records[slide])
    }
    shown, cards = list(owners)[:limit], {}
    records = store.pictured_records(shown)
    for number, record in enumerate(progress_bar("Drawing heatmaps", len(shown), verbose, iterable=records)):
        case = owners[record.slide]
        attention = attention_of(ensemble(case.fold), store, record)
        keys = attention.top_keys(_TOP_PATCHES)
        patches, is_real = patch_pictures(store, record.slide, keys) if record.thumbnail else ([], False)
        cards[record.slide] = {
            "number": number,
            "case": case,
            "heatmap": page.add_picture(attention.overlay(_HEATMAP_PX)),
            "patches": list(map(page.add_picture, patches)),
            "is_real": is_real,
        }
    return cards
