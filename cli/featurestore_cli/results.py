"""Commands that use finished runs."""

import re
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import featurestore
import featurestore_trainers as trainers
from featurestore import UsageError

from .option_groups import with_options
from .options import (
    DeviceOption,
    EncoderOption,
    ForceMppOption,
    JsonOption,
    MaxPatchesOption,
    ModelOption,
    MppOption,
    RunStoreOption,
    SetOption,
    WeightsOption,
)
from .output import counted, format_table, print_json

if TYPE_CHECKING:
    from featurestore_trainers import Standing

RunArgument = Annotated[Path, Argument(metavar="RUN", help="A folder that `fs train` wrote, or its model/.")]


@with_options(omit=["group_by"], columns=trainers.LabelColumns)
def predict(
    run: RunArgument,
    output: Annotated[
        Path, Option("--output", "-o", metavar="CSV", help="Where to write one row a patient.")
    ],
    files: Annotated[
        list[Path] | None,
        Argument(metavar="SLIDE_FILE", help="Slide files or folders. Default: the store's slides."),
    ] = None,
    label_file: Annotated[
        Path | None,
        Option("--labels", metavar="FILE", help="Score against these, read as in training by default."),
    ] = None,
    *,
    columns: trainers.LabelColumns,
    fold: Annotated[int | None, Option(help="Use this fold's model instead of all.")] = None,
    shared_ids: Annotated[
        bool | None,
        Option(
            help="Whether equal ids here and in the run mean the same patients. Default: by the "
            "slides' contents."
        ),
    ] = None,
    max_patches: MaxPatchesOption = None,
    model: ModelOption = None,
    store: RunStoreOption = None,
    feature_set: SetOption = None,
    encoder: EncoderOption = None,
    weights: WeightsOption = None,
    mpp: MppOption = None,
    force_mpp: ForceMppOption = False,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Apply a run's folds to a store or to slide files."""
    if label_file is None and columns != trainers.LabelColumns():
        raise UsageError("Column options and --where need --labels.")
    if label_file and output.exists() and output.samefile(label_file):
        raise UsageError(f"--output would overwrite {label_file}.")
    output.parent.mkdir(parents=True, exist_ok=True)
    trained = trainers.open_model(run, model)
    result = trainers.predict(
        trained,
        files or trained.open_store(store, feature_set),
        label_file,
        columns,
        fold=fold,
        shares_ids=shared_ids,
        max_patches=max_patches,
        device=device,
        encoder=encoder,
        weights=weights,
        mpp=mpp,
        force_mpp=force_mpp,
    )
    if result.rows:
        result.write(output)
    if as_json:
        print_json(asdict(result))
    else:
        embedded = f", embedding {counted(result.embedded_patches, 'patch', 'patches')}" if files else ""
        noun = "slide" if result.rows and "slide" in result.rows[0] else "patient"
        if result.rows:
            print(f"Predicted for {counted(len(result.rows), noun)}{embedded}. Wrote {output}.")
        if seen := sum(bool(row["seen_in_training"]) for row in result.rows):
            print(f"The run trained on {seen} of them. They are marked seen_in_training, and not scored.")
        if result.metrics:
            scored = counted(result.metrics["cases"], f"new {noun}")
            print(f"On {scored}: {trainers.describe_metrics(result.metrics)}.")
        for patient, reason in result.failed.items():
            print(f"failed  {patient}: {reason}")
    if result.failed:
        raise typer.Exit(1)


def heatmap(
    run: RunArgument,
    slide: Annotated[str, Argument(metavar="SLIDE", help="A slide in the store.")],
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            help="A .png, .pdf or .svg, or a folder. Default: in RUN/heatmaps.",
        ),
    ] = None,
    fold: Annotated[
        int | None, Option(help="Default: the fold that held the slide out, or else all.")
    ] = None,
    max_patches: MaxPatchesOption = None,
    model: ModelOption = None,
    store: RunStoreOption = None,
    feature_set: SetOption = None,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Draw where a model looked, and write it as GeoJSON for QuPath."""
    trained = trainers.open_model(run, model)
    opened = trained.open_store(store, feature_set)
    slide = opened.slide_named(slide)
    attention = trainers.slide_attention(trained, opened, slide, fold, device, max_patches)
    picture = output or run / "heatmaps"
    if picture.suffix.lower() not in (".png", ".pdf", ".svg", ".jpg"):
        picture /= f"{Path(slide).name}.png"
    attention.write(picture)
    if as_json:
        print_json(
            {"caption": attention.caption, "picture": picture, "geojson": picture.with_suffix(".geojson")}
        )
    else:
        print(f"{attention.caption}\nWrote {picture} and {picture.with_suffix('.geojson')}.")


def compare(
    runs: Annotated[list[Path], Argument(metavar="RUN", help="Runs, or folders that hold several.")],
    outputs: Annotated[
        list[Path] | None,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Also write a .csv, .md, .txt, or a plot as .png, .pdf or .svg. Repeatable.",
        ),
    ] = None,
    unpaired: Annotated[
        bool, Option("--unpaired", help="List runs on different folds, without differences.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Put runs in one table and plot. Their confidence intervals are paired."""
    if wrong := [
        path for path in outputs or () if path.suffix not in (".csv", ".md", ".txt", ".png", ".pdf", ".svg")
    ]:
        raise UsageError(f"--output must end in .csv, .md, .txt, .png, .pdf or .svg, unlike {wrong[0]}.")
    standings = trainers.compare(runs, paired=not unpaired)
    for path in outputs or ():
        if path.suffix == ".csv":
            trainers.write_comparison(standings, path)
        elif path.suffix in (".md", ".txt"):
            with featurestore.written_whole(path, makes_folder=False) as partial:
                partial.write_text(
                    _format_standings(standings, markdown=path.suffix == ".md") + "\n", "utf-8"
                )
        else:
            from featurestore.reports import save_figure

            save_figure(trainers.plot_comparison(standings), path)
    print_json(list(map(asdict, standings))) if as_json else print_standings(standings)


def print_standings(standings: list["Standing"]) -> None:
    print(_format_standings(standings, markdown=False))


def _format_standings(standings: list["Standing"], markdown: bool) -> str:
    headers, rows = trainers.standings_table(standings)
    for row in rows if markdown else ():
        row[0] = re.sub(r"[\\`*_|<>\[\]&]", r"\\\g<0>", row[0])
    return format_table(rows, headers, markdown)
