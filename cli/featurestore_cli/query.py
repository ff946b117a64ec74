"""Commands that read a store."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import featurestore
from featurestore import UsageError

from .option_groups import with_options
from .options import DEFAULT_STORE, JsonOption, SetOption, StoreOption
from .output import counted, print_json, print_table

if TYPE_CHECKING:
    import pyarrow as pa

_PREVIEW_VALUES = 4
_IMAGES_PER_READ = 256
_MEASURES = ("tissue", "ink", "sharpness")


def status(
    store: StoreOption = DEFAULT_STORE,
    feature_set: SetOption = None,
    slides: Annotated[bool, Option("--slides", help="List every slide.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show what the store holds, and which slides failed."""
    names = [feature_set] if feature_set else featurestore.list_sets(store)
    reports = [_report(featurestore.open_store(store, name)) for name in names]
    if as_json:
        print_json(reports)
        return
    for number, report in enumerate(reports):
        recipe = featurestore.Recipe.from_dict(report["recipe"])
        if number:
            print()
        print(f"Set {report['feature_set']}, version {report['version']}")
        states = ", ".join(f"{count} {state}" for state, count in report["counts"].items())
        levels = [f"{n:,} at {featurestore.format_levels([float(m)])}" for m, n in report["patches"].items()]
        print_table(
            [("Encoder", recipe.describe()), ("Slides", states), ("Patches", ", ".join(levels) or "none")]
        )
        listed = [row for row in report["slides"] if slides or row["status"] != "done" or row["excluded"]]
        if listed:
            print()
            print_table(
                [(row["slide"], row["status"], row["reason"] or _describe(row)) for row in listed],
                ("slide", "status", "detail"),
            )


def _report(store: "featurestore.Store") -> dict[str, Any]:
    states = Counter(record.status for record in store.records.values())
    return {
        "feature_set": store.name,
        "version": store.version,
        "recipe": asdict(store.recipe),
        "counts": {state: states[state] for state in ("done", "empty", "failed")},
        "patches": {f"{level:g}": count for level, count in store.patch_counts().items()},
        "slides": store.slides().to_pylist(),
    }


def _describe(row: dict[str, Any]) -> str:
    parts = [counted(sum(row["patches"]), "patch", "patches")]
    if row["mpp"]:
        parts.append(f"{row['mpp']:.4g} µm/px ({row['mpp_source']})")
    if row["lost_patches"]:
        parts.append(f"{len(row['lost_patches'])} lost to damaged tiles")
    if row["patient"]:
        parts.append(f"patient {row['patient']}")
    if row["excluded"]:
        parts.append(f"left out of training: {row['excluded']}")
    return ", ".join(parts)


@with_options(patch_filter=featurestore.PatchFilter)
def query(
    slide: Annotated[
        str, Argument(metavar="SLIDE", help="The slide's id: its file name less the extension.")
    ],
    store: StoreOption = DEFAULT_STORE,
    feature_set: SetOption = None,
    magnifications: Annotated[
        str | None,
        Option("--magnification", "--magnifications", "-m", metavar="M,M...", help="Default: all."),
    ] = None,
    region: Annotated[
        str | None, Option(metavar="X,Y,W,H", help="Only patches that overlap this box of level-0 pixels.")
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="Write all rows to a .parquet or .npz file."),
    ] = None,
    images: Annotated[
        Path | None, Option(metavar="DIR", help="Write each patch as a PNG file, from the slide's file.")
    ] = None,
    *,
    patch_filter: featurestore.PatchFilter,
    limit: Annotated[int | None, Option(min=0, help="Rows to print. Default: 10, or all as JSON.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Print or save one slide's patches and features."""
    if output and output.suffix not in (".parquet", ".npz"):
        raise UsageError(f"--output must end in .parquet or .npz, unlike {output}.")
    levels = featurestore.as_numbers(magnifications, "--magnification", "10,20") if magnifications else None
    box = featurestore.as_numbers(region, "--region", "0,0,4096,4096", count=4) if region else None
    opened = featurestore.open_store(store, feature_set).filtered(**vars(patch_filter))
    slide = opened.slide_named(slide)
    rows = opened.read_table(slide, levels, (box[0], box[1], box[2], box[3]) if box else None)
    patches = counted(len(rows), "patch", "patches")
    if output:
        _save(rows, output)
    if images:
        _save_images(opened, rows, images)
    if output or images:
        if as_json:
            print_json({"output": output, "images": images, "patches": len(rows)})
        else:
            print(f"Wrote {patches} to {' and '.join(str(place) for place in (output, images) if place)}.")
    elif as_json:
        print_json(rows.slice(0, limit).to_pylist())
    else:
        shown = rows.slice(0, 10 if limit is None else limit).to_pylist()
        print_table(map(_preview, shown), rows.column_names[1:])
        print(f"{len(shown)} of {patches} of {slide}, each with {opened.recipe.width} features.")


def _preview(row: dict[str, Any]) -> list[object]:
    values = " ".join(f"{value:.3f}" for value in row["feature"][:_PREVIEW_VALUES])
    return [
        f"{row['magnification']:g}",
        *(row[name] for name in "uvxy"),
        *(None if row[name] is None else f"{row[name]:.2f}" for name in _MEASURES),
        f"{values} ...",
    ]


def _save(rows: "pa.Table", path: Path) -> None:
    import numpy as np
    import pyarrow.parquet as pq

    with featurestore.written_whole(path, makes_folder=False) as partial, partial.open("wb") as file:
        if path.suffix == ".parquet":
            pq.write_table(rows, file, use_dictionary=["slide"])
            return
        np.savez(
            file,
            features=featurestore.feature_matrix(rows),
            magnification=rows["magnification"],
            uv=np.column_stack([rows["u"], rows["v"]]),
            xy=np.column_stack([rows["x"].fill_null(-1), rows["y"].fill_null(-1)]),
            **{name: rows[name] for name in _MEASURES},
        )


def _save_images(store: "featurestore.Store", rows: "pa.Table", folder: Path) -> None:
    import PIL.Image

    with featurestore.progress_bar("Writing pictures", len(rows)) as bar:
        for start in range(0, len(rows), _IMAGES_PER_READ):
            keys = rows.select(["slide", "magnification", "u", "v"]).slice(start, _IMAGES_PER_READ)
            for key, image in zip(keys.to_pylist(), store.images(keys), strict=True):
                path = folder / "{slide}_{magnification:g}x_{u}_{v}.png".format(**key)
                with featurestore.written_whole(path) as partial:
                    PIL.Image.fromarray(image).save(partial, "PNG", compress_level=1)
                bar.update()
