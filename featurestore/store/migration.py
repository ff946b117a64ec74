"""From format 1 to format 2, before the first write.

Every step only adds, and can be repeated. Until the last, which is one commit, the store reads as format 1.
"""

import io

from ..core.facts import MASK_KINDS, STATEMENTS_SCHEMA
from ..core.schema import (
    FORMAT_METADATA,
    MASK_PX_PER_PATCH,
    MASK_TISSUE,
    SLIDES_SCHEMA,
    SlideRecord,
    checksummed_table,
)
from . import catalog, durable, tables
from .locations import Root
from .statements import MASKS_FOLDER, drawn_from, facts_version, implied_statements, stored_statements

_ATTEMPTS = 10


def migrate(root: Root) -> None:
    for attempts_left in reversed(range(_ATTEMPTS)):
        before = tables.open_table(root, tables.SLIDES_TABLE)
        if tables.format_of(before) != 1:
            return
        try:
            durable.widened(root, tables.SLIDES_TABLE, SLIDES_SCHEMA)
            store_implied_statements(root)
            durable.set_metadata(root, tables.SLIDES_TABLE, FORMAT_METADATA)
        except (OSError, ValueError, RuntimeError):
            # Jobs that start together all migrate, and Lance refuses the later of two such commits.
            if not attempts_left or before.latest_version == before.version:
                raise


def store_implied_statements(root: Root) -> None:
    """Add what the records show of each matter on which the table of facts is silent."""
    slides = tables.open_table(root, tables.SLIDES_TABLE)
    settled = {
        (each.slide, each.fingerprint, each.kind.removeprefix("fallback_"))
        for each in stored_statements(root, facts_version(root))
    }
    newest = {(each.slide, each.fingerprint, each.kind): each for each in implied_statements(slides)}
    lacking = [each for matter, each in newest.items() if matter not in settled]
    for statement in lacking:
        if statement.kind in MASK_KINDS and statement.value:
            revision = drawn_from(statement)
            row = catalog.rows_by_revision(root, slides, [revision], SLIDES_SCHEMA.names)[revision]
            durable.put_file(
                root, f"{MASKS_FOLDER}/{statement.value}", _tissue_picture(catalog.record_from(row))
            )
    if lacking:
        durable.append(root, tables.FACTS_TABLE, checksummed_table(lacking, STATEMENTS_SCHEMA))


def _tissue_picture(record: SlideRecord) -> bytes:
    """Format 1 kept no copy of a user's mask, so the tissue that it left stands in for it."""
    import PIL.Image

    assert record.mask and record.base_footprint_px and record.width_px and record.height_px
    scale = MASK_PX_PER_PATCH / record.base_footprint_px
    width, height = (max(1, round(side * scale)) for side in (record.width_px, record.height_px))
    stored = PIL.Image.open(io.BytesIO(record.mask), formats=["PNG"])
    inside = stored.crop((0, 0, width, max(1, round(record.height_px * scale / record.aspect))))
    tissue = inside.resize((width, height), PIL.Image.Resampling.NEAREST).point(
        lambda value: 255 * (value == MASK_TISSUE)
    )
    png = io.BytesIO()
    tissue.save(png, "PNG")
    return png.getvalue()
