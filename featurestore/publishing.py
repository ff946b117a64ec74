"""Committing a run's slides as they finish, and the account of the run."""

import time
from dataclasses import dataclass, field
from typing import Self

from .store import Store
from .writing import SlideUpdate, commit

# Every commit adds a version that lists all slides, so slides that finish close together share one.
_COMMIT_INTERVAL_S = 2.0


@dataclass
class IngestResult:
    """What an ingest or import did. `unchanged` slides needed nothing; `failed` gives each one's reason."""

    store: str
    feature_set: str
    done: list[str] = field(default_factory=list)
    unchanged: list[str] = field(default_factory=list)
    empty: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    absent_magnifications: dict[str, list[float]] = field(default_factory=dict)
    patches: int = 0
    seconds: float = 0.0


class Publisher:
    """Leaving the `with` block commits whatever has finished, even on an interruption."""

    def __init__(self, store: Store, result: IngestResult) -> None:
        self._store, self._result = store, result
        self._waiting: list[tuple[SlideUpdate, int]] = []
        self._committed_at = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._commit()

    def add(self, update: SlideUpdate, new_patches: int) -> None:
        self._waiting.append((update, new_patches))
        self._result.patches += new_patches

    def commit_if_due(self) -> None:
        if time.monotonic() - self._committed_at >= _COMMIT_INTERVAL_S:
            self._commit()

    def _commit(self) -> None:
        if not self._waiting:
            return
        finished, self._waiting = self._waiting, []
        store, result = self._store, self._result
        overtaken = {u.record.slide for u in commit(store.location, store.name, [u for u, _ in finished])}
        latest = Store(store.location, store.name).records if overtaken else {}
        for update, new_patches in finished:
            record, slide = update.record, update.record.slide
            if slide in overtaken and not (slide in latest and latest[slide].covers(record)):
                result.failed[slide] = "Another run changed this slide meanwhile. Run the command again."
            elif record.status == "failed":
                result.failed[slide] = record.reason or ""
            elif record.status == "empty":
                result.empty.append(slide)
            else:
                (result.done if new_patches else result.unchanged).append(slide)
                if record.absent_magnifications:
                    result.absent_magnifications[slide] = record.absent_magnifications
        self._committed_at = time.monotonic()
