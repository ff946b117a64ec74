"""Feature vectors by position.

A Lance 2.0 file keeps vectors as plain bytes in pages that its footer lists. Reading those bytes
straight into the result is ten times as fast as Lance's `take`, which serves every other case.
"""

import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lance
import numpy as np
from lance.file import LanceFileReader
from lance.fragment import LanceFragment
from numpy.typing import NDArray

from ..core.errors import FeatureStoreError
from ..core.recipe import Recipe
from ..core.schema import feature_column, feature_matrix
from .placement import Placement

# A request that costs more than this, beyond copying, came from a disk or network rather than the cache.
_COLD_REQUEST_S = 50e-6
_COPY_BYTES_PER_S = 1e9
_COLD_READ_THREADS = 16
_MAX_REQUEST_BYTES = 1 << 30


@dataclass(frozen=True)
class _Pages:
    """The byte at which row r starts is r * row_bytes + shifts[page of r]."""

    path: str
    first_rows: NDArray[np.int64]
    shifts: NDArray[np.int64]


class FeatureReader:
    def __init__(self, table: lance.LanceDataset, recipe: Recipe, is_local: bool) -> None:
        self._table, self._is_local = table, is_local
        self._recipe = recipe
        self._row_bytes = recipe.width * np.dtype(recipe.dtype).itemsize
        self._pages: dict[tuple[int, int], _Pages | None] = {}

    def read(self, requests: Sequence[tuple[Placement, NDArray[Any], int]]) -> NDArray[Any]:
        """The vectors at the given rows of each slide, in the given view, in one array."""
        features = np.empty(
            (sum(len(rows) for _, rows, _ in requests), self._recipe.width), self._recipe.dtype
        )
        jobs, start = [], 0
        for placement, rows, view in requests:
            if len(rows):
                if rows.min() < 0 or rows.max() >= placement.row_count:
                    raise IndexError(
                        f"Rows up to {rows.max()} were asked of a slide with {placement.row_count}."
                    )
                jobs.append((placement, rows, view, features[start : start + len(rows)]))
                start += len(rows)
        for done, job in enumerate(jobs, 1):
            began = time.perf_counter()
            request_count = self._fill(*job)
            waited_s = time.perf_counter() - began - job[3].nbytes / _COPY_BYTES_PER_S
            if waited_s > (request_count + 10) * _COLD_REQUEST_S and done < len(jobs) - 1:
                # Threads hide a disk's latency, but only slow down reads from the page cache.
                with ThreadPoolExecutor(_COLD_READ_THREADS) as threads:
                    list(threads.map(lambda rest: self._fill(*rest), jobs[done:]))
                break
        return features

    def _fill(self, placement: Placement, rows: NDArray[Any], view: int, out: NDArray[Any]) -> int:
        """Read one slide's rows into `out`, and count the requests that this took."""
        first = placement.extents[0]
        if self._is_local and len(placement.extents) == 1 and (pages := self._pages_of(first.fragment, view)):
            return self._copy(pages, rows.astype(np.int64) + first.start, out)
        for extent in placement.extents:
            inside = (rows >= 0) & (rows < extent.count)
            if inside.any():
                taken = extent.fragment.take((rows[inside] + extent.start).tolist(), [feature_column(view)])
                out[inside] = feature_matrix(taken, view)
            rows = rows - extent.count
        return len(rows)

    def _copy(self, pages: _Pages, rows: NDArray[np.int64], out: NDArray[Any]) -> int:
        row_bytes = self._row_bytes
        offsets = rows * row_bytes + pages.shifts[pages.first_rows.searchsorted(rows, "right") - 1]
        starts_run = np.empty(len(rows), bool)
        np.not_equal(offsets[1:] - offsets[:-1], row_bytes, out=starts_run[1:])
        starts_run[:: _MAX_REQUEST_BYTES // row_bytes] = True
        (starts,) = starts_run.nonzero()
        bounds = [*(starts * row_bytes).tolist(), out.nbytes]
        target = out.view(np.uint8).data.cast("B")
        copied_bytes = 0
        descriptor = os.open(pages.path, os.O_RDONLY)
        try:
            for offset, begin, end in zip(offsets[starts].tolist(), bounds, bounds[1:], strict=False):
                copied_bytes += os.preadv(descriptor, [target[begin:end]], offset)
        finally:
            os.close(descriptor)
        if copied_bytes != out.nbytes:
            raise FeatureStoreError(f"{pages.path} is cut short: the store is damaged.")
        return len(starts)

    def _pages_of(self, fragment: LanceFragment, view: int) -> _Pages | None:
        if (key := (fragment.fragment_id, view)) not in self._pages:
            self._pages[key] = self._find_pages(fragment, view)
        return self._pages[key]

    def _find_pages(self, fragment: LanceFragment, view: int) -> _Pages | None:
        described = fragment.metadata
        field_id = self._table.lance_schema.field(feature_column(view)).id()  # type: ignore[union-attr]
        file = next(file for file in described.files if field_id in file.fields)
        plain = described.deletion_file is None and not described.overlays and file.base_id is None
        if not plain or (file.file_major_version, file.file_minor_version) != (2, 0):
            return None
        path = str(Path(self._table.uri) / "data" / file.path)
        column = LanceFileReader(path).metadata().columns[file.column_indices[file.fields.index(field_id)]]
        buffers = np.array([(b.position, b.size) for page in column.pages for b in page.buffers])
        page_rows, spare_bytes = np.divmod(buffers[:, 1], self._row_bytes)
        if len(buffers) != len(column.pages) or spare_bytes.any() or page_rows.sum() != described.num_rows:
            return None
        first_rows = page_rows.cumsum() - page_rows
        return _Pages(path, first_rows, buffers[:, 0] - first_rows * self._row_bytes)
