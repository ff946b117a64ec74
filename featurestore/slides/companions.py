"""Slides that are several files: MIRAX, Hamamatsu's VMS and VMU, and DICOM series."""

import warnings
from collections import defaultdict
from pathlib import Path

_WHOLE_SLIDE_DICOM = "1.2.840.10008.5.1.4.1.1.77.1.6"
_MAX_INDEX_BYTES = 1 << 20


def companions_of(path: Path) -> list[Path]:
    """The other files that hold this slide's pixels."""
    if path.suffix.lower() == ".mrxs":
        return _files_in(path.with_suffix(""))
    if path.suffix.lower() in (".vms", ".vmu"):
        with path.open("rb") as file:
            index = file.read(_MAX_INDEX_BYTES)
        named = {line.partition(b"=")[2].strip() for line in index.splitlines()}
        return [each for each in _files_in(path.parent) if each != path and bytes(Path(each.name)) in named]
    return []


def dicom_series(folder: Path) -> tuple[list[list[Path]], list[Path]]:
    """A folder's slides, each as its files with the largest first, and its other DICOM files."""
    import pydicom

    series: dict[str, list[Path]] = defaultdict(list)
    others: list[Path] = []
    for path in (each for each in _files_in(folder) if each.suffix.lower() == ".dcm"):
        try:
            with warnings.catch_warnings(action="ignore"):
                tags = pydicom.dcmread(
                    path, stop_before_pixels=True, specific_tags=["SOPClassUID", "SeriesInstanceUID"]
                )
                is_slide, uid = tags.SOPClassUID == _WHOLE_SLIDE_DICOM, str(tags.SeriesInstanceUID)
        except Exception:  # pydicom raises many kinds. Alone, the file fails as a slide, with its reason.
            is_slide, uid = True, path.name
        (series[uid] if is_slide else others).append(path)
    return [sorted(files, key=lambda file: -file.stat().st_size) for files in series.values()], others


def _files_in(folder: Path) -> list[Path]:
    return sorted(each for each in folder.glob("[!.]*") if each.is_file())
