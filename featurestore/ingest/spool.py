"""Putting a slide's interleaved levels in order, in bounded memory."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc

from ..locations import Root
from ..writing import writing_to

_MEMORY_BYTES_PER_LEVEL = 32 << 20


@contextmanager
def coarsest_first(batches: Iterable[pa.RecordBatch], root: Root) -> Iterator[Iterator[pa.RecordBatch]]:
    """Take in every batch, then give them level by level. Large levels wait in nameless files."""
    # Beside the store if that is a folder, since a node's /tmp is often small or held in memory.
    folder = str(root) if isinstance(root, Path) else None
    with ExitStack() as stack:
        spools: dict[float, tuple[IO[bytes], pa.ipc.RecordBatchStreamWriter]] = {}
        for batch in batches:
            levels = pc.unique(batch["magnification"]).to_pylist()
            for level in levels:
                if level not in spools:
                    file = stack.enter_context(
                        tempfile.SpooledTemporaryFile(_MEMORY_BYTES_PER_LEVEL, dir=folder)
                    )
                    spools[level] = file, pa.ipc.new_stream(file, batch.schema)
                part = batch if len(levels) == 1 else batch.filter(pc.equal(batch["magnification"], level))
                with writing_to(folder or tempfile.gettempdir()):
                    spools[level][1].write_batch(part)
        for spooled, writer in spools.values():
            writer.close()
            spooled.seek(0)
        yield chain.from_iterable(pa.ipc.open_stream(spools[level][0]) for level in sorted(spools))
