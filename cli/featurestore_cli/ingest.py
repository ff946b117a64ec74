"""Commands that change a store."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import featurestore

from .options import (
    DEFAULT_STORE,
    DeviceOption,
    ForceMppOption,
    JsonOption,
    MppOption,
    SetOption,
    StoreOption,
    WeightsOption,
    parse_numbers,
)
from .output import counted, print_json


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
    workers: Annotated[int | None, Option(help="Default: one a GPU, or one for every 8 cores.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Tile and embed slides into the store. Run it again to resume."""
    from featurestore.ingest import ingest as run_ingest

    try:
        result = run_ingest(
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
            device=device,
            workers=workers,
        )
    except KeyboardInterrupt:
        print("Stopped. Finished slides are stored, and the same command resumes.", file=sys.stderr)
        raise
    report_result(result, "Embedded", as_json)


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
    for slide, levels in sorted(result.absent_magnifications.items()):
        print(f"note    {slide}: scanned too coarsely for {featurestore.format_levels(levels)}.")
    for slide in sorted(result.empty):
        print(f"empty   {slide}: no tissue was found.")
    for slide, reason in sorted(result.failed.items()):
        print(f"failed  {slide}: {reason}")


def remove(
    slides: Annotated[list[str], Argument(metavar="SLIDE...", help="Slide ids.")],
    store: StoreOption = DEFAULT_STORE,
    feature_set: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Take slides out of a feature set."""
    opened = featurestore.open_store(store, feature_set)
    featurestore.remove_slides(opened, slides)
    if as_json:
        print_json({"feature_set": opened.name, "removed": slides})
    else:
        print(f"Removed {counted(len(set(slides)), 'slide')} from {opened.name}.")
