"""Commands that search a store and report on it."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import featurestore
import featurestore_trainers as trainers
from featurestore import FeatureStoreError, UsageError

from .option_groups import with_options
from .options import (
    DEFAULT_STORE,
    EncoderOption,
    JsonOption,
    ModelOption,
    PatientColumn,
    RunStoreOption,
    SetOption,
    SlideColumn,
    StoreOption,
    WeightsOption,
    Where,
)
from .output import counted, print_json, print_table

if TYPE_CHECKING:
    import pyarrow as pa

LabelsOption = Annotated[
    Path | None, Option("--labels", metavar="FILE", help="A table keyed by slide or by patient.")
]
_SHEET_SUFFIXES = (".png", ".jpg", ".pdf")
_LISTED_FLAGS = 10


@with_options(patch_filter=featurestore.PatchFilter)
def search(
    slide: Annotated[
        str | None, Argument(metavar="SLIDE", help="Alone, it finds the slides most like it.")
    ] = None,
    at: Annotated[str | None, Option(metavar="M,U,V", help="Find patches like this one of SLIDE.")] = None,
    point: Annotated[
        str | None, Option(metavar="X,Y", help="Or like the one that holds this point, in level-0 pixels.")
    ] = None,
    image: Annotated[Path | None, Option(metavar="FILE", help="Or like this picture of one patch.")] = None,
    vector: Annotated[
        Path | None, Option(metavar="FILE", help="Or like the features in this .npy file.")
    ] = None,
    k: Annotated[int, Option("-k", help="How many hits.")] = 10,
    magnification: Annotated[
        str | None,
        Option("--magnification", "-m", metavar="M|all", help="Where to look. Default: the patch's level."),
    ] = None,
    slides: Annotated[
        list[str] | None,
        Option("--in", "--slides", metavar="SLIDE", help="Look only in this slide. Repeatable."),
    ] = None,
    label_file: LabelsOption = None,
    where: Where = None,
    patient_column: PatientColumn = None,
    slide_column: SlideColumn = None,
    exclude: Annotated[str | None, Option(metavar="slide|patient", help="Leave out the query's own.")] = None,
    per_slide: Annotated[int | None, Option(help="At most this many hits on a slide.")] = None,
    *,
    patch_filter: featurestore.PatchFilter,
    exact: Annotated[bool, Option("--exact", help="Do not use the index.")] = False,
    output: Annotated[
        Path | None,
        Option(
            "--output", "-o", metavar="FILE", help="Also write a .csv, or a contact sheet as .png or .pdf."
        ),
    ] = None,
    encoder: EncoderOption = None,
    weights: WeightsOption = None,
    store: StoreOption = DEFAULT_STORE,
    feature_set: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Find similar patches, or similar slides."""
    if sum(map(bool, (at, point, image, vector))) > 1 or bool(slide) == bool(image or vector):
        raise UsageError("Give SLIDE, alone or with --at or --point; or else --image or --vector.")
    if where and not label_file:
        raise UsageError("--where needs --labels.")
    of_patches = bool(at or point or image or vector)
    if output and output.suffix not in (".csv", *(_SHEET_SUFFIXES if of_patches else ())):
        raise UsageError("--output ends in .csv or, for a contact sheet of patches, in .png, .jpg or .pdf.")
    if output and label_file and output.exists() and output.samefile(label_file):
        raise UsageError(f"--output would overwrite {label_file}.")
    level = (
        None
        if magnification in (None, "all")
        else featurestore.as_numbers(magnification or "", "-m", "20", count=1)[0]
    )
    opened = featurestore.open_store(store, feature_set).filtered(**vars(patch_filter))
    own = slide and opened.slide_named(slide)
    chosen = {opened.slide_named(each) for each in slides} if slides else set(opened.records)
    if label_file:
        columns = trainers.LabelColumns(patient=patient_column, slide=slide_column, where=tuple(where or ()))
        table = trainers.label_slides(opened, label_file, columns)
        chosen &= set(table.chosen if where else chosen)
        opened.roster = opened.roster.with_patients(table.patients)
    conditions: dict[str, Any] = {"slides": chosen, "exclude": exclude}
    query: Any = None
    if own and not of_patches:
        hits = opened.similar_slides(own, k, magnification=level, **conditions)
    else:
        query = (
            _query(opened, own, at, point, level)
            if own
            else _outside_query(opened, image, vector, encoder, weights)
        )
        hits = opened.search(
            query,
            k,
            magnification="all" if magnification == "all" else level,
            per_slide=per_slide,
            exact=exact,
            **conditions,
        )
    if output:
        _save_hits(opened, hits, query, output)
    if as_json:
        print_json(hits.to_pylist())
    else:
        formats = {"magnification": "g", "score": ".4f"}
        rows = (
            [v if v is None else format(v, formats.get(n, "")) for n, v in hit.items()]
            for hit in hits.to_pylist()
        )
        print_table(rows, hits.column_names)


