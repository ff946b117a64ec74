"""The vector index that speeds up searches of a large set."""

import math
from dataclasses import dataclass
from typing import Any

from ..system.progress import progress_bar
from .durable import writing_to
from .leases import lease
from .snapshot import Snapshot

INDEX_NAME = "feature_idx"
MIN_INDEXED_ROWS = 256
# One bit a dimension ranks well only when there are many, and Lance packs them in eights.
_MIN_WIDTH_FOR_BITS = 384
# Many partitions are probed, so rough ones serve, and take a tenth of the time of Lance's defaults.
_TRAINING: dict[str, Any] = {"sample_rate": 64, "max_iters": 15}


@dataclass(frozen=True)
class Indexing:
    """`added_rows` were not in the index before."""

    rows: int
    added_rows: int


def build_index(store: Snapshot, verbose: bool = True) -> Indexing:
    """Make the index, or add new rows to it. It is made afresh once the set has doubled."""
    table, width, rows = store.table, store.recipe.width, store.table.count_rows()
    added = table.stats.index_stats(INDEX_NAME)["num_unindexed_rows"] if table.has_index else rows
    if rows < MIN_INDEXED_ROWS or not added:
        return Indexing(rows, 0)
    # Lance moves the handle that it is given on to the new version, and `store` is a snapshot.
    table = table.checkout_version(table.version)
    with (
        writing_to(store.location),
        lease(store.location, store.name, store.version),
        progress_bar("Indexing", 1, verbose) as bar,
    ):

        def report(progress: Any) -> None:
            bar.total, bar.n = progress.total or 1, progress.completed or 0
            bar.set_postfix_str(str(progress.stage).replace("_", " "), refresh=False)
            bar.update(0)

        if 2 * added < rows:
            table.optimize.optimize_indices(index_names=[INDEX_NAME])
        else:
            has_bits = width >= _MIN_WIDTH_FOR_BITS and width % 8 == 0
            kind: dict[str, Any] = (
                {"index_type": "IVF_RQ", "num_bits": 1} if has_bits else {"index_type": "IVF_SQ"}
            )
            partitions = max(1, round(math.sqrt(rows) / 4))
            table.create_index(
                "feature",
                name=INDEX_NAME,
                metric="cosine",
                replace=True,
                num_partitions=partitions,
                progress_callback=report,
                **_TRAINING,
                **kind,
            )
        bar.total = bar.n = 1
    return Indexing(rows, added)
