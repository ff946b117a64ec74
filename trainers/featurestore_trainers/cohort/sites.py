"""Columns that stand for the hospital in a TCGA barcode."""

from collections.abc import Sequence

from featurestore import Sheet, barcode_site_code, hospital_of

from .values import class_key, read_classes

SITE = "site"


def site_codes(sheet: Sheet, name: str, ids: Sequence[str]) -> list[str | None] | None:
    """The barcodes' codes, if this is `site` and the table lacks it, or a column that repeats them."""
    codes = list(map(barcode_site_code, ids))
    if not any(codes):
        return None
    if name.casefold() == SITE and sheet.find(name) is None:
        return codes
    texts = read_classes(sheet, sheet.column(name))
    stated = [(text, code) for text, code in zip(texts, codes, strict=True) if text and code]
    if stated and all(class_key(text) == class_key(code) for text, code in stated):
        return [code or text for text, code in zip(texts, codes, strict=True)]
    return None


def read_groups(sheet: Sheet, name: str, ids: Sequence[str]) -> list[str | None]:
    """A hospital has one code for each TCGA project, so codes are taken back to their hospitals."""
    if codes := site_codes(sheet, name, ids):
        return [code and hospital_of(code) for code in codes]
    return read_classes(sheet, sheet.column(name))
