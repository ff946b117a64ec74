"""Committing a run's slides as they finish, and the account of the run."""

import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Self

from ..core.wording import worded
from .durable import writing_to
from .leases import lease
from .snapshot import Snapshot
from .writing import SlideUpdate, commit

# Every commit adds a version that lists all slides. Spacing commits in proportion to the set's size keeps
# their time and bytes proportional to it too: 30 s apart at 1,000 slides.
_MIN_INTERVAL_S, _INTERVAL_S_PER_SLIDE = 2.0, 0.03
# Waiting slides hold their thumbnails in memory.
_MAX_WAITING_BYTES = 256 << 20


@dataclass
class IngestResult:
    """What an ingest or import did. `unchanged` slides needed nothing; `failed` gives each one's reason.

    `stage_seconds` is how long the workers kept storage, decoding and the encoder fully busy, during
    the `embedding_seconds` between their start and their last slide.
    """

    store: str
    feature_set: str
    done: list[str] = field(default_factory=list)
    unchanged: list[str] = field(default_factory=list)
    empty: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    absent_magnifications: dict[str, list[float]] = field(default_factory=dict)
    lost_patches: dict[str, int] = field(default_factory=dict)
    patches: int = 0
    seconds: float = 0.0
    embedding_seconds: float = 0.0
    stage_seconds: dict[str, float] = field(default_factory=dict)

    def __repr__(self) -> str:
        counts = ", ".join(f"{len(getattr(self, s))} {s}" for s in ("done", "unchanged", "empty", "failed"))
        return f"<IngestResult {self.feature_set}: {counts}; {self.patches:,} new patches>"


class Publisher:
    """Leaving the `with` block commits whatever has finished, even on an interruption."""

    def __init__(self, store: Snapshot, result: IngestResult) -> None:
        self._store, self._result = store, result
        self._waiting: list[tuple[SlideUpdate, int]] = []
        self._committed_at = time.monotonic()
        self._slide_count = len(store.table.fragment_ids())
        self._waiting_bytes = 0
        self._held = ExitStack()

    def __enter__(self) -> Self:
        with writing_to(self._store.location):
            self.lease_path = self._held.enter_context(
                lease(self._store.location, self._store.name, self._store.version)
            )
        return self

    def __exit__(self, *_: object) -> None:
        with self._held:
            self._commit()

    def add(self, update: SlideUpdate, new_patches: int) -> None:
        self._waiting.append((update, new_patches))
        self._waiting_bytes += len(update.record.thumbnail or b"")
        self._result.patches += new_patches

    def commit_if_due(self) -> None:
        interval_s = max(_MIN_INTERVAL_S, _INTERVAL_S_PER_SLIDE * self._slide_count)
        if time.monotonic() - self._committed_at >= interval_s or self._waiting_bytes >= _MAX_WAITING_BYTES:
            self._commit()

    def _commit(self) -> None:
        if not self._waiting:
            return
        finished, store, result = self._waiting, self._store, self._result
        with writing_to(store.location):
            overtaken = {u.record.slide for u in commit(store.location, store.name, [u for u, _ in finished])}
        # They wait until now, so that leaving the block repeats a commit that Ctrl-C cut short.
        self._waiting, self._waiting_bytes = [], 0
        self._slide_count += len(finished)
        latest = Snapshot(store.location, store.name).records if overtaken else {}
        for update, new_patches in finished:
            record, slide = update.record, update.record.slide
            if slide in overtaken and not (slide in latest and latest[slide].covers(record)):
                result.failed[slide] = "Another run changed this slide meanwhile. Run the command again."
            elif record.status == "failed":
                result.failed[slide] = worded(record.reason or "")
            elif record.status == "empty":
                result.empty.append(slide)
            else:
                (result.done if new_patches else result.unchanged).append(slide)
                if record.absent_magnifications:
                    result.absent_magnifications[slide] = record.absent_magnifications
                if record.lost_patches:
                    result.lost_patches[slide] = len(record.lost_patches)
        self._committed_at = time.monotonic()
