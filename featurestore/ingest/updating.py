"""Bringing one slide up to date in every set: embed what each lacks, and write its fragments."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cache, cached_property

import pyarrow as pa

from ..core.errors import SlideError
from ..core.freshness import Action, clash_with, levels_lacking
from ..core.grid import MPP_AT_1X, format_levels
from ..core.schema import SlideRecord, new_revision, patch_schema
from ..embed.embedder import Embedder
from ..slides.patches import Patch
from ..slides.slide import Slide
from ..store.snapshot import Snapshot
from ..store.writing import SlideUpdate, write_fragment
from ..tissue.mapping import MappedSlide
from .job_masks import masks_of
from .jobs import Job, Outcome
from .spool import Spool


@dataclass(frozen=True)
class _Task:
    """What one set gets. `levels` are to be embedded, beside the record's own if it has any."""

    record: SlideRecord
    mapped: MappedSlide
    levels: list[float]
    replaces: str | None


class SlideUpdater:
    """`report` is told the patches embedded so far, and in all."""

    def __init__(
        self, job: Job, stores: Mapping[str, Snapshot], embedder: Embedder, report: Callable[[int, int], None]
    ) -> None:
        self._job, self._stores, self._embedder, self._report = job, stores, embedder, report
        self._resources = ExitStack()

    def run(self) -> Outcome:
        job, recipe, threads = self._job, self._embedder.recipe, self._embedder.readers
        if job.expected and job.expected.fingerprint != job.fingerprint:
            raise SlideError("Its MD5 is not the manifest's. Download it again.")

        @cache
        def find() -> MappedSlide:
            with masks_of(job, next(iter(self._stores.values())).location) as masks:
                return MappedSlide.find(
                    self._slide, recipe, job.scale.choose(self._slide.scan), masks, threads
                )

        updates: list[tuple[SlideUpdate, int]] = []
        passes: dict[object, list[_Task]] = defaultdict(list)
        with self._resources:
            for name in job.stored:
                try:
                    planned = self._plan(name, find)
                except SlideError as error:
                    updates.append(job.failed_in(name, str(error)))
                    continue
                if isinstance(planned, _Task):
                    passes[planned.mapped.grid, planned.mapped.mask.png, planned.record.min_tissue].append(
                        planned
                    )
                else:
                    updates.append((planned, 0))
            for tasks in passes.values():
                updates += self._embed(tasks)
        return Outcome(job, updates)

    @cached_property
    def _slide(self) -> Slide:
        return self._resources.enter_context(Slide(self._job.file.path, self._embedder.recipe.icc))

    def _plan(self, name: str, find: Callable[[], MappedSlide]) -> _Task | SlideUpdate:
        job, stored, action = self._job, self._job.stored[name], self._job.action(name)
        replaces = stored.revision if stored and stored.status == "done" else None
        if action is Action.REFUSE:
            raise SlideError(clash_with(stored))
        if stored and action is not Action.MAKE:
            record = job.described(self._stores[name].record(stored.slide))
            if action is not Action.EXTEND:
                return job.amended(record)
            mapped = MappedSlide.restore(self._slide, self._embedder.recipe, record)
            return _task(record, mapped, levels_lacking(record, job.magnifications), replaces)
        if stored and stored.mask_hashes.keys() - {each.kind for each in job.said}:
            raise SlideError(
                "It must be embedded afresh, and had a mask or region of which the store has no copy. Give "
                "that again, or take it back with --masks none or --regions none."
            )
        mapped = find()
        record = replace(mapped.described(job.new_record(name)), user_masks=job.masks_fingerprint)
        if not mapped.has_tissue:
            return SlideUpdate(
                replace(record, status="empty", reason="No tissue was found."), replaces=replaces
            )
        # A slide that is embedded afresh keeps every level that it had.
        return _task(
            record,
            mapped,
            sorted({*job.magnifications, *(stored.magnifications if stored else ())}),
            replaces,
        )

    def _embed(self, tasks: list[_Task]) -> list[tuple[SlideUpdate, int]]:
        """These sets share a grid and a mask, and so one reading of the slide."""
        mapped, lost = tasks[0].mapped, list[Patch]()
        levels_of = {task.record.feature_set: task.levels for task in tasks}
        wanted = {
            level: mapped.mask.keys(level) for level in sorted({m for task in tasks for m in task.levels})
        }
        done, total = 0, sum(len(wanted[level]) for task in tasks for level in task.levels)
        spools = {
            name: self._resources.enter_context(closing(Spool(self._stores[name].location)))
            for name in levels_of
        }
        with closing(self._embedder.embed(mapped, wanted, lost, levels_of)) as embedded:
            for batches in embedded:
                for name, batch in batches.items():
                    spools[name].add(batch)
                    done += len(batch)
                self._report(done, total)
        return [self._write(task, spools[task.record.feature_set], lost) for task in tasks]

    def _write(self, task: _Task, spool: Spool, lost: list[Patch]) -> tuple[SlideUpdate, int]:
        record, store, embedded = task.record, self._stores[task.record.feature_set], spool.counts.total()
        if record.magnifications:
            for batch in store.scan([record.slide]):
                spool.add(_with_every_column(batch, patch_schema(store.recipe)))
        record = replace(
            record,
            revision=new_revision(),
            first_checksum=record.content if record.magnifications else None,
            magnifications=sorted(spool.counts),
            patches=[count for _, count in sorted(spool.counts.items())],
            lost_patches=sorted(
                record.lost_patches + [[*p[:3]] for p in lost if p.magnification in task.levels]
            ),
            precision=self._embedder.encodings[record.feature_set].engine.precision,
        )
        fragment = write_fragment(store, record.slide, record.revision, spool.coarsest_first())
        return SlideUpdate(record, fragment, task.replaces), embedded


def _with_every_column(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """A column that the set lacks is unknown."""
    names = batch.schema.names
    columns = [batch[each.name] if each.name in names else pa.nulls(len(batch), each.type) for each in schema]
    return pa.record_batch(columns, schema=schema)


def _task(
    record: SlideRecord, mapped: MappedSlide, levels: list[float], replaces: str | None
) -> _Task | SlideUpdate:
    possible = list(filter(mapped.grid.has_level, levels))
    if not possible and not record.magnifications:
        raise SlideError(
            f"It was scanned at {MPP_AT_1X / mapped.scale.mpp:.3g}×, too coarse for {format_levels(levels)}. "
            "Ask for a lower level with --magnifications."
        )
    absent = sorted({*record.absent_magnifications, *levels} - set(possible))
    record = replace(record, absent_magnifications=absent)
    return _Task(record, mapped, possible, replaces) if possible else SlideUpdate(record, replaces=replaces)
