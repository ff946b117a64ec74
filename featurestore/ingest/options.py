"""The options of an ingest."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.errors import UsageError
from ..core.options import as_numbers, option

OwnPath = str | Path | None


@dataclass(frozen=True, kw_only=True)
class IngestOptions:
    """What `ingest` and `fs ingest` take beside the slides and the store."""

    encoder: Any = option(
        None,
        "A name from `fs encoders`. Several fill a set each from one read. Default: the set's, or resnet50.",
        list[str],
        "NAME",
    )
    weights: Any = option(
        None, "The encoder's weights, instead of a download. One for each.", list[str], "FILE"
    )
    magnifications: Any = option(None, "Levels, powers of two apart. Default: 0.625 to 20.", metavar="M,M...")
    name: Any = option(None, "The set's name. Default: the encoder's.", list[str], "SET", "--name --set")
    mpp: float | None = option(None, "µm per pixel, for slides that state no usable scale.", float)
    force_mpp: bool = option(False, "Use --mpp even for slides that state a scale.")
    slide_table: OwnPath = option(
        None, "A table of file, and any of slide, patient, mpp, mask and region.", Path, "FILE"
    )
    masks: OwnPath = option(
        None, "Outlines or images, named as the slides, to replace the tissue found; or none.", Path, "DIR"
    )
    regions: OwnPath = option(None, "Like --masks, but to limit the tissue found.", Path, "DIR")
    views: int | None = option(None, "Also store this many augmented views of each patch.", int)
    icc: bool | None = option(None, "Convert colours to sRGB by each slide's ICC profile.", bool)
    patch_size_px: int | None = option(
        None, "Pixels a side. Default: the set's, or 256.", int, flags="--patch-size"
    )
    dtype: str | None = option(
        None, "Of features. Default: the set's, or float16.", metavar="float16|float32"
    )
    manifest: OwnPath = option(None, "A GDC manifest, to catch missing and damaged downloads.", Path, "FILE")
    shard: Any = option(None, "Do one of N shares, beside other jobs on the same set.", metavar="I/N")
    device: str = option("auto", "auto takes CUDA where there is a GPU.", metavar="auto|cpu|cuda")
    workers: int | None = option(None, "On each node. Default: one a GPU, or one for every 8 cores.", int)
    address: str | None = option(None, "Join this Ray cluster.", metavar="HOST:PORT|auto")
    timeout_s: float = option(
        600.0, "Seconds without progress before a worker is restarted.", flags="--timeout"
    )

    def __post_init__(self) -> None:
        if (self.workers is not None and self.workers < 1) or not self.timeout_s > 0:
            raise UsageError("--workers and --timeout must be above 0.")
        if self.magnifications is not None:
            levels = as_numbers(self.magnifications, "--magnifications", "5,10,20")
            object.__setattr__(self, "magnifications", levels)
        if isinstance(self.shard, str):
            if not (share := re.fullmatch(r"(\d+)/(\d+)", self.shard)):
                raise UsageError(f"--shard takes I/N, as in 3/8, not {self.shard!r}.")
            object.__setattr__(self, "shard", (int(share[1]), int(share[2])))
