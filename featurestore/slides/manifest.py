"""A GDC manifest: which slides there should be, and their sizes and checksums."""

import re
from dataclasses import dataclass
from pathlib import Path

from ..core.errors import FeatureStoreError
from ..core.identity import slide_id
from ..system.spreadsheets import read_sheet


@dataclass(frozen=True)
class Expected:
    file_name: str
    size_bytes: int
    fingerprint: str


def read_manifest(path: Path) -> dict[str, Expected]:
    """By slide id. Rows for other kinds of file are passed over."""
    sheet = read_sheet(path, lambda names: {"filename", "md5", "size"} <= names, "filename, md5 and size.")
    name, md5, size = map(sheet.column, ("filename", "md5", "size"))
    expected = {}
    for row, cells in sheet.rows:
        if (slide := slide_id(cells[name])) == cells[name]:
            continue
        if not re.fullmatch(r"[0-9a-fA-F]{32}", cells[md5]):
            raise sheet.error(row, md5, f"{cells[md5]!r} is not an MD5.")
        if not (digits := re.fullmatch(r"(\d+|\d{1,3}(?:[,.'\s]\d{3})+)(?:[.,]0{1,2})?", cells[size])):
            raise sheet.error(
                row, size, f"{cells[size]!r} is not a whole number of bytes. Download the manifest again."
            )
        expected[slide] = Expected(
            cells[name], int(re.sub(r"\D", "", digits[1])), f"md5:{cells[md5].lower()}"
        )
    if not expected:
        raise FeatureStoreError(f"{path} lists no slides.")
    return expected
