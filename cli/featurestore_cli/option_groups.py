"""Several options that reach a command as one argument."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import featurestore
import featurestore_trainers as trainers

if TYPE_CHECKING:
    from featurestore import PatchFilter
    from featurestore_trainers import LabelColumns

Command = Callable[..., None]


def with_options(**groups: Callable[..., object]) -> Callable[[Command], Command]:
    """Give the command, in place of each named parameter, the options of the function that makes it."""
    members = {name: inspect.signature(make).parameters for name, make in groups.items()}

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(**given: Any) -> None:
            made = {
                name: make(**{key: given.pop(key) for key in members[name]}) for name, make in groups.items()
            }
            command(**given, **made)

        parameters = [
            each.replace(kind=each.KEYWORD_ONLY)
            for name, own in inspect.signature(command).parameters.items()
            for each in (members[name].values() if name in members else [own])
        ]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        return run

    return decorate


def _column(about: str) -> object:
    return Option(metavar="COL", help=about)


PatientColumn = Annotated[str | None, _column("The column of patient ids, if it has an unusual name.")]
SlideColumn = Annotated[str | None, _column("The column of slide ids, if it has an unusual name.")]
Where = Annotated[
    list[str] | None,
    Option(
        metavar="CONDITION", help="Keep rows with COL=A|B, COL!=A, COL~PART, COL!~PART or COL>=N. Repeatable."
    ),
]


def label_options(
    target: Annotated[str | None, _column("The column of classes.")] = None,
    time: Annotated[str | None, _column("The column of survival times.")] = None,
    event: Annotated[str | None, _column("The column where 1 means that the event happened.")] = None,
    censored: Annotated[str | None, _column("The column where 1 means censored.")] = None,
    endpoint: Annotated[
        str | None,
        Option(metavar="OS|DSS|PFI|DFI", help="For GDC, cBioPortal and TCGA-CDR files. Default: OS."),
    ] = None,
    where: Where = None,
    patient_column: PatientColumn = None,
    slide_column: SlideColumn = None,
    by: Annotated[
        str | None,
        Option(
            metavar="patient|slide",
            help="What gets one prediction. Default: a slide if its patient's labels differ.",
        ),
    ] = None,
    patient_pattern: Annotated[
        str | None, Option(metavar="REGEX", help="Find unknown patients in slide ids, as '(.+)_' does.")
    ] = None,
    slides_are_patients: Annotated[
        bool,
        Option("--slides-are-patients", help="Each slide of an unknown patient is a patient of its own."),
    ] = False,
) -> "LabelColumns":
    return trainers.LabelColumns(
        target,
        time,
        event,
        censored,
        endpoint,
        patient_column,
        slide_column,
        tuple(where or ()),
        by=by,
        patient_pattern=patient_pattern,
        slides_are_patients=slides_are_patients,
    )


def filter_options(
    min_tissue: Annotated[float, Option(help="Only patches with at least this share of tissue.")] = 0,
    max_ink: Annotated[float, Option(help="Only patches with at most this share of ink.")] = 1,
    min_sharpness: Annotated[float, Option(help="Only patches this sharp; under 0.2 is blurred.")] = 0,
) -> "PatchFilter":
    return featurestore.PatchFilter(min_tissue, max_ink, min_sharpness)
