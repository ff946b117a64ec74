"""Which rows of a feature set belong to which slide."""

from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import pairwise

import lance
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from lance.fragment import LanceFragment

from ..core.grid import z_order
from ..core.patch_filter import PatchFilter
from ..core.schema import MEASURE_COLUMNS


@dataclass(frozen=True)
class Extent:
    """A run of rows within one fragment."""

    fragment: LanceFragment
    start: int
    count: int
    has_deletions: bool = False

    def read(self, columns: list[str] | None) -> lance.LanceScanner:
        return self.fragment.scanner(columns=columns, offset=self.start, limit=self.count, batch_readahead=2)


@dataclass
class Placement:
    """Where one slide's rows are: one whole fragment, unless another tool has rewritten the table."""

    revision: str
    extents: list[Extent] = field(default_factory=list)
    # One fragment of ours, with no row deleted.
    is_as_written: bool = False

    @property
    def row_count(self) -> int:
        return sum(extent.count for extent in self.extents)


def place_slides(table: lance.LanceDataset, skipped: Collection[int | None] = ()) -> dict[str, Placement]:
    """Our fragments name their slide in the manifest. Compacted ones do not, and are scanned for it."""
    placements: dict[str, Placement] = {}

    def add(slide: str, revision: str, extent: Extent, is_ours: bool = False) -> None:
        placement = placements.setdefault(slide, Placement(revision))
        placement.is_as_written = is_ours and not extent.has_deletions and not placement.extents
        placement.extents.append(extent)

    for fragment in table.get_fragments():
        if skipped and fragment.fragment_id in skipped:
            continue
        described = fragment.metadata
        has_deletions = described.deletion_file is not None
        if "slide" in described.metadata:
            extent = Extent(fragment, 0, described.num_rows, has_deletions)
            add(described.metadata["slide"], described.metadata["revision"], extent, is_ours=True)
            continue
        owners = fragment.to_table(columns=["slide", "revision"])
        for slide, start, count in slide_runs(owners["slide"].combine_chunks()):
            add(slide, owners["revision"][start].as_py(), Extent(fragment, start, count, has_deletions))
    return placements


def slide_runs(slides: pa.Array) -> list[tuple[str, int, int]]:
    """The slide, start and length of each run of equal ids."""
    runs = pc.run_end_encode(slides)
    bounds = pairwise([0, *runs.run_ends.to_pylist()])
    return [
        (slide, start, end - start)
        for slide, (start, end) in zip(runs.values.to_pylist(), bounds, strict=True)
    ]


class LevelIndex:
    """The keys of one level of one slide, in Z-order. `rows` counts through the slide's extents."""

    def __init__(self, columns: dict[str, np.ndarray], rows: np.ndarray) -> None:
        codes = z_order(np.stack([columns["u"][rows], columns["v"][rows]], axis=1))
        order = np.argsort(codes, kind="stable")
        self.codes = codes[order]
        self.rows = rows[order].astype(np.int32)
        self.uvxy = np.stack([columns[name][self.rows] for name in "uvxy"], axis=1)
        self.measures = np.stack([columns[name][self.rows] for name in MEASURE_COLUMNS], axis=1)

    @property
    def size_bytes(self) -> int:
        return int(self.codes.nbytes + self.rows.nbytes + self.uvxy.nbytes + self.measures.nbytes)


def index_levels(
    placement: Placement, stored: list[str], patch_filter: PatchFilter
) -> dict[float, LevelIndex]:
    """The levels that have a patch left under the filter. `stored` names the table's columns."""
    names = [name for name in ("magnification", "u", "v", "x", "y", *MEASURE_COLUMNS) if name in stored]
    keys = pa.concat_tables(extent.read(names).to_table() for extent in placement.extents)
    unknown = {"x": -1, "y": -1}
    columns = dict.fromkeys(MEASURE_COLUMNS, np.full(len(keys), np.nan, np.float32)) | {
        name: (keys[name].fill_null(unknown[name]) if name in unknown else keys[name]).to_numpy()
        for name in names
    }
    kept = patch_filter.keeps(*(columns[name] for name in MEASURE_COLUMNS))
    return {
        level: LevelIndex(columns, rows)
        for level in sorted(pc.unique(keys["magnification"]).to_pylist())
        if len(rows := np.flatnonzero(kept & (columns["magnification"] == level)))
    }
