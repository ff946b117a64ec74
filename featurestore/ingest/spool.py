"""Putting a slide's interleaved levels in order, in bounded memory."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc

_MEMORY_BYTES_PER_LEVEL = 32 << 20


@contextmanager
def coarsest_first(batches: Iterable[pa.RecordBatch], folder: Path) -> Iterator[Iterator[pa.RecordBatch]]:
    """Take in every batch, then give them level by level. Large levels wait in nameless files in `folder`."""
    with ExitStack() as stack:
        spools: dict[float, tuple[IO[bytes], pa.ipc.RecordBatchStreamWriter]] = {}
        for batch in batches:
            levels = pc.unique(batch["magnification"]).to_pylist()
            for level in levels:
                if level not in spools:
                    file = stack.enter_context(
                        tempfile.SpooledTemporaryFile(_MEMORY_BYTES_PER_LEVEL, dir=str(folder))
                    )
                    spools[level] = file, pa.ipc.new_stream(file, batch.schema)
                part = batch if len(levels) == 1 else batch.filter(pc.equal(batch["magnification"], level))
                spools[level][1].write_batch(part)
        for spooled, writer in spools.values():
            writer.close()
            spooled.seek(0)
        yield chain.from_iterable(pa.ipc.open_stream(spools[level][0]) for level in sorted(spools))
