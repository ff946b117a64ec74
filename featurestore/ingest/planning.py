"""What an ingest has to do, found without starting workers or loading a model."""

import os
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any
from unicodedata import normalize

from tqdm import tqdm

from ..core.errors import NotFoundError, UsageError
from ..core.facts import MASK_KINDS, Kind, Statement, in_force
from ..core.freshness import Action
from ..core.grid import base_magnification, format_levels
from ..core.identity import loose_id, slide_id
from ..encoders.custom import CustomEncoder as CustomEncoder
from ..slides.discover import SlideFile, discover
from ..slides.manifest import read_manifest
from ..slides.scale import ScaleOption
from ..slides.slide_table import TAKE_BACK, SlideTable
from ..store.catalog import read_rows
from ..store.locations import Location, Root, store_root
from ..store.rows import reading
from ..store.statements import Statements, facts_version, next_sequence, read_statements
from ..store.tables import SLIDES_TABLE, has_table, open_table
from ..system.progress import describe_skipped
from ..tissue.user_masks import UserMasks, stored_name
from .job_masks import MaskFolder
from .jobs import Job, in_shard, missing_files
from .sets import SetPlan, plan_sets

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

    def say(self, line: str) -> None:
        if self.verbose:
            tqdm.write(line, file=sys.stderr)


def plan_ingest(
    paths: Location | Iterable[Location],
    store: Location = "fs-store",
    *,
    encoder: str | Path | CustomEncoder | Any = None,
    weights: Location | Sequence[Location | None] | None = None,
    magnifications: Iterable[float] | None = None,
    name: str | Sequence[str] | None = None,
    mpp: float | None = None,
    force_mpp: bool = False,
    slide_table: Location | None = None,
    masks: Location | None = None,
    regions: Location | None = None,
    patch_size_px: int | None = None,
    dtype: str | None = None,
    icc: bool | None = None,
    views: int | None = None,
    manifest: Location | None = None,
    shard: tuple[int, int] | None = None,
    verbose: bool = True,
) -> IngestPlan:
    """Find what the sets lack of these slides and levels, and write nothing."""
    began, levels = time.monotonic(), None if magnifications is None else list(map(float, magnifications))
    if levels is not None:
        base_magnification(levels)
    scale, root = ScaleOption(mpp, force_mpp), store_root(store)
    expected = read_manifest(Path(manifest)) if manifest else {}
    known = _Known(root)
    table = SlideTable(Path(slide_table) if slide_table else None, chain(*known.statements.values()))
    asked = {kind: where for kind, where in zip(MASK_KINDS, (masks, regions), strict=True) if where}
    folders = {kind: MaskFolder(Path(where)) for kind, where in asked.items() if str(where) != TAKE_BACK}
    if not (sought := list([paths] if isinstance(paths, str | os.PathLike) else paths) or table.files()):
        raise UsageError("Give slide files or folders, or a --slide-table with a column of files.")
    found = discover(
        sought, table, mpp is not None, [file for each in folders.values() for file in each.files]
    )
    sets, wanted = plan_sets(
        root, encoder, weights, name, levels, patch_size_px=patch_size_px, dtype=dtype, icc=icc, views=views
    )
    records = {key: each.existing.records if each.existing else {} for key, each in sets.items()}
    every_id, name_of = {loose_id(file.slide) for file in found.files}, cache(stored_name)

    def job_for(file: SlideFile) -> Job:
        file, row = replace(file, slide=known.spelling_of(file.slide)), file.row
        drawn: dict[str, Path | None] = {}
        given: dict[Kind, str | None] = dict.fromkeys([*asked.keys() - folders.keys(), *row.taken_back])
        for kind in MASK_KINDS:
            path = getattr(row, kind) or (kind in folders and folders[kind].mask_of(file, every_id))
            if path:
                drawn[kind], given[kind] = path, name_of(path)
        is_renamed = row.slide != (table.earlier_id(file.path, file.size_bytes) or slide_id(file.path.name))
        forced = row.mpp or (scale.mpp if scale.force else None)
        stated: dict[Kind, str | None] = {
            "id": row.slide if is_renamed else None,
            "patient": row.patient,
            "mpp": repr(float(forced)) if forced else None,
        }
        given |= {kind: value for kind, value in stated.items() if value}
        return Job(
            file,
            wanted,
            {key: held.get(file.slide) for key, held in records.items()},
            said=tuple(known.statements.get(file.slide, ())),
            given=known.said_under_former_id(file) | given,
            given_masks=UserMasks(**drawn),
            fallback_mpp=None if scale.force else scale.mpp,
            sequence=known.next_sequence,
            fingerprint=known.fingerprint_of(file),
            expected=expected.get(slide_id(file.path.name)),
        )

    files = in_shard(found.files + missing_files(found.files, expected, records.values()), shard)
    every_job = list(map(job_for, files))
    for kind in folders:
        if not shard and not any(getattr(job.given_masks, kind) for job in every_job):
            raise NotFoundError(
                f"No file in --{kind}s is named after a slide, as {files[0].slide}.geojson would be."
            )
    new = [job.unrecorded() for job in every_job]
    mask_files = {
        name_of(path): path
        for statements, job in zip(new, every_job, strict=True)
        for statement in statements
        if (path := vars(job.given_masks).get(statement.kind))
    }
    jobs = [replace(job, said=(*job.said, *own)).narrowed() for job, own in zip(every_job, new, strict=True)]
    unchanged = {key: [job.file.slide for job in jobs if key not in job.stored] for key in sets}
    pending = [job for job in jobs if job.stored]
    plan = IngestPlan(root, sets, pending, unchanged, list(chain(*new)), mask_files, verbose, began)

    size_gb = sum(max(0, job.file.size_bytes) for job in plan.jobs) / 1e9
    share = f"{len(files)} in this shard, " if shard else ""
    lines = [f"Slides   {len(found.files)} found, {share}{len(plan.jobs)} to do ({size_gb:.2f} GB)"]
    lines += [*describe_skipped(found.skipped), *_describe_facts(every_job), f"Store    {root}"]
    lines += [f"Set      {key}: {each.recipe.describe()}" for key, each in sets.items()]
    size_px = next(iter(sets.values())).recipe.patch_size_px
    plan.say("\n".join([*lines, f"Levels   {format_levels(wanted)}, in patches of {size_px} px"]))
    return plan


