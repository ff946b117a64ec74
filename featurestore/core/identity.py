"""Who is who: the one place where a user's text is matched to slides and patients.

Slides and patients are separate name spaces, so slide `2` has nothing to do with patient `2`.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cache, cached_property
from unicodedata import normalize

from .errors import FeatureStoreError

PICTURE_EXTENSIONS = (".png", ".jpg", ".jpeg")
# Compound extensions come first, since the first match is the one removed.
SLIDE_EXTENSIONS = (
    ".ome.tiff", ".ome.tif", ".svs", ".tiff", ".tif", ".ndpi", ".mrxs", ".scn",
    ".bif", ".vms", ".vmu", ".svslide", ".czi", ".avs", ".dcm", ".ome.btf", ".btf", *PICTURE_EXTENSIONS,
)  # fmt: skip
# Headers that name a person. They come before those of a case, since one person can have several cases.
PERSON_COLUMNS = (
    "patient_id", "patient", "subject_id", "participant_id", "participant", "pid", "pat_id", "patient_no",
    "patient_number", "patient_code", "patient_barcode", "donor_id", "person_id", "subject", "donor", "mrn",
)  # fmt: skip
PATIENT_COLUMNS = (*PERSON_COLUMNS, "case_id", "case", "case_no", "case_number")

# TCGA; CPTAC's two styles, as in C3L-00001 and 11BR047; and GTEx.
_BARCODE = re.compile(
    r"(TCGA-[A-Z0-9]{2}-[A-Z0-9]{4}|C3[LN]-\d{5}|\d\d(?:BR|CO|OV)\d{3}|GTEX-[A-Z0-9]{4,5})(?![A-Z0-9])",
    re.IGNORECASE,
)
_TCGA_SAMPLE_LENGTHS = (15, 16)


def slide_id(file_name: str) -> str:
    """The file name less one known slide extension. Inner dots, as in every TCGA name, stay."""
    for extension in SLIDE_EXTENSIONS:
        if file_name.lower().endswith(extension):
            return file_name[: -len(extension)]
    return file_name


def cell_slide_id(text: str) -> str:
    """A slide's id from a table's cell, which may hold a path, or the name of a feature file."""
    bare = slide_id(text.removesuffix(".h5").removesuffix(".pt"))
    return text if bare == text else path_parts(bare)[-1]


def loose_id(name: str) -> str:
    """Equal for ids that differ in letter case, or in how their accents and spaces are encoded."""
    return normalize("NFC", name).casefold().replace("\u00a0", " ")


def barcode_patient(name: str) -> str | None:
    """The patient that a TCGA, CPTAC or GTEx id names."""
    return match[1].upper() if (match := _BARCODE.match(name)) else None


def patient_key(patient: str) -> str:
    """Equal for all spellings of one patient's id."""
    return loose_id(barcode_patient(patient) or _whole_number(patient))


def _whole_number(text: str) -> str:
    """pandas writes 107 as 107.0 in any column that has a gap."""
    return re.sub(r"^(\d+)\.0+$", r"\1", text)


def path_parts(path: str) -> list[str]:
    """The folders and name in a path from any system."""
    return [part for part in re.split(r"[/\\]", path) if part not in ("", ".", "..")] or [path]


def shared_ending(first: str, second: str) -> int:
    """How many parts two paths have in common at their ends, whatever their files' extensions."""
    ours, theirs = (list(map(loose_id, path_parts(path))) for path in (first, second))
    ours[-1], theirs[-1] = cell_slide_id(ours[-1]), cell_slide_id(theirs[-1])
    count = 0
    while count < min(len(ours), len(theirs)) and ours[-1 - count] == theirs[-1 - count]:
        count += 1
    return count


class Folders:
    """The folders of two lists of paths, such as a table's and a store's.

    A folder that only one list knows may have been renamed. One that both know tells their files apart.
    """

    def __init__(self, written: Iterable[str], actual: Iterable[str]) -> None:
        self._written, self._actual = (
            {place for path in paths for place in self._places(path)} for paths in (written, actual)
        )

    def differ(self, written: str, actual: str) -> bool:
        for ours, theirs in zip(self._places(written), self._places(actual), strict=False):
            if ours != theirs:
                return ours in self._actual or theirs in self._written
        return False

    @staticmethod
    def _places(path: str) -> list[tuple[int, str]]:
        return list(enumerate(map(loose_id, path_parts(path)[-2::-1])))


