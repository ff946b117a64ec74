"""Commands that embed slides."""

import re
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import featurestore

from .options import (
    DEFAULT_STORE,
    DeviceOption,
    ForceMppOption,
    JsonOption,
    MppOption,
    StoreOption,
    parse_numbers,
)
from .output import counted, format_bytes, print_json, print_rows

if TYPE_CHECKING:
    from featurestore.ingest import Estimate


def ingest(
    paths: Annotated[
        list[Path] | None,
        Argument(metavar="PATH", help="Slide files, or folders to search. Default: the slide table's files."),
    ] = None,
    store: StoreOption = DEFAULT_STORE,
    encoder: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="See `fs encoders`. Repeat it to fill several sets from one read. Default: the "
            "set's, or resnet50.",
        ),
    ] = None,
    weights: Annotated[
        list[str] | None,
        Option(metavar="FILE", help="The encoder's weights, instead of a download. One for each."),
    ] = None,
    magnifications: Annotated[
        str | None, Option(metavar="M,M...", help="Levels, powers of two apart. Default: 0.625 to 20.")
    ] = None,
    name: Annotated[
        list[str] | None,
        Option("--name", "--set", metavar="SET", help="The set's name. Default: the encoder's."),
    ] = None,
    mpp: MppOption = None,
    force_mpp: ForceMppOption = False,
    slide_table: Annotated[
        Path | None,
        Option(metavar="FILE", help="A table of file, and any of slide, patient, mpp, mask and region."),
    ] = None,
    masks: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="GeoJSON, ASAP XML or images, named as the slides, to replace the tissue found; or none.",
        ),
    ] = None,
    regions: Annotated[
        Path | None, Option(metavar="DIR", help="The same, to limit the tissue found.")
    ] = None,
    views: Annotated[int | None, Option(help="Also store this many augmented views of each patch.")] = None,
    icc: Annotated[
        bool | None, Option("--icc", help="Convert colours to sRGB by each slide's ICC profile.")
    ] = None,
    patch_size: Annotated[int | None, Option(help="Pixels a side. Default: the set's, or 256.")] = None,
    dtype: Annotated[
        str | None, Option(metavar="float16|float32", help="Of features. Default: the set's, or float16.")
    ] = None,
    device: DeviceOption = "auto",
    workers: Annotated[
        int | None, Option(help="On each node. Default: one a GPU, or one for every 8 cores.")
    ] = None,
    manifest: Annotated[
        Path | None, Option(metavar="FILE", help="A GDC manifest, to catch missing and damaged downloads.")
    ] = None,
    shard: Annotated[
        str | None, Option(metavar="I/N", help="Do one of N shares, beside other jobs on the same set.")
    ] = None,
    address: Annotated[str | None, Option(metavar="HOST:PORT|auto", help="Join this Ray cluster.")] = None,
    timeout: Annotated[float, Option(help="Seconds without progress before a worker is restarted.")] = 600,
    dry_run: Annotated[bool, Option("--dry-run", help="Only estimate patches and disk space.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Tile and embed slides into the store. Run it again to resume."""
    from featurestore import ingest as ingesting

    share = re.fullmatch(r"(\d+)/(\d+)", shard or "")
    if shard is not None and not share:
        raise featurestore.UsageError(f"--shard takes I/N, as in 3/8, not {shard!r}.")
    options: dict[str, Any] = {
        "encoder": encoder,
        "weights": weights,
        "magnifications": None
        if magnifications is None
        else parse_numbers(magnifications, "--magnifications", "5,10,20"),
        "name": name,
        "mpp": mpp,
        "force_mpp": force_mpp,
        "slide_table": slide_table,
        "masks": masks,
        "regions": regions,
        "views": views,
        "icc": icc,
        "patch_size_px": patch_size,
        "dtype": dtype,
        "manifest": manifest,
        "shard": (int(share[1]), int(share[2])) if share else None,
    }
    if dry_run:
        estimate = ingesting.estimate(ingesting.plan_ingest(paths or [], store, **options))
        print_json(asdict(estimate)) if as_json else _print_estimate(estimate)
        return
    try:
        results = ingesting.ingest(
            paths or [], store, device=device, workers=workers, address=address, timeout_s=timeout, **options
        )
    except KeyboardInterrupt:
        print("Stopped. Finished slides are stored, and the same command resumes.", file=sys.stderr)
        raise
    report_results(results if isinstance(results, list) else [results], "Embedded", as_json)


def encoders(as_json: JsonOption = False) -> None:
    """List the preset encoders."""
    from featurestore import PRESETS

    rows = [
        [name, spec.width, spec.scale, spec.licence, spec.gated, spec.hub_id or "a file, with --weights"]
        for name, spec in PRESETS.items()
    ]
    print_rows(rows, ["encoder", "width", "scale", "licence", "gated", "weights"], as_json)
    if not as_json:
        print("\n--encoder also takes a timm name, hf-hub:OWNER/NAME, a model's folder, or FILE.py:FUNCTION.")


def _print_estimate(estimate: "Estimate") -> None:
    free = "" if estimate.free_bytes is None else f", of {format_bytes(estimate.free_bytes)} free"
    patches, size = counted(estimate.patches, "patch", "patches"), format_bytes(estimate.size_bytes)
    print(f"About {patches} and {size}{free}, judging by {estimate.sampled} of {estimate.slides} slides.")
    for slide, reason in sorted(estimate.failed.items()):
        print(f"would fail  {slide}: {reason}")


def report_results(results: Sequence["featurestore.IngestResult"], verb: str, as_json: bool) -> None:
    if as_json:
        print_json(asdict(results[0]) if len(results) == 1 else list(map(asdict, results)))
    for result in () if as_json else results:
        print(f"{result.feature_set}: " * (len(results) > 1), end="")
        _print_summary(result, verb)
    if any(result.failed for result in results):
        raise typer.Exit(1)


def _print_summary(result: "featurestore.IngestResult", verb: str) -> None:
    print(
        f"{len(result.done)} done, {len(result.unchanged)} unchanged, {len(result.empty)} empty, "
        f"{len(result.failed)} failed. {verb} {counted(result.patches, 'patch', 'patches')} "
        f"in {result.seconds:.1f} s."
    )
    if result.patches and (stages := sorted(result.stage_seconds.items(), key=lambda stage: -stage[1])):
        print(f"The limit was {stages[0][0]}. Busy: {', '.join(f'{n} {s:.1f} s' for n, s in stages)}.")
    for slide, levels in sorted(result.absent_magnifications.items()):
        print(f"note    {slide}: scanned too coarsely for {featurestore.format_levels(levels)}.")
    for slide, count in sorted(result.lost_patches.items()):
        print(f"note    {slide}: damaged tiles cost {counted(count, 'patch', 'patches')}.")
    for slide in sorted(result.empty):
        print(f"empty   {slide}: no tissue was found.")
    for slide, reason in sorted(result.failed.items()):
        print(f"failed  {slide}: {reason}")
