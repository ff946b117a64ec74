"""What is to be done for each slide, and what came of it."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from ..core.errors import UsageError
from ..core.identity import slide_id
from ..core.schema import SlideRecord
from ..slides.discover import SlideFile
from ..slides.manifest import Expected
from ..slides.scale import ScaleOption
from ..store.writing import SlideUpdate
from ..tissue.user_masks import UserMasks


@dataclass(frozen=True)
class Job:
    """`stored` is the slide's record in each set as the run began, and `expected` its manifest line."""

    file: SlideFile
    magnifications: tuple[float, ...]
    stored: Mapping[str, SlideRecord | None]
    scale: ScaleOption = field(default_factory=ScaleOption)
    masks: UserMasks = field(default_factory=UserMasks)
    masks_fingerprint: str | None = None
    expected: Expected | None = None

    def narrowed(self) -> Self:
        """For only those sets that need something of this slide."""
        return replace(
            self, stored={name: record for name, record in self.stored.items() if self._lacks(record)}
        )

    @property
    def download_problem(self) -> str | None:
        if self.expected is None or self.expected.size_bytes == self.file.size_bytes:
            return None
        if self.file.size_bytes < 0:
            return "It is in the manifest, but was not found. Download it."
        sizes = f"{self.file.size_bytes:,} of the manifest's {self.expected.size_bytes:,} bytes"
        return f"It has {sizes}. Download it again."

    def changes_grid(self, stored: SlideRecord) -> bool:
        """Whether the user now gives another scale or other masks. Giving none keeps the earlier ones."""
        is_rescaled = self.scale.mpp not in (None, stored.mpp) and (
            self.scale.force or stored.mpp_source == "user"
        )
        return is_rescaled or self.masks_fingerprint not in (None, stored.user_masks)

    def levels_lacking(self, record: SlideRecord) -> list[float]:
        settled = {
            *record.magnifications,
            *record.absent_magnifications,
            *(key[0] for key in record.lost_patches),
        }
        return [] if record.status == "empty" else [m for m in self.magnifications if m not in settled]

    def new_record(self, feature_set: str) -> SlideRecord:
        stored = self.stored.get(feature_set)
        return SlideRecord(
            slide=self.file.slide,
            feature_set=feature_set,
            status="done",
            path=str(self.file.path),
            size_bytes=self.file.size_bytes,
            modified_ns=self.file.modified_ns,
            patient=self.file.row.patient or (stored.patient if stored else None),
        )

    def failed_in(self, feature_set: str, reason: str) -> tuple[SlideUpdate, int]:
        return SlideUpdate(replace(self.new_record(feature_set), status="failed", reason=reason)), 0

    def failure(self, reason: str) -> "Outcome":
        return Outcome(self, [self.failed_in(name, reason) for name in self.stored])

    def _lacks(self, stored: SlideRecord | None) -> bool:
        return (
            stored is None
            or stored.status == "failed"
            or not stored.is_of_same_file(self.new_record(stored.feature_set))
            or self.changes_grid(stored)
            or self.file.row.patient not in (None, stored.patient)
            or bool(self.levels_lacking(stored))
            or (self.expected is not None and self.expected.fingerprint != stored.fingerprint)
        )


@dataclass(frozen=True)
class Outcome:
    """An update for each set, with the number of patches that were embedded for it."""

    job: Job
    updates: list[tuple[SlideUpdate, int]]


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
            slide in records and records[slide].fingerprint == expected.fingerprint for records in sets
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
