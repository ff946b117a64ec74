"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

from featurestore.ingest import IngestOptions
from featurestore_trainers import LabelColumns, TrainOptions

from .option_groups import flag_of

DEFAULT_STORE = "fs-store"

StoreOption = Annotated[
    str, Option("--store", envvar="FS_STORE", metavar="DIR", help="A folder, or s3://BUCKET/PREFIX.")
]
RunStoreOption = Annotated[
    str | None,
    Option("--store", envvar="FS_STORE", metavar="DIR", help="Default: a run's own store, or else fs-store."),
]
EncoderOption = Annotated[
    str | None, Option(metavar="NAME", help="As at ingest, if it was a folder or a module of your own.")
]
SetOption = Annotated[
    str | None, Option("--set", metavar="SET", help="The feature set, if there are several.")
]
JsonOption = Annotated[bool, Option("--json", help="Print the result as JSON.")]
WeightsOption = Annotated[
    Path | None, Option(metavar="FILE", help="The encoder's weights, instead of a download.")
]
ModelOption = Annotated[
    list[str] | None, Option("--model", metavar="FILE.py:NAME", help="The code of a model of your own.")
]
DeviceOption = Annotated[str, flag_of(TrainOptions, "device")]
MaxPatchesOption = Annotated[int | None, flag_of(TrainOptions, "max_patches")]
MppOption = Annotated[float | None, flag_of(IngestOptions, "mpp")]
ForceMppOption = Annotated[bool, flag_of(IngestOptions, "force_mpp")]
PatientColumn = Annotated[str | None, flag_of(LabelColumns, "patient")]
SlideColumn = Annotated[str | None, flag_of(LabelColumns, "slide")]
Where = Annotated[list[str] | None, flag_of(LabelColumns, "where")]
