"""Bringing one slide up to date: embed what it lacks, and write its fragment."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain

import pyarrow as pa

from ..errors import FeatureStoreError, SlideError
from ..grid import MPP_AT_1X, format_levels
from ..schema import SlideRecord, new_revision, patch_schema
from ..store import Store
from ..writing import SlideUpdate, write_fragment
from .discover import SlideFile
from .embed import Embedder, MappedSlide
from .engines import EnginePlan
from .slide import ScaleOption
from .spool import coarsest_first


@dataclass(frozen=True)
class Job:
    """`stored` is the slide's record when the run began."""

    file: SlideFile
    feature_set: str
    magnifications: tuple[float, ...]
    scale: ScaleOption
    stored: SlideRecord | None

    @property
    def is_needed(self) -> bool:
        stored = self.stored
        return (
            stored is None
            or stored.status == "failed"
            or not stored.is_of_same_file(self.new_record())
            or self.changes_scale
            or bool(self.levels_lacking(stored))
        )

    @property
    def changes_scale(self) -> bool:
        if self.stored is None or self.scale.mpp in (None, self.stored.mpp):
            return False
        return self.scale.force or self.stored.mpp_source == "user"

    @property
    def stored_revision(self) -> str | None:
        return self.stored.revision if self.stored and self.stored.status == "done" else None

    def levels_lacking(self, record: SlideRecord) -> list[float]:
        settled = record.magnifications + record.absent_magnifications
        return [] if record.status == "empty" else [m for m in self.magnifications if m not in settled]

    def new_record(self) -> SlideRecord:
        return SlideRecord(
            slide=self.file.slide,
            feature_set=self.feature_set,
            status="done",
            path=str(self.file.path),
            size_bytes=self.file.size_bytes,
            modified_ns=self.file.modified_ns,
        )

    def failure(self, reason: str) -> "Outcome":
        return Outcome(self, SlideUpdate(replace(self.new_record(), status="failed", reason=reason)))


@dataclass(frozen=True)
class Outcome:
    job: Job
    update: SlideUpdate
    embedded_patches: int = 0


class Worker:
    """Lives as long as the run, and takes two jobs at a time."""

    def __init__(self, engine: EnginePlan, store: Store, cores: int) -> None:
        self._embedder = Embedder(engine.start(cores), store.recipe, cores)
        self._store = store
        self._progress: dict[str, tuple[int, int]] = {}

    def progress(self) -> dict[str, tuple[int, int]]:
        """Patches embedded and patches in all, for each slide under way."""
        return dict(self._progress)

    def run(self, job: Job) -> Outcome:
        try:
            return self._update(job)
        except (FeatureStoreError, OSError) as error:
            return job.failure(str(error))
        except Exception as error:  # A decoder can raise anything, and the slide must still fail alone.
            return job.failure(f"Unexpected {type(error).__name__}: {error}")
        finally:
            self._progress.pop(job.file.slide, None)

    def _update(self, job: Job) -> Outcome:
        with job.file.path.open("rb") as file:
            # MD5, because that is what a GDC manifest lists.
            digest = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False))
        record = replace(job.new_record(), fingerprint=f"md5:{digest.hexdigest()}")
        stored = job.stored if job.stored_revision else None
        if stored and stored.fingerprint == record.fingerprint and not job.changes_scale:
            kept = self._store.record(record.slide)
            return self._extend(job, replace(kept, path=record.path, modified_ns=record.modified_ns))
        if stored and stored.path != record.path and stored.fingerprint != record.fingerprint:
            raise SlideError(
                f"The set already holds a different slide with this id, from {stored.path or 'an export'}. "
                "Rename this file, or drop the stored slide with `fs remove`."
            )
        with self._embedder.open(job.file.path, job.scale) as mapped:
            record = _described(record, mapped)
            if not len(mapped.mask.keys(mapped.grid.base_magnification)):
                record = replace(record, status="empty", reason="No tissue was found.")
                return Outcome(job, SlideUpdate(record, replaces=job.stored_revision))
            # A slide that is embedded afresh keeps every level that it had.
            levels = {*job.magnifications, *(stored.magnifications if stored else ())}
            return self._add_levels(job, record, mapped, levels, kept_rows=())

    def _extend(self, job: Job, record: SlideRecord) -> Outcome:
        lacking = job.levels_lacking(record)
        if not lacking:
            return Outcome(job, SlideUpdate(record, replaces=job.stored_revision))
        # The stored scale and mask keep the new levels nested with the old.
        with self._embedder.open(job.file.path, ScaleOption(record.mpp, force=True), record.mask) as mapped:
            kept_rows = self._store.scan([record.slide], columns=patch_schema(self._store.recipe).names)
            return self._add_levels(job, record, mapped, set(lacking), kept_rows)

    def _add_levels(
        self,
        job: Job,
        record: SlideRecord,
        mapped: MappedSlide,
        levels: set[float],
        kept_rows: Iterable[pa.RecordBatch],
    ) -> Outcome:
        wanted = {level: mapped.mask.keys(level) for level in sorted(levels) if mapped.grid.has_level(level)}
        counts = dict(zip(record.magnifications, record.patches, strict=True))
        counts |= {level: len(keys) for level, keys in wanted.items()}
        if not counts:
            raise SlideError(
                f"It was scanned at {MPP_AT_1X / mapped.mpp:.3g}×, too coarse for "
                f"{format_levels(sorted(levels))}. Ask for a lower level with --magnifications."
            )
        record = replace(
            record,
            magnifications=sorted(counts),
            patches=[counts[level] for level in sorted(counts)],
            absent_magnifications=sorted({*record.absent_magnifications, *(levels - wanted.keys())}),
        )
        if not wanted:
            return Outcome(job, SlideUpdate(record, replaces=job.stored_revision))
        record = replace(record, revision=new_revision(), precision=self._embedder.engine.precision)
        total = sum(map(len, wanted.values()))
        with closing(self._embedder.embed(mapped, wanted)) as batches:
            rows = chain(self._counted(record.slide, batches, total), kept_rows)
            with coarsest_first(rows, self._store.location) as ordered:
                fragment = write_fragment(self._store, record.slide, record.revision, ordered)
        return Outcome(job, SlideUpdate(record, fragment, job.stored_revision), total)

    def _counted(self, slide: str, batches: Iterable[pa.RecordBatch], total: int) -> Iterator[pa.RecordBatch]:
        done = 0
        for batch in batches:
            done += len(batch)
            self._progress[slide] = done, total
            yield batch


def _described(record: SlideRecord, mapped: MappedSlide) -> SlideRecord:
    """Only numbers and fixed words are taken from the header, whose free text can name a patient."""
    return replace(
        record,
        width_px=mapped.grid.width_px,
        height_px=mapped.grid.height_px,
        mpp=mapped.mpp,
        mpp_source=mapped.mpp_source,
        objective_power=mapped.slide.objective_power,
        base_footprint_px=mapped.grid.base_footprint_px,
        vendor=mapped.slide.vendor,
        reader=mapped.slide.reader,
        thumbnail=mapped.thumbnail,
        mask=mapped.mask.to_png(),
    )
