"""What an ingest has to do, found without starting workers or loading a model."""

import os
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..core.errors import NotFoundError, UsageError
from ..core.grid import DEFAULT_MAGNIFICATIONS, base_magnification, format_levels
from ..core.identity import loose_id, slide_id
from ..core.recipe import Recipe
from ..embed.embedder import make_recipe
from ..encoders.resolve import ResolvedEncoder, resolve_encoder
from ..maintenance.repair import recover_emptied_manifests
from ..slides.discover import SlideFile, discover
from ..slides.manifest import read_manifest
from ..slides.scale import ScaleOption
from ..slides.slide_table import SlideTable
from ..store.locations import Location, Root, store_root
from ..store.tables import check_set_name, default_set_name
from ..store.writing import open_existing
from ..system.progress import describe_skipped
from ..tissue.user_masks import MASK_EXTENSIONS, UserMasks
from .jobs import Job, in_shard, missing_files


@dataclass(frozen=True)
class SetPlan:
    """`unchanged` slides need nothing in this set."""

    encoder: ResolvedEncoder
    recipe: Recipe
    unchanged: list[str]


@dataclass(frozen=True)
class IngestPlan:
    root: Root
    sets: dict[str, SetPlan]
    jobs: list[Job]
    verbose: bool
    began: float

    def say(self, line: str) -> None:
        if self.verbose:
            tqdm.write(line, file=sys.stderr)


def plan_ingest(
    paths: Location | Iterable[Location],
    store: Location = "fs-store",
    *,
    encoder: Any = "resnet50",
    weights: Location | Sequence[Location | None] | None = None,
    magnifications: Iterable[float] = DEFAULT_MAGNIFICATIONS,
    name: str | Sequence[str] | None = None,
    mpp: float | None = None,
    force_mpp: bool = False,
    slide_table: Location | None = None,
    masks: Location | None = None,
    regions: Location | None = None,
    patch_size_px: int = 256,
    dtype: str = "float16",
    icc: bool = False,
    views: int = 0,
    manifest: Location | None = None,
    shard: tuple[int, int] | None = None,
    verbose: bool = True,
) -> IngestPlan:
    """Find what the sets lack of these slides and levels. The options are those of `fs ingest`."""
    began, levels = time.monotonic(), tuple(sorted(set(map(float, magnifications))))
    base_magnification(levels)
    scale, root = ScaleOption(mpp, force_mpp), store_root(store)
    expected = read_manifest(Path(manifest)) if manifest else {}
    table = SlideTable(Path(slide_table) if slide_table else None)
    drawn = {
        kind: _mask_files(Path(where)) for kind, where in (("mask", masks), ("region", regions)) if where
    }
    if not (sought := list([paths] if isinstance(paths, str | os.PathLike) else paths) or table.files()):
        raise UsageError("Give slide files or folders, or a --slide-table with a column of files.")
    mask_files = [path for files in drawn.values() for same in files.values() for path in same]
    found = discover(sought, table, mpp is not None, mask_files)
    encoders = _resolve_encoders(encoder, weights, name)
    recipes = {
        key: make_recipe(each, levels, patch_size_px, dtype, icc, views) for key, each in encoders.items()
    }
    records = {}
    for key, recipe in recipes.items():
        recover_emptied_manifests(root, key)
        records[key] = existing.records if (existing := open_existing(root, key, recipe)) else {}

    def job_for(file: SlideFile) -> Job:
        own = UserMasks(
            **{
                kind: getattr(file.row, kind) or _mask_of(file, drawn.get(kind, {}))
                for kind in ("mask", "region")
            }
        )
        stored = {key: held.get(file.slide) for key, held in records.items()}
        own_scale = ScaleOption(file.row.mpp, force=True) if file.row.mpp else scale
        return Job(
            file, levels, stored, own_scale, own, own.fingerprint(), expected.get(slide_id(file.path.name))
        )

    files = in_shard(found.files + missing_files(found.files, expected, records.values()), shard)
    every_job = [job_for(file).narrowed() for file in files]
    sets = {
        key: SetPlan(encoders[key], recipe, [job.file.slide for job in every_job if key not in job.stored])
        for key, recipe in recipes.items()
    }
    plan = IngestPlan(root, sets, [job for job in every_job if job.stored], verbose, began)

    size_gb = sum(max(0, job.file.size_bytes) for job in plan.jobs) / 1e9
    share = f"{len(files)} in this shard, " if shard else ""
    lines = [f"Slides   {len(found.files)} found, {share}{len(plan.jobs)} to do ({size_gb:.2f} GB)"]
    lines += describe_skipped(found.skipped)
    for kind in drawn:
        count = sum(getattr(job.masks, kind) is not None for job in every_job)
        if not count and not shard:
            raise NotFoundError(
                f"No file in --{kind}s is named after a slide, as {files[0].slide}.geojson would be."
            )
        lines.append(
            f"{kind.title() + 's':<8} for {count} of {len(files)} slides; the others keep all the tissue "
            "found"
        )
    lines.append(f"Store    {root}")
    lines += [f"Set      {key}: {recipe.describe()}" for key, recipe in recipes.items()]
    plan.say("\n".join([*lines, f"Levels   {format_levels(levels)}, in patches of {patch_size_px} px"]))
    return plan


def _resolve_encoders(encoder: Any, weights: Any, name: Any) -> dict[str, ResolvedEncoder]:
    """By the name of their set."""
    encoders, files, names = (
        list(each) if isinstance(each, list | tuple) else [each] * (each is not None)
        for each in (encoder, weights, name)
    )
    if not encoders or any(len(each) not in (0, len(encoders)) for each in (files, names)):
        raise UsageError(
            'Give --weights and --name once for each --encoder, or not at all. --weights "" downloads.'
        )
    by_set: dict[str, ResolvedEncoder] = {}
    for number, each in enumerate(encoders):
        resolved = resolve_encoder(each, Path(files[number]) if files and files[number] else None)
        check_set_name(key := (names and names[number]) or default_set_name(resolved.name))
        if key in by_set:
            raise UsageError(f"Two encoders would fill the set {key!r}. Give each a --name.")
        by_set[key] = resolved
    return by_set


def _mask_files(where: Path) -> dict[str, list[Path]]:
    """By loose name, less the extension."""
    if not where.exists():
        raise NotFoundError(f"{where} does not exist.")
    by_name: dict[str, list[Path]] = {}
    for path in sorted(where.rglob("[!.]*")) if where.is_dir() else [where]:
        if path.suffix.lower() in MASK_EXTENSIONS:
            by_name.setdefault(loose_id(slide_id(path.stem).removesuffix("_mask")), []).append(
                path.absolute()
            )
    return by_name


def _mask_of(file: SlideFile, by_name: dict[str, list[Path]]) -> Path | None:
    names = dict.fromkeys(map(loose_id, (file.slide, slide_id(file.path.name))))
    found = [path for name in names for path in by_name.get(name, []) if path != file.path]
    if len(found) > 1:
        raise UsageError(f"Both {found[0]} and {found[1]} could be meant for {file.slide}. Keep one.")
    return found[0] if found else None
