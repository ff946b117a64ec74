"""Commands that read labels and train."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import featurestore
import featurestore_trainers as trainers
from featurestore import UsageError

from .option_groups import with_options
from .options import (
    DEFAULT_STORE,
    JsonOption,
    SetOption,
    StoreOption,
)
from .output import print_json, print_rows
from .results import print_standings


@with_options(omit=["group_by"], columns=trainers.LabelColumns)
def labels(
    file: Annotated[Path, Argument(metavar="FILE", help="CSV, TSV, zipped CSV, Parquet or xlsx.")],
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="CSV", help="Write one row a patient.")
    ] = None,
    *,
    columns: trainers.LabelColumns,
    as_json: JsonOption = False,
) -> None:
    """Show how a clinical table is understood, and who is left out."""
    if output and output.exists() and output.samefile(file):
        raise UsageError(f"--output would overwrite {file}.")
    table = trainers.read_labels(file, columns)
    if output:
        table.write(output)
    if as_json:
        print_json(asdict(table))
    else:
        print(*table.describe(), *table.describe_kept(), sep="\n")


@with_options(
    columns=trainers.LabelColumns,
    training=trainers.TrainOptions,
    slide_rule=trainers.SlideRule,
    patch_filter=featurestore.PatchFilter,
)
def train(
    models: Annotated[
        list[str],
        Argument(metavar="MODEL", help="paths, ht-mil, abmil, linear... See `fs models`. Or FILE.py:NAME."),
    ],
    label_file: Annotated[
        Path, Option("--labels", metavar="FILE", help="A table keyed by slide or by patient.")
    ],
    out: Annotated[
        Path, Option("--out", "-o", metavar="RUN", help="The run's folder; RUN/MODEL for several models.")
    ],
    *,
    columns: trainers.LabelColumns,
    training: trainers.TrainOptions,
    slide_rule: trainers.SlideRule,
    patch_filter: featurestore.PatchFilter,
    store: StoreOption = DEFAULT_STORE,
    feature_set: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Cross-validate models on stored features. Run it again to resume."""
    groups = {"training": training, "slide_rule": slide_rule, "patch_filter": patch_filter}
    try:
        runs = trainers.train(models, store, label_file, out, columns, feature_set=feature_set, **groups)
    except KeyboardInterrupt:
        print("Stopped. The same command resumes.", file=sys.stderr)
        raise
    if as_json:
        print_json(runs[0].metrics if len(runs) == 1 else [run.metrics for run in runs])
    elif len(runs) == 1:
        print(f"{runs[0].settings.model}: {trainers.describe_metrics(runs[0].metrics)}. Saved in {out}.")
    else:
        print_standings(trainers.compare(run.folder for run in runs))


def models(
    name: Annotated[str | None, Argument(metavar="MODEL", help="Show this model's options.")] = None,
    as_json: JsonOption = False,
) -> None:
    """List the models, or one model's options and their defaults."""
    if name is None:
        headers = ["model", "levels", "about"]
        rows = [
            [key, featurestore.format_levels(model.default_magnifications), model.__doc__]
            for key, model in trainers.MODELS.items()
        ]
    else:
        headers = ["option", "classification", "survival", "about"]
        (model,) = trainers.find_models([name]).values()
        rows = model.describe_options()
    print_rows(rows, headers, as_json)
