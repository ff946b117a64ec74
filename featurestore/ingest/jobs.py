"""What is to be done for each slide, and what came of it."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from ..core.errors import UsageError
from ..core.facts import MASK_KINDS, Kind, Statement, in_force, mask_hash, values_of
from ..core.freshness import Action, Offer, next_action
from ..core.identity import slide_id
from ..core.schema import SlideRecord
from ..slides.discover import SlideFile
from ..slides.manifest import Expected
from ..slides.scale import ScaleOption
from ..store.writing import SlideUpdate
from ..tissue.user_masks import UserMasks


@dataclass(frozen=True)
class Job:
    """`stored` is the slide's record in each set as the run began, and `expected` its manifest line.

    `said` is what the store was told of this id before, and `given` what this command says of the file.
    `fingerprint` is known before the file is read if some set has seen it unchanged.
    """

    file: SlideFile
    magnifications: tuple[float, ...]
    stored: Mapping[str, SlideRecord | None]
    said: tuple[Statement, ...] = ()
    given: Mapping[Kind, str | None] = field(default_factory=dict)
    given_masks: UserMasks = field(default_factory=UserMasks)
    fallback_mpp: float | None = None
    sequence: int = 0
    fingerprint: str | None = None
    expected: Expected | None = None

    @cached_property
    def facts(self) -> dict[Kind, str]:
        return values_of(self._statements, next(filter(None, self.stored.values()), None))

    @property
    def scale(self) -> ScaleOption:
        if "mpp" in self.facts:
            return ScaleOption(float(self.facts["mpp"]), force=True)
        return ScaleOption(self.fallback_mpp or float(self.facts.get("fallback_mpp", 0)) or None)

    @property
    def masks_fingerprint(self) -> str | None:
        return " ".join(f"{k}:{mask_hash(self.facts[k])}" for k in MASK_KINDS if k in self.facts) or None

    def action(self, feature_set: str) -> Action:
        stored, scale = self.stored[feature_set], self.scale
        is_same = stored.fingerprint == self.fingerprint if stored and self.fingerprint else None
        offer = Offer(
            path=str(self.file.path),
            size_bytes=self.file.size_bytes,
            modified_ns=self.file.modified_ns,
            is_same_content=is_same,
            magnifications=self.magnifications,
            mpp=scale.mpp if scale.force else None,
            fallback_mpp=scale.mpp,
            masks={k: name and mask_hash(name) for k, name in self.given.items() if k in MASK_KINDS},
            patient=self.given.get("patient"),
        )
        return next_action(stored, offer)

    def narrowed(self) -> Self:
        """For only those sets that need something of this slide."""
        doubts_manifest = self.expected is not None and self.expected.fingerprint != self.fingerprint
        needy = [name for name in self.stored if doubts_manifest or self.action(name) is not Action.KEEP]
        return replace(self, stored={name: self.stored[name] for name in needy})

    @property
    def needs_only_amending(self) -> bool:
        return self.expected is None and all(self.action(name) is Action.AMEND for name in self.stored)

    def unrecorded(self) -> list[Statement]:
        """What must be added to the store for this file's facts to be found by its path and its content."""
        path = str(self.file.path)
        recorded = in_force(self.said, self.fingerprint, path, self.file.size_bytes)
        unrecorded = []
        for kind, statement in self._statements.items():
            old = recorded.get(kind)
            if old is None or old.value != statement.value:
                unrecorded.append(statement)
            elif (
                self.fingerprint
                and old.names_a_file
                and (old.fingerprint, old.path) != (self.fingerprint, path)
            ):
                unrecorded.append(self._statement(kind, old.value, old.sequence))
        return unrecorded

    @cached_property
    def _statements(self) -> dict[Kind, Statement]:
        given = {kind: self._statement(kind, value, self.sequence) for kind, value in self.given.items()}
        return in_force(self.said, self.fingerprint, str(self.file.path), self.file.size_bytes) | given

    def _statement(self, kind: Kind, value: str | None, sequence: int) -> Statement:
        file = self.file
        return Statement(file.slide, kind, value, self.fingerprint, str(file.path), file.size_bytes, sequence)

    @property
    def download_problem(self) -> str | None:
        if self.expected is None or self.expected.size_bytes == self.file.size_bytes:
            return None
        if self.file.size_bytes < 0:
            return "It is in the manifest, but was not found. Download it."
        sizes = f"{self.file.size_bytes:,} of the manifest's {self.expected.size_bytes:,} bytes"
        return f"It has {sizes}. Download it again."

    def new_record(self, feature_set: str) -> SlideRecord:
        return self.described(SlideRecord(slide=self.file.slide, feature_set=feature_set, status="done"))

    def described(self, record: SlideRecord) -> SlideRecord:
        """With this file and its patient."""
        return replace(
            record,
            path=str(self.file.path),
            size_bytes=self.file.size_bytes,
            modified_ns=self.file.modified_ns,
            fingerprint=self.fingerprint,
            patient=self.facts.get("patient"),
        )

    def amended(self, record: SlideRecord) -> SlideUpdate:
        return SlideUpdate(self.described(record), replaces=record.revision if record.patches else None)

    def failed_in(self, feature_set: str, reason: str) -> tuple[SlideUpdate, int]:
        return SlideUpdate(replace(self.new_record(feature_set), status="failed", reason=reason)), 0

    def failure(self, reason: str) -> "Outcome":
        return Outcome(self, [self.failed_in(name, reason) for name in self.stored])


@dataclass(frozen=True)
class Outcome:
    """An update for each set, with the number of patches that were embedded for it."""

    job: Job
    updates: list[tuple[SlideUpdate, int]]

    def unrecorded(self) -> list[Statement]:
        """A plain --mpp says something only of the slides that turned out to need it."""
        job = self.job
        needed_it = any(update.record.mpp_source == "user" for update, _ in self.updates)
        if needed_it and job.fallback_mpp and not job.scale.force:
            job = replace(job, given={**job.given, "fallback_mpp": repr(job.fallback_mpp)})
        return job.unrecorded()


def missing_files(
    found: list[SlideFile], manifest: Mapping[str, Expected], sets: Collection[Mapping[str, SlideRecord]]
) -> list[SlideFile]:
    """Stand-ins for the manifest's slides that are neither on disk nor, intact, in the sets already."""
    on_disk = {slide_id(file.path.name) for file in found}
    return [
        SlideFile(slide, Path(expected.file_name), size_bytes=-1, modified_ns=0)
        for slide, expected in manifest.items()
        if slide not in on_disk
        and not all(
            slide in records
            and records[slide].status != "failed"
            and records[slide].fingerprint == expected.fingerprint
            for records in sets
        )
    ]


def in_shard(files: list[SlideFile], shard: tuple[int, int] | None) -> list[SlideFile]:
    """By the id alone, so that jobs agree even if they list the folder at different times."""
    if shard is None:
        return files
    number, count = shard
    if not (count >= 1 and 0 <= number <= count):
        raise UsageError("--shard is I/N, with I from 0 to N-1 or from 1 to N.")
    return [
        f
        for f in files
        if int.from_bytes(hashlib.sha256(f.slide.encode()).digest()) % count == number % count
    ]
