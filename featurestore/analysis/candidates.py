"""From Lance's rough nearest rows to exactly scored hits."""

from collections import Counter
from collections.abc import Collection, Iterator
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from .summaries import level_span

if TYPE_CHECKING:
    from ..store.snapshot import Snapshot

_PROBED_PARTITIONS = 32


def nearest_addresses(
    store: "Snapshot", vector: NDArray[Any], count: int, exact_on: Collection[str] | None, level: float | None
) -> list[int]:
    """Row addresses, nearest first: from the index and the rows added since, or exactly from some slides."""
    nearest = {"column": "feature", "q": vector, "k": count, "metric": "cosine"}
    options: dict[str, Any] = {}
    if exact_on is None:
        nearest["nprobes"] = _PROBED_PARTITIONS * (1 + count // 4000)
    else:
        nearest["use_index"] = False
        extents = (extent for slide in exact_on for extent in store.placements[slide].extents)
        fragments = {extent.fragment.fragment_id: extent.fragment for extent in extents}
        condition = None if level is None else f"magnification = {level!r}"
        options = {
            "fragments": [fragments[n] for n in sorted(fragments)],
            "filter": condition,
            "prefilter": True,
        }
    with store.rows.reading():
        found = store.table.scanner(["_distance"], nearest=nearest, with_row_id=True, **options).to_table()
    return list(found.sort_by("_distance")["_rowid"].to_pylist())


def shortlist(
    store: "Snapshot", addresses: list[int], chosen: set[str], level: float | None, k: int, cap: int
) -> dict[str, list[int]]:
    """The rows worth scoring exactly, by slide: some spare ones beyond the first that meet the conditions."""
    rows: dict[str, list[int]] = {}
    usable = 0
    for slide, row in _locate(store, addresses, chosen):
        levels = store.records[slide].magnifications if level is None else [level]
        if len(rows.get(slide, ())) < 5 * cap + 50 and any(
            row in level_span(store, slide, m) for m in levels
        ):
            rows.setdefault(slide, []).append(row)
            usable += len(rows[slide]) <= cap
            if usable >= 5 * k + 50:
                break
    return rows


def _locate(store: "Snapshot", addresses: list[int], chosen: set[str]) -> Iterator[tuple[str, int]]:
    """An address is a fragment's number and a row within it, counting any that were deleted."""

    @cache
    def undeleted(number: int) -> NDArray[Any]:
        fragment: Any = store.table.get_fragment(number)
        return np.asarray(fragment.to_table([], with_row_id=True)["_rowid"])

    for address in addresses:
        number, offset = divmod(address, 1 << 32)
        for slide in chosen.intersection(store.rows.slides_in_fragments[number]):
            before = 0
            for extent in store.placements[slide].extents:
                if extent.fragment.fragment_id == number:
                    row = offset
                    if extent.has_deletions:
                        row = int(undeleted(number).searchsorted(np.uint64(address)))
                    if 0 <= row - extent.start < extent.count:
                        yield slide, before + row - extent.start
                before += extent.count


def ranked(
    store: "Snapshot", vector: NDArray[Any], rows: dict[str, list[int]], k: int, cap: int
) -> list[dict[str, Any]]:
    owners = [(slide, row) for slide, own in rows.items() for row in own]
    scores = cosines(store.rows.features([(slide, np.array(own), 0) for slide, own in rows.items()]), vector)
    hits: list[dict[str, Any]] = []
    taken: Counter[str] = Counter()
    for score, (slide, row) in sorted(
        zip(scores.tolist(), owners, strict=True), key=lambda hit: (-hit[0], hit[1])
    ):
        if taken[slide] < cap and len(hits) < k:
            taken[slide] += 1
            for level, index in store.rows.levels(slide).items():
                for keys in index.uvxy[index.rows == row].tolist():
                    place = {
                        name: value if value >= 0 else None for name, value in zip("uvxy", keys, strict=True)
                    }
                    hits.append({"slide": slide, "magnification": level, **place, "score": score})
    return hits


def cosines(features: NDArray[Any], vector: NDArray[Any]) -> NDArray[Any]:
    features = features.astype(np.float32)
    lengths = np.linalg.norm(features, axis=1) * np.linalg.norm(vector)
    return np.asarray((features @ vector / lengths.clip(1e-30)).clip(-1, 1))