class _Names:
    """One name space. An exact spelling beats a loose one."""

    def __init__(self, names_and_slides: Iterable[tuple[str, str]]) -> None:
        self._exact: dict[str, list[str]] = defaultdict(list)
        self._loose: dict[str, list[str]] = defaultdict(list)
        for name, slide in dict.fromkeys(names_and_slides):
            self._exact[normalize("NFC", name)].append(slide)
            self._loose[loose_id(name)].append(slide)

    def find(self, text: str) -> list[str]:
        return (
            self._exact.get(normalize("NFC", text))
            or self._loose.get(loose_id(text))
            or self._exact.get(_whole_number(text), [])
        )


class Roster:
    """Some slides, with the patients that users gave them and the paths of their files."""

    def __init__(
        self,
        slides: Iterable[str],
        patients: Mapping[str, str] | None = None,
        paths: Mapping[str, str] | None = None,
    ) -> None:
        self.slides = dict.fromkeys(sorted(slides))
        self._paths = paths or {}
        spellings: dict[str, str] = {}
        self.stated_patients = {
            slide: spellings.setdefault(
                patient_key(patient), barcode_patient(patient) or _whole_number(patient)
            )
            for slide, patient in sorted((patients or {}).items())
        }

    def with_patients(self, patients: Mapping[str, str], more_slides: Iterable[str] = ()) -> "Roster":
        return Roster({*self.slides, *more_slides}, {**self.stated_patients, **patients}, self._paths)

    def patient_of(self, slide: str) -> str | None:
        """As the user gave it, or else from the slide's barcode."""
        return self.stated_patients.get(slide) or barcode_patient(slide)

    def slides_of(self, patient: str) -> list[str]:
        return list(dict.fromkeys(self._patients.find(patient_key(patient))))

    def slides_named(self, texts: Iterable[str]) -> dict[str, list[str]]:
        """The slide that each id, file name or path means. Only a TCGA sample's barcode can mean several."""
        texts = list(dict.fromkeys(texts))
        folders = cache(lambda: Folders(texts, self._paths.values()))
        return {text: self._slides_named(text, folders) for text in texts}

    def _slides_named(self, text: str, folders: Callable[[], Folders]) -> list[str]:
        if text in self.slides:
            return [text]
        bare = cell_slide_id(text)
        found = self._ids.find(bare)
        if bare != text:
            found = sorted({*found, *self._files.find(path_parts(text)[-1])})
        if bare != text and len(path_parts(text)) > 1:
            paths = {slide: self._paths.get(slide, "") for slide in found}
            likeness = {s: shared_ending(text, p) for s, p in paths.items() if not folders().differ(text, p)}
            best = max(likeness.values(), default=0)
            found = [slide for slide in likeness if likeness[slide] == best or best < 2]
        if len(found) > 1:
            raise FeatureStoreError(
                f"{text!r} could be the slide {found[0]!r} or {found[1]!r}. Write the slide's id exactly."
            )
        return found or self._barcodes.find(bare)

    @cached_property
    def _ids(self) -> _Names:
        return _Names((slide, slide) for slide in self.slides)

    @cached_property
    def _files(self) -> _Names:
        return _Names((path_parts(path)[-1], slide) for slide, path in self._paths.items())

    @cached_property
    def _barcodes(self) -> _Names:
        """A table may name a TCGA slide without its trailing UUID, or by its sample."""
        return _Names(
            (name, slide)
            for slide in self.slides
            if (barcode_patient(slide) or "").startswith("TCGA")
            for name in (slide.partition(".")[0], *(slide[:length] for length in _TCGA_SAMPLE_LENGTHS))
        )

    @cached_property
    def _patients(self) -> _Names:
        """A slide also answers to its barcode, unless it was given to another barcode's patient."""
        names = []
        for slide in self.slides:
            stated = self.stated_patients.get(slide)
            from_id = None if stated and barcode_patient(stated) else barcode_patient(slide)
            names += [(patient_key(patient), slide) for patient in (stated, from_id) if patient]
        return _Names(names)
