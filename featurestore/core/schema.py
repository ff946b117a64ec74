"""The columns of a feature set and of the `slides` table."""

import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .checksums import record_checksum
from .grid import Keys, format_levels
from .recipe import Recipe

FORMAT_VERSION = 2
FORMAT_KEY = b"featurestore.format"
FORMAT_METADATA = {FORMAT_KEY: str(FORMAT_VERSION)}
RECIPE_KEY = b"featurestore.recipe"
# The folder and weights file of an encoder that was not downloaded.
ENCODER_SOURCE_KEY = b"featurestore.encoder_source"
# Present while an export is still filling the set.
UNFINISHED_KEY = b"featurestore.unfinished"
LOST_RECORD = "Its record is lost, so only its rows are known."
IMAGE_COLUMNS = ("thumbnail", "mask")
MEASURE_COLUMNS = ("tissue", "ink", "sharpness")
MASK_GLASS, MASK_INK, MASK_TISSUE = 0, 128, 255
MASK_PX_PER_PATCH = 16


def feature_column(view: int) -> str:
    """View 0 is the plain patch."""
    return f"view_{view}" if view else "feature"


def patch_schema(recipe: Recipe) -> pa.Schema:
    """A slide's embedded patches, before the store adds whose they are."""
    vector = pa.list_(pa.type_for_alias(recipe.dtype), recipe.width)
    return pa.schema(
        [
            ("magnification", pa.float64()),
            ("u", pa.int32()),
            ("v", pa.int32()),
            ("x", pa.int32()),
            ("y", pa.int32()),
            *((name, pa.float32()) for name in MEASURE_COLUMNS),
            *((feature_column(view), vector) for view in range(recipe.views + 1)),
        ]
    )


def set_schema(recipe: Recipe) -> pa.Schema:
    columns = [("slide", pa.string()), *patch_schema(recipe), ("revision", pa.string())]
    return pa.schema(columns, metadata=FORMAT_METADATA | {RECIPE_KEY: recipe.to_json()})


def patch_batch(
    recipe: Recipe,
    magnifications: NDArray[np.float64],
    uv: Keys,
    xy: NDArray[np.int64],
    features: NDArray[Any],
    measures: NDArray[Any] | None = None,
) -> pa.RecordBatch:
    """`features` is (n, d), or (1 + views, n, d). An `xy` of -1 and a measure of NaN are stored as null."""
    views = features.reshape(recipe.views + 1, len(uv) * recipe.width)
    vectors = [pa.FixedSizeListArray.from_arrays(view, recipe.width) for view in views]
    known = np.full((len(uv), len(MEASURE_COLUMNS)), np.nan) if measures is None else measures
    corners = [pa.array(axis, pa.int32(), mask=axis < 0) for axis in xy.T]
    columns = [
        magnifications,
        *uv.T,
        *corners,
        *(pa.array(each, from_pandas=True) for each in known.T),
        *vectors,
    ]
    return pa.record_batch(columns, schema=patch_schema(recipe))


def feature_matrix(rows: pa.Table | pa.RecordBatch, view: int = 0) -> NDArray[Any]:
    """The `feature` column, or an augmented view's, as an (n, d) array."""
    column = rows[feature_column(view)]
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    return np.asarray(column.flatten()).reshape(-1, column.type.list_size)


def new_revision() -> str:
    return uuid.uuid4().hex