def _query(
    store: "featurestore.Store", slide: str, at: str | None, point: str | None, level: float | None
) -> object:
    if at:
        return slide, *featurestore.as_numbers(at, "--at", "20,3,4", count=3)
    x, y = featurestore.as_numbers(point or "", "--point", "5120,2048", count=2)
    levels = store.magnifications(slide)
    return store.patch_at(slide, level if level in levels else max(levels, default=0), x, y)


def _outside_query(
    store: "featurestore.Store",
    image: Path | None,
    vector: Path | None,
    encoder: str | None,
    weights: Path | None,
) -> object:
    import numpy as np

    if image:
        from featurestore import embed_image

        return embed_image(image, store.recipe, encoder, weights)
    try:
        return np.load(vector or "", mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise FeatureStoreError(f"{vector} is not a .npy file of numbers, as numpy.save writes.") from error


def _save_hits(store: "featurestore.Store", hits: "pa.Table", query: Any, path: Path) -> None:
    rows = hits.to_pylist()
    if path.suffix == ".csv":
        featurestore.write_csv(path, hits.column_names, (list(row.values()) for row in rows))
        return
    from featurestore.reports import contact_sheet, save_figure

    patches = (
        [((query[0], query[1], int(query[2]), int(query[3])), "Query")] if isinstance(query, tuple) else []
    )
    patches += [
        ((row["slide"], row["magnification"], row["u"], row["v"]), f"{rank}.  {row['score']:.3f}")
        for rank, row in enumerate(rows, 1)
    ]
    save_figure(contact_sheet(store, patches), path, dpi=140)


def index(
    store: StoreOption = DEFAULT_STORE, feature_set: SetOption = None, as_json: JsonOption = False
) -> None:
    """Build or update the vector index. It speeds up searches of a large set."""
    result = featurestore.build_index(featurestore.open_store(store, feature_set))
    patches = counted(result.rows, "patch", "patches")
    if as_json:
        print_json(asdict(result))
    elif result.added_rows:
        print(f"The index covers all {patches}, of which {result.added_rows:,} are new to it.")
    else:
        print(f"Nothing to do for {patches}: they are indexed, or too few to need it.")


def report(
    runs: Annotated[
        list[Path] | None, Argument(metavar="RUN", help="Report on these runs instead of on the store.")
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="DIR", help="Default: fs-report, or report/ in the first RUN."),
    ] = None,
    label_file: LabelsOption = None,
    colour_by: Annotated[
        list[str] | None,
        Option(
            "--colour-by",
            "--color-by",
            metavar="COL",
            help="Colour the map by this column of --labels. Repeatable.",
        ),
    ] = None,
    patient_column: PatientColumn = None,
    slide_column: SlideColumn = None,
    heatmaps: Annotated[
        int | None, Option(min=0, help="For runs: draw only this many slides each, the most wrong first.")
    ] = None,
    model: ModelOption = None,
    store: RunStoreOption = None,
    feature_set: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a page on the cohort or on runs. The most suspicious slides come first."""
    if bool(label_file) != bool(colour_by) or (runs and label_file):
        raise UsageError("--labels and --colour-by go together, in a report on the store.")
    if runs:
        page = trainers.report_runs(
            runs, output or runs[0] / "report", store, feature_set, model=model, heatmaps=heatmaps
        )
        print_json({"page": page}) if as_json else print(f"Wrote {page}.")
        return
    from featurestore.reports import report_cohort

    opened = featurestore.open_store(store or DEFAULT_STORE, feature_set)
    columns = trainers.LabelColumns(patient=patient_column, slide=slide_column)
    labels = (
        trainers.label_slides(opened, label_file, columns, colour_by or ()).values if label_file else None
    )
    result = report_cohort(opened, output or "fs-report", labels)
    if as_json:
        print_json(asdict(result))
        return
    print(f"Wrote {result.page}: {counted(result.slides, 'slide')}, {len(result.flagged)} worth a look.")
    if result.flagged:
        print_table((slide, reasons[0]) for slide, reasons in list(result.flagged.items())[:_LISTED_FLAGS])
