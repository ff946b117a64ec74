"""Survival in the files of GDC, cBioPortal and TCGA-CDR, which need no column options."""

from collections import defaultdict
from dataclasses import dataclass, field

from featurestore import FeatureStoreError, Sheet, UsageError, is_missing, read_sheet

from .options import LabelColumns
from .values import read_events, read_numbers

# GDC's `case_id` is a UUID, so its barcode columns come first.
GDC_PATIENT_COLUMNS = ("cases.submitter_id", "case_submitter_id", "submitter_id")

# An endpoint's (time, status) columns in TCGA-CDR, then in cBioPortal's file and its web download.
_ENDPOINTS = {
    "OS": ("OS", "Overall Survival (Months)", "Overall Survival Status"),
    "DSS": ("DSS", "Months of disease-specific survival", "Disease-specific Survival status"),
    "PFI": ("PFS", "Progress Free Survival (Months)", "Progression Free Status"),
    "DFI": ("DFS", "Disease Free (Months)", "Disease Free Status"),
}


@dataclass(frozen=True)
class Outcomes:
    """Per row of the sheet. `excluded` gives the reason for rows that the source says not to use."""

    understood: str
    times: list[float | None]
    events: list[bool | None]
    excluded: dict[int, str] = field(default_factory=dict)


def read_outcomes(sheet: Sheet, columns: LabelColumns, patients: list[str]) -> Outcomes:
    if columns.time:
        status = sheet.column(columns.event or columns.censored or "")
        return _from_columns(sheet, "survival", sheet.column(columns.time), status, bool(columns.censored))
    asked = (columns.endpoint or "OS").upper()
    endpoint = {"PFS": "PFI", "DFS": "DFI"}.get(asked, asked)
    if endpoint not in _ENDPOINTS:
        raise UsageError(f"--endpoint is one of {', '.join(_ENDPOINTS)}, not {columns.endpoint!r}.")
    prefix, months, status_name = _ENDPOINTS[endpoint]
    for source, time, event in (
        (f"TCGA-CDR, {endpoint} in days", sheet.find(f"{endpoint}.time"), sheet.find(endpoint)),
        (
            f"cBioPortal, {prefix} in months",
            sheet.find(f"{prefix}_MONTHS", months),
            sheet.find(f"{prefix}_STATUS", status_name),
        ),
    ):
        if time is not None and event is not None:
            return _from_columns(sheet, source, time, event)
    is_gdc = all(
        sheet.find(name) is not None for name in ("vital_status", "days_to_death", "days_to_last_follow_up")
    )
    if is_gdc and endpoint == "OS":
        return _from_gdc(sheet, patients)
    if columns.endpoint:
        raise FeatureStoreError(f"{sheet.path} does not hold {endpoint}. TCGA-CDR has every endpoint.")
    if [name.casefold() for name in sheet.header[:3]] == ["patient", "time", "event"]:
        return _from_columns(sheet, "survival", 1, 2)
    raise UsageError(
        f"Say what to predict from {sheet.path}: --target COL, or --time COL with --event or --censored. "
        f"Its columns: {', '.join(filter(None, sheet.header[:25]))}{', ...' * (len(sheet.header) > 25)}."
    )


def secondary_diagnoses(sheet: Sheet, patients: list[str]) -> set[int]:
    """Since 2025 GDC lists every diagnosis of a patient. These rows describe some other disease."""
    if (column := sheet.find("diagnoses.diagnosis_is_primary_disease")) is None:
        return set()
    primary = [cells[column].casefold() == "true" for _, cells in sheet.rows]
    has_primary = {patient for patient, is_primary in zip(patients, primary, strict=True) if is_primary}
    return {row for row, patient in enumerate(patients) if patient in has_primary and not primary[row]}


def _from_columns(sheet: Sheet, source: str, time: int, status: int, censored: bool = False) -> Outcomes:
    redacted = {}
    if (column := sheet.find("Redaction")) is not None:
        redacted = {
            row: "redacted" for row, (_, cells) in enumerate(sheet.rows) if not is_missing(cells[column])
        }
    meaning = "censoring" if censored else "events"
    return Outcomes(
        f"{source}: time from {sheet.header[time]}, {meaning} from {sheet.header[status]}",
        read_numbers(sheet, time),
        read_events(sheet, status, censored),
        redacted,
    )


def _from_gdc(sheet: Sheet, patients: list[str]) -> Outcomes:
    """Days to death for the dead; for the living, the latest follow-up on any row."""
    understood = "GDC, OS in days: days_to_death for the dead, else the latest follow-up"
    visits = list(zip(patients, read_numbers(sheet, sheet.column("days_to_last_follow_up")), strict=True))
    if sheet.path.exists() and (path := sheet.path.with_name("follow_up.tsv")).is_file():
        more = read_sheet(path, len, "column names")
        patient, days = more.find(*GDC_PATIENT_COLUMNS), more.find("days_to_follow_up")
        if patient is not None and days is not None:
            visits += zip(
                (cells[patient].upper() for _, cells in more.rows), read_numbers(more, days), strict=True
            )
            understood += f", also from {path.name}"
    follow_ups = defaultdict(list)
    for name, day in visits:
        if day is not None:
            follow_ups[name.upper()].append(day)
    events = read_events(sheet, sheet.column("vital_status"))
    deaths = read_numbers(sheet, sheet.column("days_to_death"))
    times = [
        death if event else max(follow_ups[name.upper()], default=None)
        for name, event, death in zip(patients, events, deaths, strict=True)
    ]
    return Outcomes(understood, times, events)
