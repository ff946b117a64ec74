"""Putting a slide's interleaved levels in order, in bounded memory."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc

from ..store.durable import writing_to
from ..store.locations import Root

_MEMORY_BYTES_PER_LEVEL = 32 << 20


class Spool:
    """Large levels wait in nameless files. `counts` has each level's rows."""

    def __init__(self, root: Root) -> None:
        self.counts: Counter[float] = Counter()
        # Beside the store if that is a folder, since a node's /tmp is often small or held in memory.
        self._folder = str(root) if isinstance(root, Path) else None
        self._levels: dict[float, tuple[IO[bytes], pa.ipc.RecordBatchStreamWriter]] = {}

    def add(self, batch: pa.RecordBatch) -> None:
        levels = set(batch["magnification"].to_pylist())
        for level in levels:
            if level not in self._levels:
                file = tempfile.SpooledTemporaryFile(_MEMORY_BYTES_PER_LEVEL, dir=self._folder)  # noqa: SIM115
                self._levels[level] = file, pa.ipc.new_stream(file, batch.schema)
            part = batch if len(levels) == 1 else batch.filter(pc.equal(batch["magnification"], level))
            with writing_to(self._folder or tempfile.gettempdir()):
                self._levels[level][1].write_batch(part)
            self.counts[level] += len(part)

    def coarsest_first(self) -> Iterator[pa.RecordBatch]:
        for _, (file, writer) in sorted(self._levels.items()):
            writer.close()
            file.seek(0)
            yield from pa.ipc.open_stream(file)

    def close(self) -> None:
        for file, _ in self._levels.values():
            file.close()
