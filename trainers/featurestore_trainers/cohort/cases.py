"""What is asked of a label table, and what comes of it."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from featurestore import UsageError, barcode_patient, write_csv

SLIDE_SEPARATOR = "|"


@dataclass(frozen=True)
class LabelColumns:
    """Which columns to read. Survival needs none of them in a GDC, cBioPortal or TCGA-CDR file."""

    target: str | None = None
    time: str | None = None
    event: str | None = None
    censored: str | None = None
    endpoint: str | None = None
    patient: str | None = None
    slide: str | None = None
    where: tuple[str, ...] = ()
    group_by: str | None = None

    def __post_init__(self) -> None:
        survival_columns = self.time or self.event or self.censored
        if sum(map(bool, (self.target, survival_columns, self.endpoint))) > 1:
            raise UsageError("Give only one of --target, --time and --endpoint.")
        if survival_columns and not (self.time and bool(self.event) != bool(self.censored)):
            raise UsageError(
                "Survival needs --time and one of --event (1 means the event happened) or --censored "
                "(1 means it was not seen)."
            )


@dataclass(frozen=True)
class Patient:
    """`label` for classification; `time` and `event` for survival."""

    id: str
    slides: tuple[str, ...] = ()
    label: str | None = None
    time: float | None = None
    event: bool | None = None
    group: str | None = None

    @property
    def stratum(self) -> str:
        return self.label or ("event" if self.event else "censored")


@dataclass(frozen=True)
class Labels:
    """`left_out` maps each reason to its patients. `events_in_table` counts before anyone is left out."""

    understood: str
    is_survival: bool
    patients: list[Patient]
    left_out: dict[str, list[str]]
    patients_in_table: int
    events_in_table: int

    def describe(self) -> list[str]:
        events = f", {self.events_in_table} with an event" if self.is_survival else ""
        return [
            f"Read     {self.understood}",
            f"Table    {self.patients_in_table} patients{events}",
            *describe_left_out(self.left_out, "patients"),
        ]

    def describe_kept(self) -> str:
        return f"Kept     {len(self.patients)} patients ({describe_strata(self.patients)})"

    def write(self, path: Path) -> None:
        """One row a patient, with `slides` only where their names do not give the patient."""
        columns = ["time", "event"] if self.is_survival else ["label"]
        needs_slides = any((barcode_patient(s) or s) != p.id for p in self.patients for s in p.slides)
        write_csv(
            path,
            ["patient", *columns, *["slides"] * needs_slides],
            (
                [
                    p.id,
                    *(getattr(p, column) for column in columns),
                    *[SLIDE_SEPARATOR.join(p.slides)] * needs_slides,
                ]
                for p in self.patients
            ),
        )


def describe_left_out(left_out: Mapping[str, Collection[str]], what: str) -> list[str]:
    return [
        f"Left out {len(ids)} {what if len(ids) > 1 else what[:-1]}: {reason} "
        f"({', '.join(sorted(ids)[:3])}{', ...' * (len(ids) > 3)})"
        for reason, ids in left_out.items()
        if ids
    ]


def describe_strata(patients: Sequence[Patient]) -> str:
    counts = sorted(Counter(patient.stratum for patient in patients).items())
    return ", ".join(f"{stratum}: {count}" for stratum, count in counts[:20]) + ", ..." * (len(counts) > 20)
