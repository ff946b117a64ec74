"""What is asked of a label table, and what comes of it."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from featurestore import barcode_patient, write_csv

SLIDE_SEPARATOR = "|"


@dataclass(frozen=True)
class Case:
    """What gets one label and one prediction: usually a patient, sometimes a slide.

    It has a `label` for classification, or a `time` and an `event` for survival. `patient` is None for a
    slide whose patient is unknown. Cases that share a `unit` have a patient, a group or a copy of a slide in
    common, and never lie on two sides of a fold.
    """

    id: str
    slides: tuple[str, ...] = ()
    label: str | None = None
    time: float | None = None
    event: bool | None = None
    group: str | None = None
    patient: str | None = None
    unit: str | None = None
    kind: str | None = None

    @property
    def stratum(self) -> str:
        """What folds are balanced by."""
        return self.kind or self.label or ("event" if self.event else "censored")

    @property
    def unit_name(self) -> str:
        return self.unit or self.group or self.patient or self.id

    @property
    def known_patient(self) -> str | None:
        """Runs of format 1 have no `patient`, but name a case after its patient unless that was unknown."""
        return self.patient or (None if self.id.removeprefix("slide/") in self.slides else self.id)

    def names(self, by_slide: bool) -> dict[str, str]:
        """The columns that say whose row this is in a CSV file."""
        return {"patient": self.patient or self.id, **({"slide": self.id} if by_slide else {})}


@dataclass(frozen=True)
class Suspicion:
    """A sign that slides of unknown patients share them. Each of `groups` may be one patient's cases."""

    evidence: str
    remedy: str
    groups: list[list[str]]


@dataclass(frozen=True)
class Labels:
    """`patients` has one case a patient, or one a slide if `by_slide`.

    `left_out` maps each reason to its cases, and `slides_left_out` to slides. `events_in_table` counts before
    anyone is left out. `private_conditions` are those of --where that name patients or slides.
    """

    understood: str
    is_survival: bool
    patients: list[Case]
    left_out: dict[str, list[str]]
    patients_in_table: int
    events_in_table: int
    by_slide: bool = False
    slides_left_out: dict[str, list[str]] = field(default_factory=dict)
    suspicions: list[Suspicion] = field(default_factory=list)
    private_conditions: tuple[str, ...] = ()
    differ_by_slide: bool = False

    def __repr__(self) -> str:
        return f"<Labels: {len(self.patients)} {self.noun} ({describe_strata(self.patients)})>"

    @property
    def noun(self) -> str:
        return "slides" if self.by_slide else "patients"

    def describe(self) -> list[str]:
        events = f", {self.events_in_table} with an event" if self.is_survival else ""
        return [
            f"Read     {self.understood}",
            f"Table    {self.patients_in_table} patients{events}",
            *describe_left_out(self.left_out, self.noun),
        ]

    def describe_kept(self) -> list[str]:
        doubts = [f"Doubt    {each.evidence}. `fs train` will ask" for each in self.suspicions[:1]]
        return [f"Kept     {len(self.patients)} {self.noun} ({describe_strata(self.patients)})", *doubts]

    def write(self, path: Path) -> None:
        """One row a case, with `slides` unless their barcodes give the patient."""
        columns = ["time", "event"] if self.is_survival else ["label"]
        rows = [
            [
                case.patient or case.id,
                *(getattr(case, name) for name in columns),
                SLIDE_SEPARATOR.join(case.slides),
            ]
            for case in self.patients
        ]
        needs_slides = any(barcode_patient(s) != case.id for case in self.patients for s in case.slides)
        end = None if needs_slides else -1
        write_csv(path, ["patient", *columns, "slides"][:end], (row[:end] for row in rows))


def describe_left_out(left_out: Mapping[str, Collection[str]], what: str) -> list[str]:
    return [
        f"Left out {len(ids)} {what if len(ids) > 1 else what[:-1]}: {reason} ({some_of(ids)})"
        for reason, ids in left_out.items()
        if ids
    ]


def some_of(ids: Collection[str]) -> str:
    return ", ".join(sorted(ids)[:3]) + (", ..." if len(ids) > 3 else "")


def describe_strata(cases: Sequence[Case]) -> str:
    counts = sorted(Counter(case.stratum for case in cases).items())
    return ", ".join(f"{stratum}: {count}" for stratum, count in counts[:20]) + ", ..." * (len(counts) > 20)
