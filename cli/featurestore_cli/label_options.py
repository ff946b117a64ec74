"""Options that say how to read a label table."""

from typing import Annotated

from typer import Option


def _column(*names: str, about: str) -> object:
    return Option(*names, metavar="COL", help=about)


Target = Annotated[str | None, _column(about="The column of classes.")]
Time = Annotated[str | None, _column(about="The column of survival times.")]
Event = Annotated[str | None, _column(about="The column where 1 means that the event happened.")]
Censored = Annotated[str | None, _column(about="The column where 1 means censored.")]
PatientColumn = Annotated[str | None, _column(about="The column of patient ids, if it has an unusual name.")]
SlideColumn = Annotated[str | None, _column(about="The column of slide ids, if it has an unusual name.")]
Endpoint = Annotated[
    str | None, Option(metavar="OS|DSS|PFI|DFI", help="For GDC, cBioPortal and TCGA-CDR files. Default: OS.")
]
Where = Annotated[
    list[str] | None,
    Option(metavar="CONDITION", help="Keep rows with COL=A|B, COL!=A, COL~PART or COL>=NUMBER. Repeatable."),
]
