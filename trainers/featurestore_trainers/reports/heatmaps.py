"""Where a model looked on one slide: as a picture over the stored thumbnail, and as GeoJSON for QuPath."""

import io
import os
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.gridspec import SubplotSpec

from featurestore import FeatureStoreError, SlideRecord, Store, write_json, z_order
from featurestore.reports import SlideCanvas, literal, save_figure

from ..models.base import Output
from ..runs.ensemble import Ensemble
from ..runs.folder import Run
from ..runs.predictor import Predictor
from ..runs.sharing import open_model

_COLOURS = colormaps["RdYlBu_r"]
_OPACITY = 0.6
# A few extreme patches must not leave all the others one colour.
_TOP_QUANTILE = 0.995
_HEAT_FLOOR = 1e-4
MAX_DETECTIONS = 50_000


class UnplacedError(FeatureStoreError):
    """There are no coordinates or no attention, so nothing can be drawn."""


@dataclass(frozen=True)
class LevelAttention:
    """The patches that the model saw at one level. `selected` marks those that it zoomed into."""

    magnification: float
    uv: np.ndarray
    xy: np.ndarray
    size_px: np.ndarray
    weights: np.ndarray
    selected: np.ndarray

    @property
    def outlines(self) -> np.ndarray:
        """(n, 5, 2): each patch's closed ring in level-0 pixels."""
        return np.asarray(
            self.xy[:, None] + self.size_px * np.array([[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]])
        )

    def in_blocks(self, limit: int) -> "LevelAttention":
        """As at most `limit` squares of 2 × 2 patches, or 4 × 4 and so on."""
        side = 1
        while len(np.unique(z_order(self.uv // side))) > limit:
            side *= 2
        if side == 1:
            return self
        _, first, block = np.unique(z_order(self.uv // side), return_index=True, return_inverse=True)
        return replace(
            self,
            uv=self.uv[first] // side,
            xy=self.xy[first] - self.uv[first] % side * self.size_px,
            size_px=self.size_px * side,
            weights=np.bincount(block, self.weights) / np.bincount(block),
            selected=np.bincount(block, self.selected) > 0,
        )


@dataclass(frozen=True)
class SlideAttention:
    record: SlideRecord
    scores: np.ndarray
    levels: list[LevelAttention]
    caption: str = ""

    def heat(self) -> list[np.ndarray]:
        """Per level, from 0 to 1. A patch adds its weight, halved at each level down, to its ancestors'."""
        totals: list[np.ndarray] = []
        above: dict[tuple[int, ...], float] = {}
        for depth, level in enumerate(self.levels):
            factor = round(level.magnification / self.levels[depth - 1].magnification) if depth else 1
            inherited = [above.get(tuple(key), 0) for key in (level.uv // factor).tolist()]
            totals.append(inherited + (level.weights + _HEAT_FLOOR) / 2**depth)
            above = dict(zip(map(tuple, level.uv.tolist()), totals[-1].tolist(), strict=True))
        return _scaled(totals)

    def geojson(self) -> dict[str, Any]:
        """One detection a patch, in level-0 pixels from the scanned area's corner, as QuPath counts.

        Past `MAX_DETECTIONS`, each is a block of patches with their mean weight.
        """
        coarse = replace(self, levels=[level.in_blocks(MAX_DETECTIONS) for level in self.levels])
        features = [
            {
                "type": "Feature",
                "geometry": {"type": "Polygon", "coordinates": [ring]},
                "properties": {
                    "objectType": "detection",
                    "color": [int(channel) for channel in _COLOURS(heat, bytes=True)[:3]],
                    "measurements": {
                        "attention": weight,
                        "heat": heat,
                        "magnification": level.magnification,
                        "selected": int(chosen),
                    },
                },
            }
            for level, heats in zip(coarse.levels, coarse.heat(), strict=True)
            for ring, weight, heat, chosen in zip(
                (level.outlines - (self.record.bounds_px[:2] or 0)).tolist(),
                level.weights.tolist(),
                heats.tolist(),
                level.selected.tolist(),
                strict=True,
            )
        ]
        return {"type": "FeatureCollection", "features": features}

    def write(self, picture: str | os.PathLike[str]) -> None:
        """The figure, and the GeoJSON beside it. Only an earlier heatmap's is replaced, never an outline."""
        picture = Path(picture)
        if (detections := picture.with_suffix(".geojson")).is_file():
            with detections.open("rb") as file:
                if b'"measurements": {"attention"' not in file.read(2000):
                    raise FeatureStoreError(
                        f"{detections} is not a heatmap's, and would be replaced. Choose another -o."
                    )
        write_json(detections, self.geojson(), indent=None)
        save_figure(self.figure(), picture)

    def top_keys(self, count: int) -> list[tuple[float, int, int]]:
        """The patches of the finest level that the model weighed most."""
        level = self.levels[-1]
        return [(level.magnification, u, v) for u, v in level.uv[np.argsort(-level.weights)[:count]].tolist()]

    def overlay(self, side_px: int) -> np.ndarray:
        """The heat over the grey thumbnail.

        Finer patches replace coarser ones, so that colours can be read.
        """
        canvas = SlideCanvas(self.record, side_px, self._reach())
        picture, heat = canvas.greyed(), np.full(canvas.picture.shape[:2], np.nan)
        for level, heats in zip(self.levels, self.heat(), strict=True):
            canvas.paint(heat, level.xy, level.size_px, heats)
        seen = np.isfinite(heat)
        colours = _COLOURS(_scaled([heat[seen]])[0], bytes=True)[:, :3]
        picture[seen] = _OPACITY * colours + (1 - _OPACITY) * picture[seen]
        return picture

    def _reach(self) -> tuple[float, float]:
        right, bottom = np.concatenate([level.xy + level.size_px for level in self.levels]).max(0).tolist()
        return right, bottom

    def figure(self) -> Figure:
        """The slide beside its heat and, for a top-down model, each level's patches and choices below."""
        ends = self._reach()
        width, height = self.record.width_px or ends[0], self.record.height_px or ends[1]
        aspect, count = float(np.clip(height / width, 0.3, 1.3)), len(self.levels)
        rows = [5.4 * aspect, 11.6 / max(count, 3) * aspect][: 1 + (count > 1)]
        figure = Figure((12, sum(rows) + 0.45 * len(rows) + 0.35), layout="constrained")
        figure.suptitle(literal(self.caption))
        grid = figure.add_gridspec(len(rows), 1, height_ratios=rows)
        slide, overlay = map(figure.add_subplot, _columns(grid[0], 2))
        self._backdrop(slide, "Slide", width, height, grey=False)
        self._backdrop(
            overlay, "Attention" if count == 1 else "Importance, summed over levels", width, height
        )
        left, top, right, bottom = self.record.bounds_px or (0, 0, width, height)
        overlay.imshow(self.overlay(1024), extent=(left, right, bottom, top), aspect=1 / self.record.aspect)
        bar = figure.colorbar(ScalarMappable(cmap=_COLOURS), ax=overlay, shrink=0.6, ticks=[0, 1])
        bar.set_ticklabels(["low", "high"])
        if count > 1:
            for axes, level in zip(
                map(figure.add_subplot, _columns(grid[1], count)), self.levels, strict=True
            ):
                kept = f", {level.selected.sum()} kept" if level.selected.any() else ""
                self._backdrop(axes, f"{level.magnification:g}×: {len(level.uv)} seen{kept}", width, height)
                colours = _COLOURS(_scaled([level.weights])[0], alpha=_OPACITY)
                axes.add_collection(PolyCollection(list(level.outlines), facecolors=colours))
                chosen = list(level.outlines[level.selected])
                axes.add_collection(
                    PolyCollection(chosen, facecolors="none", edgecolors="black", linewidths=0.7)
                )
        return figure

    def _backdrop(self, axes: Axes, title: str, width: float, height: float, grey: bool = True) -> None:
        left, top, right, bottom = self.record.bounds_px or (0, 0, width, height)
        if self.record.thumbnail:
            picture = PIL.Image.open(io.BytesIO(self.record.thumbnail), formats=["JPEG"])
            axes.imshow(
                picture.convert("L").convert("RGB") if grey else picture, extent=(left, right, bottom, top)
            )
        elif not grey:
            axes.text(0.5, 0.5, "Imported features have no thumbnail", ha="center", transform=axes.transAxes)
        axes.set(xlim=(left, right), ylim=(bottom, top), xticks=[], yticks=[], aspect=1 / self.record.aspect)
        axes.set_title(title, fontsize=10)
        axes.spines[:].set_color("lightgrey")


def slide_attention(
    run: Predictor | str | os.PathLike[str],
    store: Store,
    slide: str,
    fold: int | None = None,
    device: str = "auto",
    max_patches: int | None = None,
) -> SlideAttention:
    """Where a run's model looked on one slide. The result has `figure()`, `geojson()` and `write(path)`.

    By default it uses the fold that held the slide out, or else all folds.
    """
    run = run if isinstance(run, Predictor) else open_model(run)
    store = run.as_trained(store)
    stored_levels = store.magnifications(slide)
    if not set(run.settings.magnifications) & set(stored_levels):
        store.keys(slide, run.settings.magnifications[0])  # Raises, listing the levels that the slide has.
    held_out_by = []
    if isinstance(run, Run) and run.knows(record := store.record(slide)):
        owner = run.case_of_slide[record.slide].id
        held_out_by = [number for number, each in enumerate(run.settings.folds) if owner in each.test]
    fold = next(iter(held_out_by), None) if fold is None else fold
    attention = attention_of(Ensemble(run, fold, device, max_patches), store, store.record(slide))
    called = run.task.describe_scores(attention.scores)
    models = "all folds" if fold is None else f"fold {fold}"
    if fold in held_out_by:
        models += ", held out"
    caption = f"{slide}: {run.settings.model} predicts {called}; {models}"
    return replace(attention, caption=caption)


def attention_of(ensemble: Ensemble, store: Store, record: SlideRecord) -> SlideAttention:
    slide = record.slide
    if store.records[slide].base_footprint_px is None:
        raise UnplacedError(
            f"The set {store.name!r} does not place {slide}'s patches in the slide's pixels. Import "
            "files that have coordinates; STAMP's and PATHS's also need --mpp."
        )
    outputs = ensemble.outputs(store, [slide], with_attention=True)
    if not outputs[0].attention:
        raise UnplacedError("The model returns no attention, so there is nothing to draw.")
    return SlideAttention(record, ensemble.scores(outputs), _mean_attention(store, slide, outputs))


def _mean_attention(store: Store, slide: str, outputs: list[Output]) -> list[LevelAttention]:
    """Over the patches that any fold saw."""
    by_level = defaultdict(list)
    for seen in (seen for output in outputs for seen in output.attention if len(seen.bags)):
        by_level[seen.bags.magnification].append(seen)
    levels = []
    for level, every in sorted(by_level.items()):
        keys = np.concatenate([seen.bags.uv.cpu().numpy() for seen in every])
        uv, rows = np.unique(keys, axis=0, return_inverse=True)
        weights = np.bincount(rows, np.concatenate([seen.weights.float().cpu().numpy() for seen in every]))
        chosen, start = np.zeros(len(uv), bool), 0
        for seen in every:
            if seen.selected is not None:
                chosen[rows[start + seen.selected.cpu().numpy()]] = True
            start += len(seen.bags)
        order = np.argsort(z_order(uv))
        size_px = np.rint(store.extent_px(slide, level)).astype(int)
        xy = store.corners_px(slide, level, uv[order])
        levels.append(
            LevelAttention(level, uv[order], xy, size_px, weights[order] / len(outputs), chosen[order])
        )
    return levels


def _columns(row: SubplotSpec, count: int) -> list[SubplotSpec]:
    grid = row.subgridspec(1, count)
    return [grid[column] for column in range(count)]


def _scaled(parts: list[np.ndarray]) -> list[np.ndarray]:
    values = np.concatenate(parts)
    low, high = values.min(), np.quantile(values, _TOP_QUANTILE)
    span = (high if high > low else values.max()) - low
    return [((part - low) / span).clip(0, 1) if span else np.full(len(part), 0.5) for part in parts]
