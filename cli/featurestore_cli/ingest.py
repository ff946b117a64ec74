"""Commands that change a store."""

import re
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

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
    WeightsOption,
    parse_numbers,
)
from .output import counted, format_bytes, print_json

if TYPE_CHECKING:
    from featurestore.ingest import Estimate


def ingest(
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Slide files, or folders to search.")],
    store: StoreOption = DEFAULT_STORE,
    encoder: Annotated[
        str, Option(metavar="NAME", help="resnet50, uni, a timm name, hf-hub:OWNER/NAME, or a model folder.")
    ] = "resnet50",
    weights: WeightsOption = None,
    magnifications: Annotated[
        str, Option(metavar="M,M...", help="Levels, powers of two apart.")
    ] = "0.625,1.25,2.5,5,10,20",
    name: Annotated[
        str | None, Option("--name", "--set", metavar="SET", help="The set's name. Default: the encoder's.")
    ] = None,
    mpp: MppOption = None,
    force_mpp: ForceMppOption = False,
    patch_size: Annotated[int, Option(help="Pixels a side.")] = 256,
    dtype: Annotated[str, Option(metavar="float16|float32", help="How features are stored.")] = "float16",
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
    from featurestore.ingest import plan_ingest

    share = re.fullmatch(r"(\d+)/(\d+)", shard or "")
    if shard is not None and not share:
        raise featurestore.UsageError(f"--shard takes I/N, as in 3/8, not {shard!r}.")
    plan = plan_ingest(
        paths,
        store,
        encoder=encoder,
        weights=weights,
        magnifications=parse_numbers(magnifications, "--magnifications", "5,10,20"),
        name=name,
        mpp=mpp,
        force_mpp=force_mpp,
        patch_size_px=patch_size,
        dtype=dtype,
        manifest=manifest,
        shard=(int(share[1]), int(share[2])) if share else None,
    )
    if dry_run:
        print_json(asdict(plan.estimate())) if as_json else _print_estimate(plan.estimate())
        return
    try:
        result = plan.run(device=device, workers=workers, address=address, timeout_s=timeout)
    except KeyboardInterrupt:
        print("Stopped. Finished slides are stored, and the same command resumes.", file=sys.stderr)
        raise
    report_result(result, "Embedded", as_json)


def _print_estimate(estimate: "Estimate") -> None:
    free = "" if estimate.free_bytes is None else f", of {format_bytes(estimate.free_bytes)} free"
    patches, size = counted(estimate.patches, "patch", "patches"), format_bytes(estimate.size_bytes)
    print(f"About {patches} and {size}{free}, judging by {estimate.sampled} of {estimate.slides} slides.")
    for slide, reason in sorted(estimate.failed.items()):
        print(f"would fail  {slide}: {reason}")


def report_result(result: "featurestore.IngestResult", verb: str, as_json: bool) -> None:
    print_json(asdict(result)) if as_json else _print_summary(result, verb)
    if result.failed:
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
    for slide in sorted(result.empty):
        print(f"empty   {slide}: no tissue was found.")
    for slide, reason in sorted(result.failed.items()):
        print(f"failed  {slide}: {reason}")
