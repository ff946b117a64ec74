"""Commands that move features between the store and other tools' files."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import featurestore

from .ingest import report_results
from .options import DEFAULT_STORE, JsonOption, SetOption, StoreOption
from .output import counted, print_json


def import_(
    folder: Annotated[Path, Argument(metavar="DIR", help="The other tool's output.")],
    file_format: Annotated[
        str, Option("--format", metavar="trident|clam|stamp|paths", help="clam also reads bare .pt files.")
    ],
    store: StoreOption = DEFAULT_STORE,
    name: Annotated[
        str | None,
        Option(
            "--name", "--set", metavar="SET", help="The set's name. Default: the encoder's, or the format's."
        ),
    ] = None,
    encoder: Annotated[
        str | None, Option(metavar="NAME", help="The encoder, where the files do not say.")
    ] = None,
    magnification: Annotated[float | None, Option(help="Of the patches, for clam.")] = None,
    patch_size: Annotated[int | None, Option(min=1, help="Pixels a side, for clam and paths.")] = None,
    mpp: Annotated[
        float | None, Option(help="The scans' µm per pixel, which gives stamp and paths their x and y.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Bring in features made by TRIDENT, CLAM, STAMP or PATHS. Run it again to resume."""
    from featurestore.interop import import_features

    result = import_features(
        folder,
        file_format.lower(),
        store,
        name=name,
        encoder=encoder,
        magnification=magnification,
        patch_size_px=patch_size,
        mpp=mpp,
    )
    report_results([result], "Imported", as_json)


def export(
    folder: Annotated[Path, Argument(metavar="DIR", help="A new or empty folder.")],
    file_format: Annotated[
        str,
        Option(
            "--format",
            metavar="FORMAT",
            help="trident, clam, stamp, paths, parquet, or store for a smaller store.",
        ),
    ],
    store: StoreOption = DEFAULT_STORE,
    feature_set: SetOption = None,
    slides: Annotated[
        list[str] | None, Option("--slide", metavar="SLIDE", help="Only this slide. Repeatable.")
    ] = None,
    magnifications: Annotated[
        str | None,
        Option(
            "--magnifications",
            "--magnification",
            metavar="M,M...",
            help="Default: all, or 20× for clam and stamp.",
        ),
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Write into a folder that is not empty.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Write another tool's files, Parquet, or a smaller store."""
    from featurestore.interop import export_features

    written = export_features(
        featurestore.open_store(store, feature_set),
        folder,
        file_format.lower(),
        slides=slides or None,
        magnifications=featurestore.as_numbers(magnifications, "--magnifications", "10,20")
        if magnifications
        else None,
        overwrite=overwrite,
    )
    if as_json:
        print_json(written)
    else:
        levels = featurestore.format_levels(sorted({level for own in written.values() for level in own}))
        print(f"Wrote {counted(len(written), 'slide')} at {levels} to {folder}.")
