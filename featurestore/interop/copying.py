"""Some of a set's slides as a store of their own."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import chain

from ..core.errors import FeatureStoreError
from ..core.facts import Kind, Statement
from ..core.freshness import Action, Offer, clash_with, next_action
from ..core.patch_filter import PatchFilter
from ..core.schema import UNFINISHED_KEY, SlideRecord, new_revision
from ..store import tables
from ..store.durable import set_metadata, writing_to
from ..store.locations import Root, list_folder
from ..store.publishing import IngestResult, Publisher
from ..store.snapshot import Snapshot
from ..store.statements import next_sequence
from ..store.stating import append_statements
from ..store.writing import SlideUpdate, create_set, write_fragment
from ..system.progress import progress_bar

# Masks stay behind, since their files can hold free text.
_COPIED_FACTS: tuple[Kind, ...] = ("patient", "mpp", "fallback_mpp", "exclusion")


def copy_slides(
    store: Snapshot,
    root: Root,
    chosen: Mapping[str, list[float]],
    request: str,
    overwrite: bool,
    verbose: bool,
) -> None:
    """The copy keeps thumbnails, masks and fingerprints, but not where the slides lie on this machine.

    A new set does not open until it is whole, and the same `request` resumes it.
    """
    if not overwrite and not _is_free_for(root, store.name, request):
        raise FeatureStoreError(f"{root} is not empty. Choose another folder, or give --overwrite.")
    copy = create_set(root, store.name, store.recipe, {UNFINISHED_KEY: request})
    pending = [slide for slide in chosen if _is_lacking(store, slide, chosen[slide], copy.records.get(slide))]
    with Publisher(copy, IngestResult(str(root), copy.name)) as publisher:
        with writing_to(root):
            append_statements(root, _new_statements(store, chosen, copy))
        records = store.pictured_records(pending)
        for record in progress_bar("Exporting", len(pending), verbose, iterable=records):
            publisher.add(_copied(store, record, chosen[record.slide], copy), 0)
            publisher.commit_if_due()
    if tables.metadata_of(copy.table, UNFINISHED_KEY):
        with writing_to(root):
            set_metadata(root, copy.name, {UNFINISHED_KEY: None})


def _new_statements(store: Snapshot, slides: Iterable[str], copy: Snapshot) -> list[Statement]:
    sequence, statements = next_sequence(copy.statements), []
    for record in (store.records[slide] for slide in slides):
        here, there = store.facts[record.slide], copy.facts.get(record.slide, {})
        statements += [
            Statement(
                record.slide, kind, here.get(kind), record.fingerprint, None, record.size_bytes, sequence
            )
            for kind in _COPIED_FACTS
            if here.get(kind) != there.get(kind)
        ]
    return statements


def _is_free_for(root: Root, name: str, request: str) -> bool:
    if tables.has_table(root, name):
        return tables.metadata_of(tables.open_table(root, name), UNFINISHED_KEY) == request
    # An export that was killed in its first moments has left no more than these.
    leftovers = (f"{tables.SLIDES_TABLE}.lance", f"{name}.lance", "_probe-")
    return all(entry.startswith(leftovers) for entry in list_folder(root))


def _is_lacking(store: Snapshot, slide: str, levels: list[float], there: SlideRecord | None) -> bool:
    here = store.records[slide]
    is_same = there is not None and (
        here.fingerprint == there.fingerprint if here.fingerprint else here.content == there.content
    )
    if next_action(there, Offer(is_same_content=is_same)) is Action.REFUSE:
        raise FeatureStoreError(f"{slide} cannot be exported there. {clash_with(there)}")
    if there is None or (there.magnifications, there.patch_filter) != (levels, _filter_of(store, here)):
        return True
    return there.content != here.content


def _filter_of(store: Snapshot, record: SlideRecord) -> str | None:
    own = None if store.patch_filter == PatchFilter() else repr(store.patch_filter)
    return " ".join(filter(None, (record.patch_filter, own))) or None


def _copied(store: Snapshot, record: SlideRecord, levels: list[float], copy: Snapshot) -> SlideUpdate:
    slide, is_filtered = record.slide, store.patch_filter != PatchFilter()
    kept = [record.magnifications.index(level) for level in levels]
    record = replace(
        record,
        path=None,
        revision=new_revision(),
        magnifications=levels,
        lost_patches=[key for key in record.lost_patches if key[0] in levels],
        patches=[len(store.keys(slide, m)) for m in levels]
        if is_filtered
        else [record.patches[n] for n in kept],
        grid_shapes=[record.grid_shapes[number] for number in kept if record.grid_shapes],
        first_checksum=None if is_filtered else record.content,
        patch_filter=_filter_of(store, record),
    )
    rows = chain.from_iterable(store.scan([slide], level) for level in levels)
    replaces = copy.placements[slide].revision if slide in copy.placements else None
    return SlideUpdate(record, write_fragment(copy, slide, record.revision, rows), replaces)
