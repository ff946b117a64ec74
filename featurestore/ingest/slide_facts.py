"""What is known of slides before they are read: from the store, and from the command."""

from functools import cache
from itertools import chain
from pathlib import Path
from unicodedata import normalize

from ..core.facts import MASK_KINDS, Kind, in_force
from ..core.identity import slide_id
from ..slides.discover import SlideFile
from ..slides.scale import ScaleOption
from ..slides.slide_table import TAKE_BACK, SlideTable
from ..store.catalog import read_rows
from ..store.locations import Root
from ..store.rows import reading
from ..store.statements import Statements, facts_version, next_sequence, read_statements
from ..store.tables import SLIDES_TABLE, has_table, open_table
from ..tissue.user_masks import UserMasks, stored_name
from .job_masks import MaskFolder
from .options import IngestOptions


class KnownSlides:
    """What the store knows of slides, from all its sets."""

    def __init__(self, root: Root) -> None:
        self.statements: Statements = {}
        rows = []
        if has_table(root, SLIDES_TABLE):
            catalog = open_table(root, SLIDES_TABLE)
            with reading(catalog):
                self.statements = read_statements(root, catalog, facts_version(root))
                rows = read_rows(catalog, None, ["slide", "path", "size_bytes", "modified_ns", "fingerprint"])
        self.next_sequence = next_sequence(self.statements)
        self._spellings = {normalize("NFC", row["slide"]): row["slide"] for row in rows}
        self._fingerprints = {
            (row["slide"], row["path"], row["size_bytes"], row["modified_ns"]): row["fingerprint"]
            for row in rows
            if row["fingerprint"]
        }
        self._ids = {tuple(file): (slide, mark) for (slide, *file), mark in self._fingerprints.items()}

    def spelling_of(self, slide: str) -> str:
        """A copy to or from macOS changes how the accents in a file's name are encoded."""
        return str(self._spellings.get(normalize("NFC", slide), slide))

    def said_under_former_id(self, file: SlideFile) -> dict[Kind, str | None]:
        """A file that is given a new id keeps everything else."""
        former, fingerprint = self._ids.get((str(file.path), file.size_bytes, file.modified_ns), (None, None))
        if former is None or self.fingerprint_of(file):
            return {}
        said = in_force(self.statements.get(former, ()), fingerprint, str(file.path), file.size_bytes)
        return {kind: each.value for kind, each in said.items() if kind != "id"}

    def fingerprint_of(self, file: SlideFile) -> str | None:
        return self._fingerprints.get((file.slide, str(file.path), file.size_bytes, file.modified_ns))


class GivenFacts:
    """What one command says of slides, by its table and its options."""

    def __init__(self, options: IngestOptions, known: KnownSlides) -> None:
        self._scale = ScaleOption(options.mpp, options.force_mpp)
        table = Path(options.slide_table) if options.slide_table else None
        self.table = SlideTable(table, chain(*known.statements.values()))
        places = dict(zip(MASK_KINDS, (options.masks, options.regions), strict=True))
        self._taken_back = [kind for kind, place in places.items() if str(place) == TAKE_BACK]
        self.folders = {
            kind: MaskFolder(Path(place))
            for kind, place in places.items()
            if place and kind not in self._taken_back
        }
        self.mask_files = [file for folder in self.folders.values() for file in folder.files]
        self._name_of = cache(stored_name)

    def about(self, file: SlideFile, every_id: set[str]) -> tuple[dict[Kind, str | None], UserMasks]:
        row, masks = file.row, {}
        facts: dict[Kind, str | None] = dict.fromkeys([*self._taken_back, *row.taken_back])
        for kind in MASK_KINDS:
            path = getattr(row, kind)
            if path is None and kind in self.folders:
                path = self.folders[kind].mask_of(file, every_id)
            if path:
                masks[str(kind)], facts[kind] = path, self._name_of(path)
        usual_id = self.table.earlier_id(file.path, file.size_bytes) or slide_id(file.path.name)
        if row.slide and row.slide != usual_id:
            facts["id"] = row.slide
        if row.patient:
            facts["patient"] = row.patient
        if mpp := row.mpp or (self._scale.mpp if self._scale.force else None):
            facts["mpp"] = repr(float(mpp))
        return facts, UserMasks(**masks)
