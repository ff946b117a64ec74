"""Tables as text cells: reading them as people save them, and writing CSV that opens safely."""

import csv
import gzip
import io
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any
from unicodedata import normalize

from charset_normalizer import from_bytes

from ..core.errors import FeatureStoreError, NotFoundError, nearest_names
from .files import written_whole

MAX_TABLE_BYTES = 256 << 20
_MAX_ROWS_ABOVE_HEADER = 100
_FORMULA_START = r"[=+\-@\t\r]"
_UNKNOWN = r"unknown|not (reported|available|applicable)"
# The bracketed words are those of TCGA's clinical files.
_MISSING = re.compile(
    rf"|na|n/a|#n/a|nan|null|<na>|-+|\.|\?|{_UNKNOWN}"
    rf"|\[\s*(|na|n/a|{_UNKNOWN}|not [^]]*|discrepancy|completed|pending|redacted)\s*\]",
    re.I,
)
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.I)

Row = tuple[int, list[str]]
"""A row's number in the file, and its cells."""


def plain_name(name: str) -> str:
    """`Case ID`, `case_id` and `CASE-ID` are one name."""
    return re.sub(r"[\W_]+", "", name.casefold())


def is_missing(text: str) -> bool:
    return _MISSING.fullmatch(text) is not None


def as_number(text: str) -> float | None:
    """A plain number, with either decimal mark."""
    text = normalize("NFKC", text).replace(",", ".")
    return float(text) if _NUMBER.fullmatch(text) else None


@dataclass(frozen=True)
class Sheet:
    path: Path
    header: list[str]
    rows: list[Row]
    separator: str | None

    def find(self, *names: str) -> int | None:
        """The column with the first of these names. `x` also finds a lone `table.x`, as GDC writes it."""
        for name in names:
            for spelling in (str, plain_name, lambda text: plain_name(text.partition(".")[2])):
                wanted = name if spelling is str else plain_name(name)
                found = [
                    number for number, text in enumerate(self.header) if wanted and spelling(text) == wanted
                ]
                if len(found) == 1:
                    return found[0]
                if found and spelling in (str, plain_name):
                    raise FeatureStoreError(
                        f"{self.path} has {len(found)} columns named {name!r}. Rename one."
                    )
        return None

    def column(self, name: str) -> int:
        if (number := self.find(name)) is None:
            nearest = nearest_names(name, filter(None, self.header), count=8)
            raise NotFoundError(f"{self.path} has no column {name!r}. Nearest: {nearest}.")
        return number

    def error(self, row: int, column: int, problem: str) -> FeatureStoreError:
        return FeatureStoreError(f"{self.path}, row {row}, column {self.header[column]!r}: {problem}")


def read_sheet(path: Path, header_score: Callable[[set[str]], int], advice: str) -> Sheet:
    """The table under the first row whose plain names score highest. A score of 0 is no header."""
    try:
        readings = list(_readings(path))
        best_score, best = 0, None
        for separator, rows in readings:
            for position, (_, cells) in enumerate(islice(rows(False), _MAX_ROWS_ABOVE_HEADER)):
                if (score := header_score({plain_name(cell) for cell in cells} - {""})) > best_score:
                    best_score, best = score, (separator, rows, position)
        if best is None:
            raise FeatureStoreError(f"{path} has no header row with {advice}")
        separator, rows, position = best
        (_, header), *body = (
            (n, [_tidy(cell) for cell in cells]) for n, cells in islice(rows(True), position, None)
        )
    except FileNotFoundError:
        raise NotFoundError(f"{path} does not exist.") from None
    except (csv.Error, zipfile.BadZipFile, gzip.BadGzipFile, EOFError) as error:
        raise FeatureStoreError(f"{path} is damaged, or has a quote that is not closed: {error}") from error
    width = max(number for number, name in enumerate(header, 1) if name)
    kept = []
    for number, cells in body:
        if any(cells[len(header) :]):
            raise FeatureStoreError(
                f"{path}, row {number} has more cells than the header. Put quotes around cells that hold "
                f"{separator!r}."
            )
        cells = cells[:width] + [""] * (width - len(cells))
        if any(cells) and cells != header[:width]:
            kept.append((number, cells))
    return Sheet(path, header[:width], kept, separator)


