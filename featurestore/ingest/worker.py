"""Bringing one slide up to date: embed what it lacks, and write its fragment."""

import hashlib
import os
import pickle
import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa

from ..errors import FeatureStoreError, SlideError, StoreWriteError
from ..grid import MPP_AT_1X, format_levels
from ..locations import brief, files_of, require_atomic_commits
from ..schema import SlideRecord, new_revision, patch_schema
from ..store import Store
from ..writing import SlideUpdate, write_fragment
from .embed import Embedder, MappedSlide
from .encoders import file_sha256
from .engines import EnginePlan
from .jobs import Job, Outcome
from .slide import ScaleOption
from .spool import coarsest_first

_READ_BYTES = 8 << 20


@dataclass(frozen=True)
class Setup:
    """What a worker starts from. The store stays pickled until the worker can say why it does not open."""

    engine: EnginePlan
    pickled_store: bytes
    lease_path: str
    slide_paths: list[str]
    is_remote: bool


@dataclass(frozen=True)
class Pulse:
    """`steps` rises while anything moves. `patches` is (embedded, in all) for each slide under way."""

    steps: int = 0
    patches: dict[str, tuple[int, int]] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)


class Worker:
    """Lives as long as the run, and takes two jobs at a time."""

    def start(self, setup: Setup, cores: int) -> None:
        try:
            self._store: Store = pickle.loads(setup.pickled_store)
            files_of(self._store.location).head(setup.lease_path)
        except (FeatureStoreError, OSError) as error:
            raise FeatureStoreError(f"It cannot see the store ({brief(error)}).") from None
        if setup.is_remote:
            _check_node(setup, self._store)
        self._embedder = Embedder(setup.engine.start(cores), self._store.recipe, cores)
        self._progress: dict[str, tuple[int, int]] = {}
        self._reads, self._storage_seconds = 0, 0.0

    def pulse(self) -> tuple[None, Pulse]:
        readers, lanes = self._embedder.readers, self._embedder.lanes
        seconds = {
            "storage": self._storage_seconds,
            "decoding": readers.busy_seconds,
            "the encoder": lanes.busy_seconds,
        }
        return None, Pulse(self._reads + readers.steps + lanes.steps, dict(self._progress), seconds)

    def run(self, job: Job) -> tuple[Outcome, Pulse]:
        try:
            outcome = self._update(job)
        except (StoreWriteError, MemoryError):  # Whose fault it is, the driver decides.
            raise
        except (FeatureStoreError, OSError) as error:
            outcome = job.failure(str(error))
        except Exception as error:  # A decoder can raise anything, and the slide must still fail alone.
            outcome = job.failure(f"Unexpected {type(error).__name__}: {error}")
        self._progress.pop(job.file.slide, None)
        return outcome, self.pulse()[1]

    def _fingerprint(self, path: Path) -> str:
        """MD5, as a GDC manifest lists. Its large sequential reads also fill the page cache."""
        digest, buffer = hashlib.md5(usedforsecurity=False), np.empty(_READ_BYTES, np.uint8).data
        with path.open("rb", buffering=0) as file:
            while True:
                began = time.perf_counter()
                count = file.readinto(buffer)
                self._storage_seconds += time.perf_counter() - began
                self._reads += 1
                if not count:
                    return f"md5:{digest.hexdigest()}"
                digest.update(buffer[:count])

    def _update(self, job: Job) -> Outcome:
        record = replace(job.new_record(), fingerprint=self._fingerprint(job.file.path))
        if job.expected and job.expected.fingerprint != record.fingerprint:
            raise SlideError("Its MD5 is not the manifest's. Download it again.")
        stored = job.stored if job.stored_revision else None
        if stored and stored.fingerprint == record.fingerprint and not job.changes_scale:
            kept = self._store.record(record.slide)
            return self._extend(job, replace(kept, path=record.path, modified_ns=record.modified_ns))
        if stored and stored.path != record.path and stored.fingerprint not in (None, record.fingerprint):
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


def _check_node(setup: Setup, store: Store) -> None:
    if unseen := [path for path in setup.slide_paths if not os.access(path, os.R_OK)]:
        raise FeatureStoreError(f"It cannot read {len(unseen)} of the slides, such as {unseen[0]}.")
    weights = setup.engine.encoder.weights
    if not os.access(weights, os.R_OK) or file_sha256(weights) != setup.engine.encoder.weights_sha256:
        raise FeatureStoreError(
            f"It cannot see the weights, {weights}. Put them, or HF_HOME, on a shared disk."
        )
    require_atomic_commits(store.location)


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
