"""What an ingest has to do, found without starting workers or loading a model."""

import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..core.errors import NotFoundError, UsageError
from ..core.facts import Kind, Statement
from ..core.freshness import Action
from ..core.grid import base_magnification, format_levels
from ..core.identity import loose_id, slide_id
from ..core.options import with_keywords
from ..slides.discover import SlideFile, discover
from ..slides.manifest import read_manifest
from ..store.locations import Location, Root, store_root
from ..system.progress import describe_skipped, say
from .jobs import Job, in_shard, missing_files
from .options import IngestOptions
from .sets import SetPlan, plan_sets
from .slide_facts import GivenFacts, KnownSlides

_TITLES: dict[Kind, str] = {"patient": "Patients", "mpp": "Scales", "mask": "Masks", "region": "Regions"}


@dataclass(frozen=True)
class IngestPlan:
    """`unchanged` slides need nothing in a set. `statements` and `mask_files` are new to the store."""

    root: Root
    sets: dict[str, SetPlan]
    jobs: list[Job]
    unchanged: dict[str, list[str]]
    statements: list[Statement]
    mask_files: dict[str, Path]
    verbose: bool
    began: float

    def say(self, *lines: str) -> None:
        say(*lines, verbose=self.verbose)


@with_keywords(options=IngestOptions)
def plan_ingest(
    paths: Location | Iterable[Location] = (),
    store: Location = "fs-store",
    *,
    options: IngestOptions,
    verbose: bool = True,
) -> IngestPlan:
    """Find what the sets lack of these slides and levels, and write nothing."""
    began, root = time.monotonic(), store_root(store)
    if options.magnifications is not None:
        base_magnification(options.magnifications)
    known = KnownSlides(root)
    given = GivenFacts(options, known)
    expected = read_manifest(Path(options.manifest)) if options.manifest else {}
    sought = [paths] if isinstance(paths, str | os.PathLike) else list(paths) or given.table.files()
    if not sought:
        raise UsageError("Give slide files or folders, or a --slide-table with a column of files.")
    found = discover(sought, given.table, options.mpp is not None, given.mask_files)
    sets, levels = plan_sets(root, options)
    records = {name: each.existing.records if each.existing else {} for name, each in sets.items()}
    every_id = {loose_id(file.slide) for file in found.files}

    def job_for(file: SlideFile) -> Job:
        file = replace(file, slide=known.spelling_of(file.slide))
        facts, masks = given.about(file, every_id)
        return Job(
            file,
            levels,
            {name: held.get(file.slide) for name, held in records.items()},
            said=tuple(known.statements.get(file.slide, ())),
            given=known.said_under_former_id(file) | facts,
            given_masks=masks,
            fallback_mpp=None if options.force_mpp else options.mpp,
            sequence=known.next_sequence,
            fingerprint=known.fingerprint_of(file),
            expected=expected.get(slide_id(file.path.name)),
        )

    files = in_shard(found.files + missing_files(found.files, expected, records.values()), options.shard)
    every_job = list(map(job_for, files))
    for kind in given.folders:
        if not options.shard and not any(getattr(job.given_masks, kind) for job in every_job):
            raise NotFoundError(
                f"No file in --{kind}s is named after a slide, as {files[0].slide}.geojson would be."
            )
    statements, mask_files, jobs = [], {}, []
    for job in every_job:
        statements += (new := job.unrecorded())
        for statement in new:
            if statement.value and (path := vars(job.given_masks).get(statement.kind)):
                mask_files[statement.value] = path
        jobs.append(replace(job, said=(*job.said, *new)).narrowed())
    unchanged = {name: [job.file.slide for job in jobs if name not in job.stored] for name in sets}
    pending = [job for job in jobs if job.stored]
    plan = IngestPlan(root, sets, pending, unchanged, statements, mask_files, verbose, began)

    size_gb = sum(max(0, job.file.size_bytes) for job in pending) / 1e9
    share = f"{len(files)} in this shard, " if options.shard else ""
    size_px = next(iter(sets.values())).recipe.patch_size_px
    plan.say(
        f"Slides   {len(found.files)} found, {share}{len(pending)} to do ({size_gb:.2f} GB)",
        *describe_skipped(found.skipped),
        *_describe_facts(every_job),
        f"Store    {root}",
        *(f"Set      {name}: {each.recipe.describe()}" for name, each in sets.items()),
        f"Levels   {format_levels(levels)}, in patches of {size_px} px",
    )
    return plan


def _describe_facts(jobs: Sequence[Job]) -> list[str]:
    lines = []
    for kind, title in _TITLES.items():
        if count := sum(kind in job.facts for job in jobs):
            earlier = sum(kind in job.facts and kind not in job.given for job in jobs)
            source = f", {earlier} of them as given before" if earlier else ""
            lines.append(f"{title:<8} for {count} of {len(jobs)} slides{source}")
    if any(job.fallback_mpp and "mpp" in job.facts and "mpp" not in job.given for job in jobs):
        lines.append("Note     Plain --mpp replaces no scale that was given before. --force-mpp does")
    otherwise_masked = sum(
        any(
            record and record.user_masks != job.masks_fingerprint and job.action(name) is not Action.MAKE
            for name, record in job.stored.items()
        )
        for job in jobs
    )
    if otherwise_masked:
        lines.append(
            f"Note     {otherwise_masked} slides keep the other mask or region that they were stored under, "
            "until you give one for this set"
        )
    return lines
