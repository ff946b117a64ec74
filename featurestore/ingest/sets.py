"""Which sets an ingest fills, with which encoders and under which recipes."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.errors import FeatureStoreError, NotFoundError, UsageError
from ..core.grid import DEFAULT_MAGNIFICATIONS, base_magnification, format_levels
from ..core.recipe import Recipe
from ..core.schema import ENCODER_SOURCE_KEY
from ..embed.embedder import make_recipe
from ..encoders.custom import CustomEncoder as CustomEncoder
from ..encoders.resolve import ResolvedEncoder, is_import_path, resolve_encoder
from ..store.locations import Root
from ..store.snapshot import Snapshot
from ..store.tables import check_set_name, default_set_name, has_table, metadata_of
from .options import IngestOptions

DEFAULT_ENCODER = "resnet50"
# One reading of a slide feeds every set of a command, so they must agree on these.
_SHARED_FIELDS = ("patch_size_px", "icc", "views")


@dataclass(frozen=True)
class SetPlan:
    """`source` is JSON that finds a local encoder again. `existing` is the set as it is, if there is one."""

    encoder: ResolvedEncoder
    recipe: Recipe
    source: str
    existing: Snapshot | None


def plan_sets(root: Root, options: IngestOptions) -> tuple[dict[str, SetPlan], tuple[float, ...]]:
    """The sets by name, and the levels to embed. Whatever is None comes from the set, if that exists."""
    encoders, files, names = _listed(options.encoder), _listed(options.weights), _listed(options.name)
    count = len(encoders) or len(names) or 1
    if any(len(each) not in (0, count) for each in (files, names)):
        raise UsageError(
            'Give --weights and --name once for each --encoder, or not at all. --weights "" downloads.'
        )
    found: dict[str, tuple[ResolvedEncoder, str, Snapshot | None]] = {}
    for number in range(count):
        own, file, key = (each[number] if each else None for each in (encoders, files, names))
        existing = _existing(root, key) if key else None
        if own is None and existing:
            resolved, source = _encoder_of(existing, file), ""
        else:
            resolved = resolve_encoder(DEFAULT_ENCODER if own is None else own, Path(file) if file else None)
            source = _source_of(own, file)
        if not key:
            existing = _existing(root, key := default_set_name(resolved.name))
        if key in found:
            raise UsageError(f"Two encoders would fill the set {key!r}. Give each a --name.")
        found[key] = resolved, source, existing

    stored = [existing for *_, existing in found.values() if existing]
    levels = tuple(sorted(set(options.magnifications or _usual_levels(stored))))
    settings = {field: getattr(options, field) for field in (*_SHARED_FIELDS, "dtype")}
    given = {field: value for field, value in settings.items() if value is not None}
    sets = {}
    for key, (resolved, source, existing) in found.items():
        kept = {field: getattr(existing.recipe, field) for field in settings} if existing else {}
        kept = {field: value for field, value in kept.items() if value is not None}
        sets[key] = SetPlan(resolved, make_recipe(resolved, levels, **kept | given), source, existing)
        if existing:
            _require_fit(existing, sets[key].recipe, levels)
    for field in _SHARED_FIELDS:
        if len({getattr(each.recipe, field) for each in sets.values()}) > 1:
            raise UsageError(f"The sets {', '.join(sets)} differ in {field}. Fill each by its own command.")
    return sets, levels


def _listed(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is None else [value]


def _existing(root: Root, name: str) -> Snapshot | None:
    check_set_name(name)
    return Snapshot(root, name) if has_table(root, name) else None


def _usual_levels(stored: Sequence[Snapshot]) -> Sequence[float]:
    usual_base = base_magnification(DEFAULT_MAGNIFICATIONS)
    if stored and (base := stored[0].recipe.base_magnification) not in (None, usual_base):
        return list(stored[0].patch_counts()) or [base]
    return DEFAULT_MAGNIFICATIONS


def _require_fit(existing: Snapshot, recipe: Recipe, levels: Sequence[float]) -> None:
    owner, base = f"The set {existing.name!r} in {existing.location}", existing.recipe.base_magnification
    if base and existing.recipe.weights_sha256 and base != recipe.base_magnification:
        raise FeatureStoreError(
            f"{owner} has levels that are powers of two from {base:g}×, unlike {format_levels(levels)}. "
            "Start another set with --name."
        )
    existing.recipe.require_same(recipe, owner, "Leave that option out, or start another set with --name.")


def _source_of(encoder: Any, weights: Any) -> str:
    is_folder = isinstance(encoder, str | Path) and Path(encoder, "config.json").is_file()
    places = {"folder": encoder if is_folder else None, "weights": weights}
    return json.dumps({what: str(Path(place).resolve()) for what, place in places.items() if place})


def _encoder_of(existing: Snapshot, weights: Any) -> ResolvedEncoder:
    """The encoder that made a set. Its weights are data, and their hash is checked; code is never sought."""
    recipe, source = existing.recipe, json.loads(metadata_of(existing.table, ENCODER_SOURCE_KEY) or "{}")
    if not recipe.encoder or not recipe.weights_sha256:
        raise FeatureStoreError(
            f"The set {existing.name!r} was imported, so slides cannot be embedded into it. Use `fs import`, "
            "or start another set with --name."
        )
    where, file = source.get("folder", recipe.encoder), weights or source.get("weights")
    problem = NotFoundError(
        f"The set {existing.name!r} was made with the encoder {recipe.encoder!r}, which cannot be found by "
        "that name. Give --encoder, and any --weights, as at its first ingest."
    )
    if is_import_path(where):
        raise problem
    try:
        return resolve_encoder(where, Path(file) if file else None)
    except NotFoundError as error:
        raise problem from error
