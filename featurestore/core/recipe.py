"""What makes two features comparable."""

import json
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Literal, Self

from .errors import FeatureStoreError

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Everything that decides a set's features. None means unknown, as for imported features."""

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
    tissue_rule: str | None = None
    min_tissue: float | None = None
    icc: bool = False
    views: int = 0
    view_rule: str | None = None

    @property
    def plain(self) -> Self:
        """Without augmented views, which do not change the plain features."""
        return replace(self, views=0, view_rule=None)

    def describe(self) -> str:
        placed = {"grid": "", "free": ", on no one grid", "none": ", without coordinates"}[self.coordinates]
        views = f", with {self.views} augmented view{'s' * (self.views > 1)}" if self.views else ""
        extras = ", ICC-corrected" * self.icc + views
        return f"{self.encoder or 'unknown encoder'}, {self.width} wide, {self.dtype}{placed}{extras}"

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        tupled: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in values.items()}
        return cls(**tupled)

    def require_same(self, other: "Recipe", owner: str, advice: str) -> None:
        """Refuse `other` unless it equals this recipe, which belongs to `owner`."""
        differences = [
            f"{field.name} is {_shown(ours)} there and {_shown(theirs)} here"
            for field in fields(self)
            if (ours := getattr(self, field.name)) != (theirs := getattr(other, field.name))
        ]
        if differences:
            raise FeatureStoreError(f"{owner} has another recipe: {'; '.join(differences)}. {advice}")


def _shown(value: object) -> str:
    return "unknown" if value is None else str(value)
