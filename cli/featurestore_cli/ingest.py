"""Commands that embed slides."""

import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import featurestore
from featurestore import ingest as ingesting

from .option_groups import with_options
from .options import (
    DEFAULT_STORE,
    JsonOption,
    StoreOption,
)
from .output import counted, format_bytes, print_json, print_rows

if TYPE_CHECKING:
    from featurestore.ingest import Estimate


@with_options(options=ingesting.IngestOptions)
def ingest(
    paths: Annotated[
        list[Path] | None,
        Argument(metavar="PATH", help="Slide files, or folders to search. Default: the slide table's files."),
    ] = None,
    store: StoreOption = DEFAULT_STORE,
    *,
    options: ingesting.IngestOptions,
    dry_run: Annotated[bool, Option("--dry-run", help="Only estimate patches and disk space.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Tile and embed slides into the store. Run it again to resume."""
    if dry_run:
        estimate = ingesting.estimate(ingesting.plan_ingest(paths or [], store, options=options))
        print_json(asdict(estimate)) if as_json else _print_estimate(estimate)
        return
    try:
        results = ingesting.ingest(paths or [], store, options=options)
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
        if len(results) > 1:
            print(f"{result.feature_set}: ", end="")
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
