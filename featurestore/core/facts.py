"""What users have said of their slides. It holds for every set of a store."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import pyarrow as pa

from .schema import FORMAT_METADATA, SlideRecord

Kind = Literal["id", "patient", "mpp", "fallback_mpp", "mask", "region", "exclusion"]
"""`mpp` beats a file's header, and `fallback_mpp` serves only where that has no scale."""
MASK_KINDS: tuple[Kind, ...] = ("mask", "region")

STATEMENTS_SCHEMA = pa.schema(
    [
        *((name, pa.string()) for name in ("slide", "kind", "value", "fingerprint", "path")),
        ("size_bytes", pa.int64()),
        ("sequence", pa.int64()),
        ("record_checksum", pa.string()),
    ],
    metadata=FORMAT_METADATA,
)


@dataclass(frozen=True)
class Statement:
    """One thing said of one slide. A `value` of None takes back what was said before.

    An id can pass to another scan, so the statement also names the file that it is about. Imported features
    have no such file, and go by their id alone. A higher `sequence` is newer, and 0 marks what records imply.
    """

    slide: str
    kind: Kind
    value: str | None
    fingerprint: str | None = None
    path: str | None = None
    size_bytes: int | None = None
    sequence: int = 0

    @property
    def names_a_file(self) -> bool:
        return bool(self.fingerprint or self.path)


def in_force(
    said: Iterable[Statement], fingerprint: str | None, path: str | None, size_bytes: int | None
) -> dict[Kind, Statement]:
    """Of the statements about one id, the newest of each kind that is about this file.

    What was said of these very bytes beats what was said of whatever lay at this path.
    """

    def is_exact(statement: Statement) -> bool:
        if not statement.names_a_file or not (fingerprint or path):
            return True
        if statement.fingerprint is None:  # It was made before the file had been read.
            return (statement.path, statement.size_bytes) == (path, size_bytes)
        return statement.fingerprint == fingerprint

    about_it = [each for each in said if is_exact(each) or (path is not None and each.path == path)]
    ranked = sorted(about_it, key=lambda each: (fingerprint is None or is_exact(each), each.sequence))
    return {each.kind: each for each in ranked}


def values_of(statements: dict[Kind, Statement], record: SlideRecord | None) -> dict[Kind, str]:
    """In format 1 sets could disagree, so what one set's record implies does not overrule another's own."""
    values = {kind: each.value for kind, each in statements.items() if each.value is not None}
    if record:
        own: dict[Kind, str | None] = {
            "patient": record.patient,
            "mpp": repr(record.mpp) if record.mpp_source == "user" and record.fingerprint else None,
        }
        values |= {
            k: value for k, value in own.items() if value and k in values and not statements[k].sequence
        }
    return values


def mask_hash(file_name: str) -> str:
    """A mask or region is stated as the name of the store's copy, which starts with a hash of its bytes."""
    return file_name[:16]
