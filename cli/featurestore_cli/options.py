"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

from featurestore import UsageError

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
DeviceOption = Annotated[str, Option(metavar="auto|cpu|cuda", help="auto takes CUDA where there is a GPU.")]
WeightsOption = Annotated[
    Path | None, Option(metavar="FILE", help="The encoder's weights, instead of a download.")
]
MaxPatchesOption = Annotated[
    int | None, Option(metavar="N", help="Read an even sample of N patches of any larger slide.")
]
MppOption = Annotated[float | None, Option(help="µm per pixel, for slides that state no usable scale.")]
ForceMppOption = Annotated[bool, Option("--force-mpp", help="Use --mpp even for slides that state a scale.")]


def parse_numbers(text: str, option: str, example: str, count: int | None = None) -> list[float]:
    """Comma-separated numbers. A magnification may end in x."""
    try:
        numbers = [float(part.strip().rstrip("xX×")) for part in text.split(",")]
    except ValueError:
        numbers = []
    if not numbers or count not in (None, len(numbers)):
        raise UsageError(f"{option} takes numbers as in {example}, not {text!r}.")
    return numbers
