"""What is to be done for each slide, and what came of it."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import UsageError
from ..schema import SlideRecord
from ..writing import SlideUpdate
from .discover import SlideFile
from .manifest import Expected
from .slide import ScaleOption


@dataclass(frozen=True)
class Job:
    """`stored` is the slide's record when the run began, and `expected` its line of a manifest."""

    file: SlideFile
    feature_set: str
    magnifications: tuple[float, ...]
    scale: ScaleOption
    stored: SlideRecord | None
    expected: Expected | None = None

    @property
    def is_needed(self) -> bool:
        stored = self.stored
        return (
            stored is None
            or stored.status == "failed"
            or not stored.is_of_same_file(self.new_record())
            or self.changes_scale
            or bool(self.levels_lacking(stored))
            or (self.expected is not None and self.expected.fingerprint != stored.fingerprint)
        )

    @property
    def download_problem(self) -> str | None:
        if self.expected is None or self.expected.size_bytes == self.file.size_bytes:
            return None
        if self.file.size_bytes < 0:
            return "It is in the manifest, but was not found. Download it."
        sizes = f"{self.file.size_bytes:,} of the manifest's {self.expected.size_bytes:,} bytes"
        return f"It has {sizes}. Download it again."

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


def missing_files(
    found: list[SlideFile], manifest: Mapping[str, Expected], records: Mapping[str, SlideRecord]
) -> list[SlideFile]:
    """Stand-ins for the manifest's slides that are neither on disk nor, intact, in the set already."""
    on_disk = {file.slide for file in found}
    return [
        SlideFile(slide, Path(expected.file_name), size_bytes=-1, modified_ns=0)
        for slide, expected in manifest.items()
        if slide not in on_disk
        and not (slide in records and records[slide].fingerprint == expected.fingerprint)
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
