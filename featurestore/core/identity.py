"""Slide ids from file names."""

import re
from unicodedata import normalize

PICTURE_EXTENSIONS = (".png", ".jpg", ".jpeg")
# Compound extensions come first, since the first match is the one removed.
SLIDE_EXTENSIONS = (
    ".ome.tiff", ".ome.tif", ".svs", ".tiff", ".tif", ".ndpi", ".mrxs", ".scn",
    ".bif", ".vms", ".vmu", ".svslide", ".czi", ".avs", ".dcm", ".ome.btf", ".btf", *PICTURE_EXTENSIONS,
)  # fmt: skip
_BARCODE = re.compile(r"(TCGA-[A-Z0-9]{2}-[A-Z0-9]{4}|C3[LN]-\d{5})(?![A-Z0-9])", re.IGNORECASE)


def slide_id(file_name: str) -> str:
    """The file name less one known slide extension. Inner dots, as in every TCGA name, stay."""
    for extension in SLIDE_EXTENSIONS:
        if file_name.lower().endswith(extension):
            return file_name[: -len(extension)]
    return file_name


def loose_id(name: str) -> str:
    """Equal for ids that differ in letter case, or in how their accents and spaces are encoded."""
    return normalize("NFC", name).casefold().replace("\u00a0", " ")


def barcode_patient(slide: str) -> str | None:
    """The patient that a TCGA or CPTAC id names."""
    return match[1].upper() if (match := _BARCODE.match(slide)) else None


def barcode_site(name: str) -> str | None:
    """The code of the hospital in a TCGA id."""
    patient = barcode_patient(name) or ""
    return patient[5:7] if patient.startswith("TCGA-") else None
