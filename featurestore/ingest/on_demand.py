"""Slide files that answer look-ups as a store would, embedding only the patches asked for."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal

import numpy as np
from joblib import cpu_count
from numpy.typing import ArrayLike, NDArray

from ..bags import Lookup
from ..devices import choose_device
from ..errors import FeatureStoreError, NotFoundError, SlideError
from ..grid import Keys, as_keys, format_levels, z_order
from ..recipe import Recipe
from ..schema import feature_matrix
from .discover import discover
from .embed import Embedder, MappedSlide, make_recipe
from .encoders import resolve_encoder
from .engines import plan_engine
from .slide import ScaleOption

_OPEN_SLIDES = 8


class SlideFiles:
    """A PatchSource. The last few slides stay open, with the features embedded so far."""

    def __init__(
        self, paths: dict[str, Path], embedder: Embedder, levels: Sequence[float], scale: ScaleOption
    ) -> None:
        self.slides = list(paths)
        self.recipe = embedder.recipe
        self.embedded_patches = 0
        self._paths, self._embedder, self._levels, self._scale = paths, embedder, levels, scale
        self._open: dict[str, tuple[ExitStack, MappedSlide, dict[tuple[float, int, int], NDArray[Any]]]] = {}

    def magnifications(self, slide: str) -> list[float]:
        return list(filter(self._mapped(slide).grid.has_level, self._levels))

    def keys(self, slide: str, magnification: float) -> Keys:
        return self._mapped(slide).mask.keys(magnification)

    def lookup(
        self,
        requests: Sequence[tuple[str, ArrayLike]],
        magnification: float,
        missing: Literal["error", "skip"] = "error",
    ) -> Lookup:
        parts, before = [], 0
        for number, (slide, asked) in enumerate(requests):
            mapped, keys = self._mapped(slide), as_keys(asked)
            (rows,) = np.isin(z_order(keys), z_order(self.keys(slide, magnification))).nonzero()
            if missing == "error" and len(rows) < len(keys):
                raise NotFoundError(f"Some of the patches asked of {slide} are background.")
            uv = keys[rows]
            xy = mapped.grid.corners_px(np.full(len(uv), magnification), uv)
            tissue = mapped.mask.fractions(magnification)[uv[:, 1], uv[:, 0]]
            parts.append(
                (
                    self._features(slide, magnification, uv),
                    uv,
                    xy,
                    tissue,
                    np.full(len(uv), number),
                    rows + before,
                )
            )
            before += len(keys)
        return Lookup(*map(np.concatenate, zip(*parts, strict=True)))

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1][0].close()

    def _features(self, slide: str, magnification: float, uv: Keys) -> NDArray[Any]:
        _, mapped, known = self._open[slide]
        keys = [(magnification, u, v) for u, v in uv.tolist()]
        if new := [key[1:] for key in keys if key not in known]:
            for batch in self._embedder.embed(mapped, {magnification: np.array(new)}):
                embedded = zip(
                    *(batch[name].to_pylist() for name in ("magnification", "u", "v")), strict=True
                )
                known.update(zip(embedded, feature_matrix(batch), strict=True))
                self.embedded_patches += len(batch)
        return np.array([known[key] for key in keys], self.recipe.dtype).reshape(-1, self.recipe.width)

    def _mapped(self, slide: str) -> MappedSlide:
        if slide not in self._open:
            if len(self._open) >= _OPEN_SLIDES:
                self._open.pop(next(iter(self._open)))[0].close()
            with ExitStack() as resources:
                mapped = resources.enter_context(self._embedder.open(self._paths[slide], self._scale))
                if not len(mapped.mask.keys(mapped.grid.base_magnification)):
                    raise SlideError(f"No tissue was found on {slide}.")
                if not any(map(mapped.grid.has_level, self._levels)):
                    raise SlideError(f"{slide} was scanned too coarsely for {format_levels(self._levels)}.")
                self._open[slide] = resources.pop_all(), mapped, {}
        return self._open[slide][1]


@contextmanager
def open_slide_files(
    paths: Iterable[Any],
    recipe: Recipe,
    magnifications: Sequence[float],
    *,
    encoder: str | None = None,
    weights: Path | None = None,
    mpp: float | None = None,
    force_mpp: bool = False,
    device: str = "auto",
) -> Iterator[SlideFiles]:
    """Slides under `recipe`. `encoder` and `weights` say where to find its encoder, if not on the hub."""
    if not (recipe.encoder and recipe.weights_sha256 and recipe.patch_size_px):
        raise FeatureStoreError(
            "The features were made by another tool, whose recipe is unknown. Embed the new slides with "
            "that tool and use `fs import`."
        )
    scale, files = ScaleOption(mpp, force_mpp), discover(paths).files
    try:
        resolved = resolve_encoder(encoder or recipe.encoder, weights)
    except NotFoundError as error:
        raise NotFoundError(
            f"{error} For a local model, give --encoder or --weights as at ingest."
        ) from error
    found = make_recipe(resolved, magnifications, recipe.patch_size_px, recipe.dtype)
    recipe.require_same(found, "The run", "Give --encoder and --weights as at ingest.")
    with tempfile.TemporaryDirectory(prefix="fs-encoder-") as scratch:
        engine = plan_engine(resolved, recipe.patch_size_px, choose_device(device), Path(scratch)).start(
            cpu_count()
        )
    source = SlideFiles(
        {f.slide: f.path for f in files}, Embedder(engine, recipe, cpu_count()), magnifications, scale
    )
    try:
        yield source
    finally:
        source.close()
