"""Reading what users have said of slides: the table `_facts`, and the masks in `_masks/`."""

from collections import defaultdict
from dataclasses import fields

import lance

from ..core.facts import MASK_KINDS, Statement
from ..core.identity import path_parts, slide_id
from ..core.schema import SlideRecord
from . import catalog, tables
from .locations import Root

MASKS_FOLDER = "_masks"

Statements = dict[str, list[Statement]]
"""By slide id."""


def facts_version(root: Root) -> int:
    """0 while nothing has been said."""
    return max(tables.manifests(root, tables.FACTS_TABLE), default=0)


def next_sequence(statements: Statements) -> int:
    return 1 + max((each.sequence for own in statements.values() for each in own), default=0)


def read_statements(root: Root, slides: lance.LanceDataset, version: int) -> Statements:
    """A store of format 1 has no table of them, and is not changed by being read."""
    is_format_1 = tables.format_of(slides) == 1
    by_slide: Statements = defaultdict(list)
    for statement in implied_statements(slides) if is_format_1 else stored_statements(root, version):
        by_slide[statement.slide].append(statement)
    return dict(by_slide)


def stored_statements(root: Root, version: int) -> list[Statement]:
    if not version:
        return []
    table = tables.open_or_newest(root, tables.FACTS_TABLE, version)
    return [Statement(**row) for row in table.to_table([each.name for each in fields(Statement)]).to_pylist()]


def implied_statements(slides: lance.LanceDataset) -> list[Statement]:
    """What the records show that users said, oldest first."""
    scans = [
        record for record in map(catalog.record_from, catalog.read_rows(slides)) if _is_of_a_scan(record)
    ]
    # Sets could each have masks of their own. Where they differ, none can stand for the whole store.
    masks_seen = defaultdict(set)
    for record in scans:
        if record.status != "failed":
            masks_seen[record.slide, record.fingerprint].add(record.user_masks)
    statements = []
    for record in scans:
        said = {"patient": record.patient, "mpp": repr(record.mpp) if record.mpp_source == "user" else None}
        if record.path and slide_id(path_parts(record.path)[-1]) != record.slide:
            said["id"] = record.slide
        if len(masks_seen[record.slide, record.fingerprint]) == 1:
            said |= {kind: f"{digest}-{record.revision}.png" for kind, digest in record.mask_hashes.items()}
        statements += [
            Statement(record.slide, kind, value, record.fingerprint, record.slide_path, record.size_bytes)
            for kind in ("id", "patient", "mpp", *MASK_KINDS)
            if (value := said.get(kind))
        ]
    return statements


def drawn_from(statement: Statement) -> str:
    """The revision whose stored mask stands in for the file of an implied mask or region."""
    return (statement.value or "").removesuffix(".png").partition("-")[2]


def _is_of_a_scan(record: SlideRecord) -> bool:
    return bool(record.fingerprint or record.slide_path)
