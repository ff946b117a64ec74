"""The patches most like a query, and the slides most like a slide, by cosine."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from ..core.errors import NotFoundError, UsageError
from ..core.grid import format_levels
from .candidates import cosines, nearest_addresses, ranked, shortlist
from .summaries import commonest_level, mean_feature

if TYPE_CHECKING:
    from ..store.snapshot import Snapshot

PatchKey = tuple[str, float, int, int]
Exclusion = Literal["slide", "patient"] | None

MAX_HITS = 10_000
# Up to this many values, reading them all is about as quick as the index.
MAX_EXACT_VALUES = 20_000_000
_MAX_INDEXED_CANDIDATES = 50_000
_HITS_SCHEMA = pa.schema(
    [
        ("slide", pa.string()),
        ("magnification", pa.float64()),
        *((n, pa.int32()) for n in "uvxy"),
        ("score", pa.float64()),
    ]
)


def search(
    store: "Snapshot",
    query: PatchKey | ArrayLike | os.PathLike[str],
    k: int = 10,
    *,
    magnification: float | Literal["all"] | None = None,
    slides: Iterable[str] | None = None,
    exclude: Exclusion = None,
    per_slide: int | None = None,
    exact: bool = False,
) -> pa.Table:
    """The k patches most like a key (slide, magnification, u, v), a vector or an image file, best first.

    A key is sought at its own level unless `magnification` names another or "all", and `exclude` leaves out
    its own slide or patient. `exact` ignores the index.
    """
    if not 1 <= k <= MAX_HITS or (per_slide is not None and per_slide < 1):
        raise UsageError(f"-k runs from 1 to {MAX_HITS:,}, and --per-slide from 1.")
    vector, own_slide, own_level = _resolve(store, query)
    level = None if magnification == "all" else own_level if magnification is None else float(magnification)
    chosen = _chosen_slides(store, slides, own_slide, exclude)
    patches = {slide: _patch_count(store, slide, level) for slide in chosen}
    if not (total := sum(patches.values())) and level is not None:
        _require_level(store, level)
    cap = min(k, per_slide or k)
    reachable = min(k, sum(min(cap, count) for count in patches.values()))
    exact = exact or total * store.recipe.width <= MAX_EXACT_VALUES or not store.table.has_index
    # The index knows nothing of the selection, so it is asked for more in proportion.
    count = (8 * k + 80) * (1 if exact else round(store.table.count_rows() / total))
    hits: list[dict[str, Any]] = []
    while len(hits) < reachable:
        exact = exact or count > _MAX_INDEXED_CANDIDATES
        addresses = nearest_addresses(store, vector, count, chosen if exact else None, level)
        hits = ranked(store, vector, shortlist(store, addresses, chosen, level, k, cap), k, cap)
        if exact and len(addresses) < count:
            break
        count *= 8
    return pa.Table.from_pylist(hits, _HITS_SCHEMA)


def similar_slides(
    store: "Snapshot",
    slide: str,
    k: int = 10,
    *,
    magnification: float | None = None,
    slides: Iterable[str] | None = None,
    exclude: Exclusion = "slide",
) -> pa.Table:
    """The k other slides whose mean feature is most like this one's, best first."""
    if k < 1:
        raise UsageError("-k must be at least 1.")
    own_levels, usual = store.magnifications(slide), commonest_level(store)
    default = usual if usual in own_levels else max(own_levels, default=usual)
    level = default if magnification is None else magnification
    if (vector := mean_feature(store, slide, level)) is None:
        raise NotFoundError(f"{slide} has no level {level:g}×. Its levels: {format_levels(own_levels)}.")
    means = {
        other: mean_feature(store, other, level)
        for other in sorted(_chosen_slides(store, slides, slide, exclude or "slide"))
    }
    scores = {
        other: float(cosines(mean[None], vector)[0]) for other, mean in means.items() if mean is not None
    }
    best = sorted(scores, key=lambda other: -scores[other])[:k]
    return pa.table(
        [best, [level] * len(best), [scores[other] for other in best]],
        schema=pa.schema([_HITS_SCHEMA.field(name) for name in ("slide", "magnification", "score")]),
    )


def _resolve(store: "Snapshot", query: Any) -> tuple[NDArray[np.float32], str | None, float | None]:
    """The query's vector, and its slide and level if it is a stored patch."""
    slide = level = None
    if isinstance(query, tuple | list) and len(query) == 4 and isinstance(query[0], str):
        slide, level, uv = store.slide_named(query[0]), query[1], query[2:]
        query = store.read(slide, level, uv=[uv]).features[0]
    elif isinstance(query, str | os.PathLike):
        from ..embed.images import embed_image

        query = embed_image(query, store.recipe)
    vector = np.asarray(query).squeeze()
    if vector.shape != (store.recipe.width,) or vector.dtype.kind not in "fiu":
        raise UsageError(f"A query vector has {store.recipe.width} numbers, as the set's features do.")
    if not 0 < (length := np.linalg.norm(vector.astype(float))) < np.inf:
        raise UsageError("A query vector must be finite, and not all zeros.")
    return np.asarray(vector / length, np.float32), slide, level


def _chosen_slides(
    store: "Snapshot", slides: Iterable[str] | None, own: str | None, exclude: Exclusion
) -> set[str]:
    chosen = set(store.placements if slides is None else [slides] if isinstance(slides, str) else slides)
    for unknown in chosen - store.records.keys():
        store.record(unknown)  # Raises, naming the nearest.
    chosen &= store.placements.keys()
    if exclude is None:
        return chosen
    if exclude not in ("slide", "patient") or own is None:
        raise UsageError("--exclude is slide or patient, and needs a query that lies on a stored slide.")

    patient = store.roster.patient_of
    if exclude == "patient" and patient(own) is None:
        raise NotFoundError(
            f"{own}'s patient is unknown. Give --labels with a patient column, or use --exclude slide."
        )
    return {slide for slide in chosen - {own} if exclude == "slide" or patient(slide) != patient(own)}


def _patch_count(store: "Snapshot", slide: str, level: float | None) -> int:
    record = store.records[slide]
    return sum(record.patches) if level is None else record.patches_by_level.get(level, 0)


def _require_level(store: "Snapshot", level: float) -> None:
    if level not in (levels := store.patch_counts()):
        raise NotFoundError(
            f"The set {store.name!r} has no level {level:g}×. Its levels: {format_levels(levels)}."
        )