@dataclass(frozen=True, kw_only=True)
class SlideRecord:
    """One row of `slides`. Its `revision` ties it to the feature rows that it describes."""

    slide: str
    feature_set: str
    status: Literal["done", "empty", "failed"]
    reason: str | None = None
    magnifications: list[float] = field(default_factory=list)
    patches: list[int] = field(default_factory=list)
    absent_magnifications: list[float] = field(default_factory=list)
    grid_shapes: list[list[int]] = field(default_factory=list)
    path: str | None = None
    size_bytes: int | None = None
    modified_ns: int | None = None
    fingerprint: str | None = None
    width_px: int | None = None
    height_px: int | None = None
    mpp: float | None = None
    mpp_source: str | None = None
    objective_power: float | None = None
    base_footprint_px: float | None = None
    vendor: str | None = None
    reader: str | None = None
    precision: str | None = None
    checksum: str | None = None
    revision: str = field(default_factory=new_revision)
    thumbnail: bytes | None = field(default=None, repr=False)
    mask: bytes | None = field(default=None, repr=False)
    patient: str | None = None
    mpp_y: float | None = None
    header_mpp: float | None = None
    bounds_px: list[int] = field(default_factory=list)
    user_masks: str | None = None
    lost_patches: list[list[float]] = field(default_factory=list)
    tissue_rule: str | None = None
    min_tissue: float | None = None
    first_checksum: str | None = None
    patch_filter: str | None = None

    def __repr__(self) -> str:
        detail = self.reason or f"{sum(self.patches):,} patches at {format_levels(self.magnifications)}"
        return f"<SlideRecord {self.slide!r}: {self.status}, {detail}>"

    @property
    def content(self) -> str:
        """Names the features by their values. It outlasts moves, copies and added levels."""
        return self.first_checksum or self.checksum or self.revision

    @property
    def is_lost(self) -> bool:
        return self.reason == LOST_RECORD

    @property
    def slide_path(self) -> str | None:
        """Where the scan lies. For imported features `path` is a file of features instead."""
        return self.path if self.fingerprint or self.reader is None else None

    @property
    def mask_hashes(self) -> dict[str, str]:
        """Of the user's `mask` and `region`, where the slide was stored under one."""
        return dict(part.split(":") for part in (self.user_masks or "").split())

    @property
    def aspect(self) -> float:
        """A patch's height over its width, in level-0 pixels."""
        return self.mpp / self.mpp_y if self.mpp and self.mpp_y else 1.0

    @property
    def patches_by_level(self) -> dict[float, int]:
        return dict(zip(self.magnifications, self.patches, strict=True))

    def covers(self, other: "SlideRecord") -> bool:
        """Whether storing `other` instead would add nothing."""
        compared = ("path", "size_bytes", "modified_ns", "mpp", "user_masks")
        has_levels = set(other.magnifications) <= set(self.magnifications)
        return has_levels and all(getattr(self, name) == getattr(other, name) for name in compared)


SLIDES_SCHEMA = pa.schema(
    [
        ("slide", pa.string()),
        ("feature_set", pa.string()),
        ("status", pa.string()),
        ("reason", pa.string()),
        ("magnifications", pa.list_(pa.float64())),
        ("patches", pa.list_(pa.int64())),
        ("absent_magnifications", pa.list_(pa.float64())),
        ("grid_shapes", pa.list_(pa.list_(pa.int64()))),
        ("path", pa.string()),
        ("size_bytes", pa.int64()),
        ("modified_ns", pa.int64()),
        ("fingerprint", pa.string()),
        ("width_px", pa.int64()),
        ("height_px", pa.int64()),
        ("mpp", pa.float64()),
        ("mpp_source", pa.string()),
        ("objective_power", pa.float64()),
        ("base_footprint_px", pa.float64()),
        ("vendor", pa.string()),
        ("reader", pa.string()),
        ("precision", pa.string()),
        ("checksum", pa.string()),
        ("record_checksum", pa.string()),
        ("revision", pa.string()),
        ("thumbnail", pa.large_binary()),
        ("mask", pa.large_binary()),
        # New columns go last, where `add_columns` puts them in a table that lacks them.
        ("patient", pa.string()),
        ("mpp_y", pa.float64()),
        ("header_mpp", pa.float64()),
        ("bounds_px", pa.list_(pa.int64())),
        ("user_masks", pa.string()),
        ("lost_patches", pa.list_(pa.list_(pa.float64()))),
        ("tissue_rule", pa.string()),
        ("min_tissue", pa.float64()),
        ("first_checksum", pa.string()),
        ("patch_filter", pa.string()),
    ],
    metadata=FORMAT_METADATA,
)


def checksummed_table(rows: Iterable[Any], schema: pa.Schema) -> pa.Table:
    """Records or statements, each with a checksum of its own."""
    return pa.Table.from_pylist(
        [vars(r) | {"record_checksum": record_checksum(vars(r))} for r in rows], schema
    )
