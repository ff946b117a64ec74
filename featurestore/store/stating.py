"""Recording what a user says of slides."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ..core.errors import NotFoundError, nearest_names
from ..core.facts import STATEMENTS_SCHEMA, Statement
from ..core.schema import checksummed_table
from . import durable, tables
from .leases import lease
from .locations import Location, Root, store_root
from .migration import migrate
from .snapshot import Snapshot
from .statements import MASKS_FOLDER, next_sequence


def append_statements(
    root: Root, statements: Sequence[Statement], mask_files: Mapping[str, Path] | None = None
) -> None:
    """`mask_files` are copied into the store first, under the names that the statements give them."""
    migrate(root)
    for name, path in (mask_files or {}).items():
        durable.put_file(root, f"{MASKS_FOLDER}/{name}", path)
    if statements:
        durable.append(root, tables.FACTS_TABLE, checksummed_table(statements, STATEMENTS_SCHEMA))


def exclude_slides(location: Location, slides: Iterable[str], reason: str | None = "excluded") -> list[str]:
    """Keep slides out of training and prediction in every set, without deleting them. Returns their ids.

    A `reason` of None lets them back in.
    """
    root = store_root(location)
    sets = [Snapshot(root, name) for name in tables.list_sets(root)]
    sequence, statements = next_sequence(sets[0].statements if sets else {}), []
    for name in [slides] if isinstance(slides, str) else slides:
        held = [each.records[s] for each in sets if (s := each.slide_named(name)) in each.records]
        if not held:
            nearest = nearest_names(name, {slide for each in sets for slide in each.records})
            raise NotFoundError(f"{root} has no slide {name!r}. Nearest: {nearest}.")
        statements += [
            Statement(r.slide, "exclusion", reason, r.fingerprint, r.slide_path, r.size_bytes, sequence)
            for r in held
        ]
    with durable.writing_to(root), lease(root, tables.FACTS_TABLE, 0):
        append_statements(root, list(dict.fromkeys(statements)))
    return sorted({each.slide for each in statements})
