"""Is a stored slide still good? Ingest, dry runs, import and export all ask here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum

from .facts import Kind
from .schema import SlideRecord


class Action(Enum):
    KEEP = "nothing is to be done"
    CHECK = "the file must be read before anything can be said"
    AMEND = "only the record is out of date"
    EXTEND = "some levels are lacking"
    MAKE = "its features are to be made afresh"
    REFUSE = "its id belongs to a different slide"


@dataclass(frozen=True, kw_only=True)
class Offer:
    """A source of a slide's features, and what is wanted of it.

    `is_same_content` is None until the source has been read. `masks` holds the hash of only those masks and
    regions that are given anew, or None for one that is taken back.
    """

    path: str | None = None
    size_bytes: int | None = None
    modified_ns: int | None = None
    is_same_content: bool | None = None
    magnifications: Sequence[float] = ()
    mpp: float | None = None
    fallback_mpp: float | None = None
    masks: Mapping[Kind, str | None] = field(default_factory=dict)
    patient: str | None = None


def next_action(stored: SlideRecord | None, offer: Offer) -> Action:
    if stored is None or stored.status == "failed" or stored.is_lost:
        return Action.MAKE
    is_at_same_path = offer.path is not None and offer.path == stored.path
    is_untouched = is_at_same_path and (offer.size_bytes, offer.modified_ns) == (
        stored.size_bytes,
        stored.modified_ns,
    )
    if offer.is_same_content is None and not is_untouched:
        return Action.CHECK
    if offer.is_same_content is False:
        return Action.MAKE if is_at_same_path or stored.status == "empty" else Action.REFUSE
    if _is_rescaled(stored, offer) or any(stored.mask_hashes.get(k) != new for k, new in offer.masks.items()):
        return Action.MAKE
    if levels_lacking(stored, offer.magnifications):
        return Action.EXTEND
    return Action.KEEP if is_untouched and offer.patient in (None, stored.patient) else Action.AMEND


def clash_with(stored: SlideRecord | None) -> str:
    """The words for `Action.REFUSE`."""
    source = f", from {stored.path}" if stored and stored.path else ""
    return (
        f"The set already holds a different slide with this id{source}. Give this one another id, or drop "
        "the stored one with `fs remove`."
    )


def levels_lacking(stored: SlideRecord, wanted: Sequence[float]) -> list[float]:
    if stored.status == "empty":
        return []
    lost = [key[0] for key in stored.lost_patches]
    settled = {*stored.magnifications, *stored.absent_magnifications, *lost}
    return [level for level in wanted if level not in settled]


def _is_rescaled(stored: SlideRecord, offer: Offer) -> bool:
    if stored.mpp_source == "user":
        return (offer.mpp or offer.fallback_mpp) != stored.mpp
    return offer.mpp not in (None, stored.mpp)
