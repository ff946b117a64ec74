"""Slide files that answer look-ups as a store would, embedding only the patches asked for."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import compress
from pathlib import Path
from typing import Any, Literal

import numpy as np
from joblib import cpu_count
from numpy.typing import ArrayLike, NDArray

from ..core.bags import Lookup
from ..core.errors import FeatureStoreError, NotFoundError, SlideError, UsageError
from ..core.grid import Keys, as_keys, format_levels, z_order
from ..core.patch_filter import PatchFilter
from ..core.recipe import Recipe
from ..core.schema import MEASURE_COLUMNS, feature_matrix
from ..encoders.devices import choose_device
from ..encoders.engines import plan_engine
from ..encoders.resolve import is_import_path, resolve_encoder
from ..slides.discover import SlideFile, discover
from ..slides.fingerprints import fingerprint
from ..slides.scale import ScaleOption
from ..system.files import scratch_folder
from ..tissue.mapping import MappedSlide, map_slide
from .embedder import Embedder, Encoding, make_recipe

_OPEN_SLIDES = 8

_Embedded = tuple[NDArray[Any], NDArray[Any]]
"""A patch's features and measures."""


class SlideFiles:
    """A PatchSource. The last few slides stay open, with the patches embedded so far."""

    def __init__(
        self,
        files: dict[str, SlideFile],
        embedder: Embedder,
        levels: Sequence[float],
        scale: ScaleOption,
        patch_filter: PatchFilter,
    ) -> None:
        self.files = files
        self.recipe = embedder.recipe
        self.embedded_patches = 0
        self._embedder, self._levels, self._scale, self._filter = embedder, levels, scale, patch_filter
        self._open: dict[
            str, tuple[ExitStack, MappedSlide, dict[tuple[float, int, int], _Embedded | None]]
        ] = {}

    def fingerprint(self, slide: str) -> str:
        return fingerprint(self.files[slide].parts)

    def magnifications(self, slide: str) -> list[float]:
        return list(filter(self._mapped(slide).grid.has_level, self._levels))

    def keys(self, slide: str, magnification: float) -> Keys:
        """These can include patches that a look-up then finds damaged, or filters out."""
        return self._mapped(slide).mask.keys(magnification)

    def lookup(
        self,
        requests: Sequence[tuple[str, ArrayLike]],
        magnification: float,
        missing: Literal["error", "skip"] = "error",
        view: int | Sequence[int] = 0,
    ) -> Lookup:
        if np.any(view):
            raise UsageError("Slide files have only the plain view.")
        parts, before = [], 0
        for number, (slide, asked) in enumerate(requests):
            keys = as_keys(asked)
            (rows,) = np.isin(z_order(keys), z_order(self.keys(slide, magnification))).nonzero()
            embedded = self._embedded(slide, magnification, keys[rows])
            rows, present = rows[[each is not None for each in embedded]], list(filter(None, embedded))
            if missing == "error" and len(rows) < len(keys):
                raise NotFoundError(f"Some of the patches asked of {slide} are background.")
            uv = keys[rows]
            features = np.array([each[0] for each in present], self.recipe.dtype).reshape(
                -1, self.recipe.width
            )
            measures = np.array([each[1] for each in present], np.float32).reshape(-1, len(MEASURE_COLUMNS))
            xy = self._mapped(slide).grid.corners_px(np.full(len(uv), magnification), uv)
            parts.append((features, uv, xy, *measures.T, np.full(len(uv), number), rows + before))
            before += len(keys)
        return Lookup(*map(np.concatenate, zip(*parts, strict=True)))

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1][0].close()

    def _embedded(self, slide: str, magnification: float, uv: Keys) -> list[_Embedded | None]:
        _, mapped, known = self._open[slide]
        keys = [(magnification, u, v) for u, v in uv.tolist()]
        if new := [key for key in keys if key not in known]:
            known.update(dict.fromkeys(new))
            wanted = {magnification: np.array([key[1:] for key in new])}
            for batches in self._embedder.embed(
                mapped, wanted, [], limits_losses=len(new) == len(self.keys(slide, magnification))
            ):
                (batch,) = batches.values()
                own = zip(*(batch[name].to_pylist() for name in ("magnification", "u", "v")), strict=True)
                measures = np.column_stack([batch[name] for name in MEASURE_COLUMNS])
                rows = zip(own, zip(feature_matrix(batch), measures, strict=True), strict=True)
                known.update(compress(rows, self._filter.keeps(*measures.T)))
                self.embedded_patches += len(batch)
        return [known[key] for key in keys]

    def _mapped(self, slide: str) -> MappedSlide:
        if slide not in self._open:
            if len(self._open) >= _OPEN_SLIDES:
                self._open.pop(next(iter(self._open)))[0].close()
            with ExitStack() as resources:
                mapped = resources.enter_context(
                    map_slide(self.files[slide].path, self.recipe, self._scale, self._embedder.readers)
                )
                if not mapped.has_tissue:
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
    patch_filter: PatchFilter | None = None,
    encoder: Any = None,
    weights: Path | None = None,
    mpp: float | None = None,
    force_mpp: bool = False,
    device: str = "auto",
) -> Iterator[SlideFiles]:
    """Slides under `recipe`. `encoder` and `weights` say where to find its encoder, if not on the hub."""
    scale = ScaleOption(mpp, force_mpp)
    files = {file.slide: file for file in discover(paths, has_scale=mpp is not None).files}
    embedder = embedder_for(recipe, encoder, weights, device, "The run")
    with closing(SlideFiles(files, embedder, magnifications, scale, patch_filter or PatchFilter())) as source:
        yield source


def embedder_for(recipe: Recipe, encoder: Any, weights: Path | None, device: str, owner: str) -> Embedder:
    """One that gives the plain features of `recipe`, which belongs to `owner`."""
    if not (recipe.encoder and recipe.weights_sha256 and recipe.patch_size_px and recipe.base_magnification):
        raise FeatureStoreError(
            "The features were made by another tool, whose recipe is unknown. Embed the new slides with "
            "that tool and use `fs import`."
        )
    advice = "Give --encoder and --weights as at ingest."
    # A name in a file never decides what code runs.
    if encoder is None and is_import_path(recipe.encoder):
        raise FeatureStoreError(f"{owner} names an encoder of its own. {advice}")
    try:
        resolved = resolve_encoder(recipe.encoder if encoder is None else encoder, weights)
    except NotFoundError as error:
        raise NotFoundError(f"{error} For a local model: {advice}") from error
    found = make_recipe(resolved, [recipe.base_magnification], recipe.patch_size_px, recipe.dtype, recipe.icc)
    recipe.require_comparable(found, owner, advice)
    with scratch_folder() as scratch:
        plan = plan_engine(resolved, recipe.patch_size_px, choose_device(device), scratch)
        return Embedder({resolved.name: Encoding(plan.start(cpu_count()), found)}, cpu_count())
