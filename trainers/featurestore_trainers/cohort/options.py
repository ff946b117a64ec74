"""How a label table is read, and which slides go with it."""

import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from featurestore import UsageError, option

if TYPE_CHECKING:
    from .cases import Labels

_TCGA_SAMPLE = re.compile(r"TCGA-\w\w-\w{4}-(\d\d)[A-Z]?(?:-\w+-([A-Z]{2}))?", re.IGNORECASE)


@dataclass(frozen=True)
class LabelColumns:
    """Which columns of a label table to read. Survival needs none in a GDC, cBioPortal or TCGA-CDR file."""

    target: str | None = option(None, "The column of classes.", metavar="COL")
    time: str | None = option(None, "The column of survival times.", metavar="COL")
    event: str | None = option(None, "The column where 1 means that the event happened.", metavar="COL")
    censored: str | None = option(None, "The column where 1 means censored.", metavar="COL")
    endpoint: str | None = option(
        None, "For GDC, cBioPortal and TCGA-CDR files. Default: OS.", metavar="OS|DSS|PFI|DFI"
    )
    patient: str | None = option(
        None, "The column of patient ids, if it has an unusual name.", str, "COL", "--patient-column"
    )
    slide: str | None = option(
        None, "The column of slide ids, if it has an unusual name.", str, "COL", "--slide-column"
    )
    where: tuple[str, ...] = option(
        (),
        "Keep rows with COL=A|B, COL!=A, COL~PART, COL!~PART or COL>=N. All must hold.",
        list[str],
        "CONDITION",
    )
    group_by: str | None = option(
        None, "Keep each value, such as each site, on one side of every fold.", metavar="COL"
    )
    by: str | None = option(
        None,
        "What gets one prediction. Default: a slide if its patient's labels differ.",
        metavar="patient|slide",
    )
    patient_pattern: str | None = option(
        None, "Find unknown patients in slide ids, as '(.+)_' does.", metavar="REGEX"
    )
    slides_are_patients: bool = option(False, "Each slide of an unknown patient is a patient of its own.")

    def __post_init__(self) -> None:
        where = [self.where] if isinstance(self.where, str) else self.where
        object.__setattr__(self, "where", tuple(where or ()))
        survival_columns = self.time or self.event or self.censored
        if sum(map(bool, (self.target, survival_columns, self.endpoint))) > 1:
            raise UsageError("Give only one of --target, --time and --endpoint.")
        if survival_columns and not (self.time and bool(self.event) != bool(self.censored)):
            raise UsageError(
                "Survival needs --time and one of --event (1 means the event happened) or --censored "
                "(1 means it was not seen)."
            )
        if self.by not in (None, "patient", "slide"):
            raise UsageError(f"--by is patient or slide, not {self.by!r}.")
        try:
            if self.patient_pattern is not None and re.compile(self.patient_pattern).groups != 1:
                raise re.error("put the patient's part in one pair of brackets, as in '(.+)_'")
        except re.error as error:
            raise UsageError(f"--patient-pattern is a regular expression: {error}.") from None


@dataclass(frozen=True)
class SlideRule:
    """Which of a patient's slides are pooled into their one prediction."""

    include_frozen: bool = option(False, "Use TCGA's frozen sections too.")
    include_normal: bool = option(False, "Use TCGA's normal tissue too.")
    first_slide_only: bool = option(False, "Use one slide a patient instead of all.", flags="--first-slide")

    def under(self, labels: "Labels") -> "SlideRule":
        """Where a patient's slides have different labels, each one is meant, whatever kind it is."""
        return replace(self, include_frozen=True, include_normal=True) if labels.differ_by_slide else self

    def objection(self, slide: str) -> str | None:
        sample = _TCGA_SAMPLE.match(slide)
        if sample and sample[1].startswith("1") and not self.include_normal:
            return "normal tissue; --include-normal keeps them"
        if sample and (sample[2] or "").upper() in ("TS", "BS", "MS") and not self.include_frozen:
            return "frozen section; --include-frozen keeps them"
        return None