class _Known:
    """What the store knows of slides, from all its sets."""

    def __init__(self, root: Root) -> None:
        self.statements: Statements = {}
        rows = []
        if has_table(root, SLIDES_TABLE):
            catalog = open_table(root, SLIDES_TABLE)
            with reading(catalog):
                self.statements = read_statements(root, catalog, facts_version(root))
                rows = read_rows(catalog, None, ["slide", "path", "size_bytes", "modified_ns", "fingerprint"])
        self.next_sequence = next_sequence(self.statements)
        self._spellings = {normalize("NFC", row["slide"]): row["slide"] for row in rows}
        self._fingerprints = {
            (row["slide"], row["path"], row["size_bytes"], row["modified_ns"]): row["fingerprint"]
            for row in rows
            if row["fingerprint"]
        }
        self._ids = {tuple(file): (slide, mark) for (slide, *file), mark in self._fingerprints.items()}

    def spelling_of(self, slide: str) -> str:
        """A copy to or from macOS changes how the accents in a file's name are encoded."""
        return str(self._spellings.get(normalize("NFC", slide), slide))

    def said_under_former_id(self, file: SlideFile) -> dict[Kind, str | None]:
        """A file that is given a new id keeps everything else."""
        former, fingerprint = self._ids.get((str(file.path), file.size_bytes, file.modified_ns), (None, None))
        if former is None or self.fingerprint_of(file):
            return {}
        said = in_force(self.statements.get(former, ()), fingerprint, str(file.path), file.size_bytes)
        return {kind: each.value for kind, each in said.items() if kind != "id"}

    def fingerprint_of(self, file: SlideFile) -> str | None:
        return self._fingerprints.get((file.slide, str(file.path), file.size_bytes, file.modified_ns))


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
