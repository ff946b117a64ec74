"""Commands that read labels and train."""

import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import featurestore
import featurestore_trainers as trainers
from featurestore import UsageError

from .option_groups import filter_options, label_options, with_options
from .options import (
    DEFAULT_STORE,
    DeviceOption,
    JsonOption,
    MaxPatchesOption,
    SetOption,
    StoreOption,
    parse_numbers,
)
from .output import print_json, print_rows
from .results import print_standings


@with_options(columns=label_options)
def labels(
    file: Annotated[Path, Argument(metavar="FILE", help="CSV, TSV, zipped CSV, Parquet or xlsx.")],
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="CSV", help="Write one row a patient.")
    ] = None,
    *,
    columns: "trainers.LabelColumns",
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


@with_options(columns=label_options, patch_filter=filter_options)
def train(
    models: Annotated[
        list[str], Argument(metavar="MODEL", help="paths, ht-mil, abmil, linear... See `fs models`.")
    ],
    label_file: Annotated[
        Path, Option("--labels", metavar="FILE", help="A table keyed by slide or by patient.")
    ],
    out: Annotated[
        Path, Option("--out", "-o", metavar="RUN", help="The run's folder; RUN/MODEL for several models.")
    ],
    *,
    columns: "trainers.LabelColumns",
    folds: Annotated[int | None, Option(help="Stratified, by patient. Default: 5.")] = None,
    splits: Annotated[Path | None, Option(metavar="DIR", help="Folds from splits_K.csv files.")] = None,
    splits_by: Annotated[
        str | None, Option(metavar="slide|patient", help="What the split files list, if it could be either.")
    ] = None,
    group_by: Annotated[
        str | None,
        Option(metavar="COL", help="Keep each value, such as each site, on one side of every fold."),
    ] = None,
    epochs: Annotated[int | None, Option(help="Default: the model's paper's.")] = None,
    lr: Annotated[float | None, Option(help="The learning rate. Default: the model's paper's.")] = None,
    batch_size: Annotated[
        int | None, Option(help="Patients in each update. Default: the model's paper's.")
    ] = None,
    magnifications: Annotated[
        str | None,
        Option(
            "--magnifications",
            "--magnification",
            metavar="M,M...",
            help="A one-level model takes the finest.",
        ),
    ] = None,
    option: Annotated[
        list[str] | None,
        Option("--option", "-O", metavar="NAME=VALUE", help="As listed by `fs models MODEL`. Repeatable."),
    ] = None,
    standardize: Annotated[
        bool, Option(help="Scale features by the training patients' mean and spread.")
    ] = True,
    views: Annotated[bool, Option(help="Train on the set's augmented views too, if it has any.")] = True,
    patch_filter: "featurestore.PatchFilter",
    include_frozen: Annotated[
        bool, Option("--include-frozen", help="Use TCGA's frozen sections too.")
    ] = False,
    include_normal: Annotated[bool, Option("--include-normal", help="Use TCGA's normal tissue too.")] = False,
    first_slide: Annotated[
        bool, Option("--first-slide", help="Use one slide a patient instead of all.")
    ] = False,
    max_patches: MaxPatchesOption = None,
    seed: Annotated[int, Option(help="Decides the folds, the initial weights and the order.")] = 0,
    store: StoreOption = DEFAULT_STORE,
    feature_set: SetOption = None,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Cross-validate models on stored features. Run it again to resume."""
    if malformed := [text for text in option or () if "=" not in text]:
        raise UsageError(f"--option takes NAME=VALUE, as in top_k=10, not {malformed[0]!r}.")
    common = {"epochs": epochs, "lr": lr, "batch_size": batch_size}
    options: dict[str, object] = {name: value for name, value in common.items() if value is not None}
    for name, _, value in (text.partition("=") for text in option or ()):
        if (name := name.replace("-", "_")) in options:
            raise UsageError(f"{name} takes one value, and was given twice.")
        options[name] = value
    start = trainers.train  # Importing torch takes seconds, in which an open version could be cleaned up.
    opened = featurestore.open_store(store, feature_set).filtered(**vars(patch_filter))
    try:
        runs = start(
            [model.lower() for model in models],
            opened,
            label_file,
            out,
            replace(columns, group_by=group_by),
            folds=folds,
            splits=splits,
            splits_by=splits_by,
            max_patches=max_patches,
            options=options,
            magnifications=parse_numbers(magnifications, "--magnifications", "5,10")
            if magnifications
            else None,
            slide_rule=trainers.SlideRule(include_frozen, include_normal, first_slide),
            standardize=standardize,
            views=views,
            seed=seed,
            device=device,
        )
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
        rows = trainers.model_class(name.lower()).describe_options()
    print_rows(rows, headers, as_json)
