"""What makes two features comparable."""

import json
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Literal, Self

from .errors import FeatureStoreError

# How a set lays out and keeps its vectors. A model reads them whatever these are.
_STORAGE_FIELDS = ("dtype", "base_magnification", "views", "view_rule")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How a set's vectors are computed and kept. None means unknown, as for imported features.

    Which patches exist is no part of it: each slide's record names its own tissue rule.
    """

    width: int
    dtype: Literal["float16", "float32"] = "float16"
    # Keys on the nested grid; keys that only approximate the true x and y; or no positions at all.
    coordinates: Literal["grid", "free", "none"] = "grid"
    encoder: str | None = None
    weights_sha256: str | None = None
    resize_px: int | None = None
    crop_px: int | None = None
    interpolation: str | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    pooling: str | None = None
    patch_size_px: int | None = None
    base_magnification: float | None = None
    scale_tolerance: float | None = None
    # Only format 1 has these two. They stand for the records that name no rule.
    tissue_rule: str | None = field(default=None, compare=False)
    min_tissue: float | None = field(default=None, compare=False)
    icc: bool = False
    views: int = 0
    view_rule: str | None = None

    @property
    def plain(self) -> Self:
        """Without augmented views, which do not change the plain features."""
        return replace(self, views=0, view_rule=None)

    def describe(self) -> str:
        placed = {"grid": "", "free": ", on no one grid", "none": ", without coordinates"}[self.coordinates]
        words = f"{self.encoder or 'unknown encoder'}, {self.width} wide, {self.dtype}{placed}"
        if self.icc:
            words += ", ICC-corrected"
        if self.views:
            words += f", with {self.views} augmented {'view' if self.views == 1 else 'views'}"
        return words

    def __repr__(self) -> str:
        return f"<Recipe: {self.describe()}>"

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        stated: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in values.items()
            if value is not None
        }
        if unknown := sorted(stated.keys() - {each.name for each in fields(cls)}):
            raise FeatureStoreError(
                f"These features' recipe has the field {unknown[0]!r}, which this release does not know. "
                "Upgrade wsi-featurestore."
            )
        return cls(**stated)

    def require_comparable(self, other: "Recipe", owner: str, advice: str) -> None:
        """Refuse `other` unless its vectors mean what these do, which belong to `owner`."""
        self.require_same(replace(other, **{n: getattr(self, n) for n in _STORAGE_FIELDS}), owner, advice)

    def require_same(self, other: "Recipe", owner: str, advice: str) -> None:
        """Refuse `other` unless its vectors can also lie in one set with these."""
        differences = [
            f"{each.name} is {_shown(ours)} there and {_shown(theirs)} here"
            for each in fields(self)
            if each.compare and (ours := getattr(self, each.name)) != (theirs := getattr(other, each.name))
        ]
        if differences:
            raise FeatureStoreError(f"{owner} has another recipe: {'; '.join(differences)}. {advice}")


def _shown(value: object) -> str:
    return "unknown" if value is None else str(value)
