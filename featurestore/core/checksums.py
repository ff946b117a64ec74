"""Checksums of what is stored, whatever files and batches hold it."""

import json
import re
from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128

KEY_COLUMNS = ("magnification", "u", "v", "x", "y", "tissue", "ink", "sharpness")


class RowsChecksum:
    """Over a slide's keys and features, in stored order."""

    def __init__(self) -> None:
        self._keys = xxh3_128()
        self._vectors: dict[str, xxh3_128] = defaultdict(xxh3_128)

    def update(self, batch: pa.RecordBatch) -> None:
        names = [name for name in KEY_COLUMNS if name in batch.schema.names]
        keys = np.column_stack([batch[name].to_numpy(zero_copy_only=False) for name in names])
        self._keys.update(np.where(np.isnan(keys), -1, keys).tobytes())
        for name in batch.schema.names:
            if re.fullmatch(r"feature|view_\d+", name):
                self._vectors[name].update(np.asarray(batch[name].flatten()).data)

    def hexdigest(self) -> str:
        return xxh3_128(b"".join(part.digest() for part in (self._keys, *self._vectors.values()))).hexdigest()


def record_checksum(row: dict[str, Any]) -> str:
    """Over a row of `slides`. Empty values are passed over, so a later format can add columns."""

    def canonical(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(canonical, value))
        if isinstance(value, bytes):
            return xxh3_128(value).hexdigest()
        return int(value) if isinstance(value, float) and value.is_integer() else value

    stated = {k: canonical(v) for k, v in row.items() if k != "record_checksum" and v not in (None, [])}
    return xxh3_128(json.dumps(stated, sort_keys=True).encode()).hexdigest()