def sheet_of_frame(frame: Any) -> Sheet:
    """A pandas or Polars DataFrame, or an Arrow table. An index that has a name is a column too."""
    if hasattr(frame, "iloc"):
        frame = frame.reset_index() if any(frame.index.names) else frame
        header, rows = (
            list(frame.columns),
            frame.astype(object).where(frame.notna(), None).to_numpy().tolist(),
        )
    else:
        import pyarrow as pa

        table = pa.table(frame)
        header, rows = table.column_names, zip(*(column.to_pylist() for column in table.columns), strict=True)
    cells = [(number, [_tidy(_as_text(value)) for value in row]) for number, row in enumerate(rows)]
    return Sheet(Path("the DataFrame"), [_tidy(str(name)) for name in header], cells, None)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe, which reading removes."""

    def shown(cell: object) -> object:
        if isinstance(cell, str) and re.match(_FORMULA_START, cell) and not re.fullmatch(r"-?[\d.]+", cell):
            return f"'{cell}"
        return int(cell) if isinstance(cell, bool) else cell

    with (
        written_whole(path, makes_folder=False) as partial,
        partial.open("w", newline="", encoding="utf-8") as file,
    ):
        csv.writer(file, lineterminator="\n").writerows(map(shown, row) for row in [header, *rows])


def _tidy(cell: str) -> str:
    cell = normalize("NFC", cell).strip(" \t\r\n\0\u00a0\u200b\ufeff")
    return cell[1:] if cell[:1] == "'" and re.match(_FORMULA_START, cell[1:]) else cell


_Reading = tuple[str | None, Callable[[bool], Iterator[Row]]]


def _readings(path: Path) -> Iterator[_Reading]:
    """Each way to see the file as rows: a workbook's sheets, or a text under each separator."""
    data = _contents(path)
    if path.suffix.lower() in (".xlsx", ".xlsm", ".xls", ".ods", ".parquet"):
        for values in _typed_tables(path, data):
            yield None, lambda _, values=values: enumerate(([*map(_as_text, row)] for row in values), 1)  # type: ignore[misc]
        return
    text = str(from_bytes(data, threshold=1, cp_isolation=["utf_8", "utf_16", "cp1252"]).best() or "")
    for separator in ",\t;|":

        def rows(strict: bool, separator: str = separator) -> Iterator[Row]:
            lines = io.StringIO(text, newline="")
            reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
            return ((reader.line_num, cells) for cells in reader)

        yield separator, rows


def _contents(path: Path) -> bytes:
    def bounded(file: IO[bytes] | gzip.GzipFile) -> bytes:
        with file:
            data = file.read(MAX_TABLE_BYTES + 1)
        if len(data) > MAX_TABLE_BYTES:
            raise FeatureStoreError(
                f"{path} is above the limit of {MAX_TABLE_BYTES >> 20} MB. Drop unused columns."
            )
        return data

    if path.suffix.lower() != ".zip":
        return bounded(gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb"))
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not re.search(r"/$|__MACOSX|\.DS_Store", name)]
        if len(names) != 1:
            raise FeatureStoreError(f"{path} holds {len(names)} files. Unpack it and name the table.")
        return bounded(archive.open(names[0]))


def _typed_tables(path: Path, data: bytes) -> list[Sequence[Sequence[object]]]:
    import pyarrow as pa
    import pyarrow.parquet as pq
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        if path.suffix.lower() == ".parquet":
            table = pq.ParquetFile(io.BytesIO(data)).read()
            return [
                [table.column_names, *zip(*(column.to_pylist() for column in table.columns), strict=True)]
            ]
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        return [
            book.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False)
            for name in book.sheet_names
        ]
    except (CalamineError, pa.ArrowException) as error:
        raise FeatureStoreError(f"{path} is not a readable {path.suffix} file: {error}") from error


def _as_text(value: object) -> str:
    """A workbook holds the id 12 as 12.0."""
    return (
        "" if value is None else str(int(value) if isinstance(value, float) and value.is_integer() else value)
    )
