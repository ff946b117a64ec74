"""The report on a feature set."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from joblib import cpu_count
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from ..analysis.summaries import commonest_level
from ..core.errors import UsageError
from ..core.grid import MPP_AT_1X, format_levels
from ..core.sites import barcode_site
from ..store.snapshot import Snapshot
from ..store.tables import list_sets
from ..system.progress import progress_bar
from ..system.spreadsheets import write_csv
from ..system.threads import Threads
from .pages import Page
from .slide_map import draw_maps
from .surveying import Survey, survey_slide
from .suspicion import FLAGGED_FROM, add_findings

MAX_REPORTED_SLIDES = 30_000
_MAX_THREADS = 8


@dataclass(frozen=True)
class CohortReport:
    """`flagged` gives each suspicious slide's reasons, the most suspicious first."""

    page: Path
    slides: int
    flagged: dict[str, list[str]]


def report_cohort(
    store: Snapshot,
    folder: str | os.PathLike[str],
    labels: Mapping[str, Mapping[str, str]] | None = None,
    verbose: bool = True,
) -> CohortReport:
    """Write index.html and slides.csv. `labels` maps a title to each slide's value, to colour the map by."""
    if (count := len(store.records)) > MAX_REPORTED_SLIDES:
        raise UsageError(
            f"A report covers up to {MAX_REPORTED_SLIDES:,} slides. See `fs export --format store`."
        )
    page, level = Page(folder, "cohort"), commonest_level(store) if store.placements else None
    with threadpool_limits(1):
        surveyed = Threads(min(_MAX_THREADS, cpu_count()), "survey").map_ahead(
            lambda record: survey_slide(store, record, level, page), store.pictured_records(store.records)
        )
        surveys: list[Survey] = list(progress_bar("Drawing slides", count, verbose, iterable=surveyed))
    add_findings(surveys)
    surveys.sort(key=lambda survey: -survey.suspicion)
    records = store.records.values()
    scanners = {
        record.slide: f"{record.vendor or 'imported'}, {MPP_AT_1X / record.mpp:.0f}×"
        for record in records
        if record.mpp
    }
    sites = {
        slide: site
        for slide in store.records
        if (site := barcode_site(slide) or barcode_site(store.patients.get(slide, "")))
    }
    known = {**(labels or {}), **({"site": sites} if sites and "site" not in (labels or {}) else {})}
    flagged = [survey for survey in surveys if survey.suspicion >= FLAGGED_FROM]
    _write_table(page.path.with_name("slides.csv"), surveys)
    path = page.write(
        "cohort.html",
        store=store,
        surveys=surveys,
        flagged_from=FLAGGED_FROM,
        flagged=len(flagged),
        statuses=Counter(record.status for record in records),
        patches={format_levels([m]): patches for m, patches in store.patch_counts().items()},
        scanners=Counter(scanners.values()).most_common(),
        scanner_of=scanners,
        labels=known,
        sets={name: Snapshot(store.location, name).recipe for name in list_sets(store.location)},
        slides_size=tqdm.format_sizeof(sum(max(0, record.size_bytes or 0) for record in records), "B"),
        set_size=tqdm.format_sizeof(_stored_bytes(store), "B"),
        level=level is not None and format_levels([level]),
        maps=draw_maps(surveys, known | {"scanner": scanners}),
    )
    return CohortReport(path, count, {s.record.slide: [words for _, words in s.findings] for s in flagged})


def _stored_bytes(store: Snapshot) -> int:
    return sum(
        file.file_size_bytes or 0 for each in store.table.get_fragments() for file in each.metadata.files
    )


def _write_table(path: Path, surveys: Sequence[Survey]) -> None:
    measures = ["suspicion", "tissue_mm2", "ink_share", "sharpness", "blurred_share"]
    rows = (
        [
            each.record.slide,
            each.record.status,
            "; ".join(words for _, words in each.findings),
            sum(each.record.patches),
            each.record.mpp,
            *(None if (value := getattr(each, name)) is None else round(value, 3) for name in measures),
        ]
        for each in surveys
    )
    write_csv(path, ["slide", "status", "findings", "patches", "mpp", *measures], rows)
