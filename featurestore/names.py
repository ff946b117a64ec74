"""Slide ids from file names."""

from unicodedata import normalize

PICTURE_EXTENSIONS = (".png", ".jpg", ".jpeg")
# Compound extensions come first, since the first match is the one removed.
SLIDE_EXTENSIONS = (
    ".ome.tiff", ".ome.tif", ".svs", ".tiff", ".tif", ".ndpi", ".mrxs", ".scn",
    ".bif", ".vms", ".vmu", ".svslide", ".czi", ".avs", ".dcm", ".ome.btf", ".btf", *PICTURE_EXTENSIONS,
)  # fmt: skip


def slide_id(file_name: str) -> str:
    """The file name less one known slide extension. Inner dots, as in every TCGA name, stay."""
    for extension in SLIDE_EXTENSIONS:
        if file_name.lower().endswith(extension):
            return file_name[: -len(extension)]
    return file_name


def loose_id(name: str) -> str:
    """Equal for ids that differ in letter case, or in how their accents are encoded."""
    return normalize("NFC", name).casefold()
