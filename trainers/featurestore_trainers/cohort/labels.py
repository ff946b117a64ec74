"""From a table's rows to one label a case."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from featurestore import FeatureStoreError, Roster, Sheet, with_keywords

from .cases import Case, Labels, some_of
from .conditions import EVERY_ROW, parse_condition, rows_meeting
from .options import LabelColumns
from .rows import IdColumns, Row, Table, identify_rows, open_table
from .sites import read_groups
from .sources import read_outcomes, secondary_diagnoses
from .suspicion import suspect_shared_patients
from .values import read_classes

if TYPE_CHECKING:
    from featurestore import Store

_MAX_KINDS_OF_A_CATEGORY = 40
Value = TypeVar("Value")


@with_keywords(columns=LabelColumns)
def read_labels(
    path: Table,
    columns: LabelColumns,
    patients: "Store | Roster | Mapping[str, str] | None" = None,
    *,
    is_strict: bool = True,
) -> Labels:
    """Read CSV, TSV, zipped or gzipped text, Parquet, a workbook or a DataFrame, keyed by slide or by
    patient.

    Give a store as `patients`, and the table's names are matched to its slides and their patients. A mapping
    from slides to patients only fills in patients. Unless `is_strict`, conditions may name absent values.
    """
    sheet = open_table(path, columns)
    roster = patients if isinstance(patients, Roster) else getattr(patients, "roster", None)
    ids, rows = identify_rows(sheet, columns, roster)
    if isinstance(patients, Mapping):
        rows = _with_patients(rows, Roster(patients, patients))
    names = [row.name for row in rows]
    blank: list[None] = [None] * len(rows)
    outcomes = None if columns.target else read_outcomes(sheet, columns, names)
    classes = read_classes(sheet, sheet.column(columns.target)) if columns.target else blank
    groups = read_groups(sheet, columns.group_by, names) if columns.group_by else blank
    conditions = {c: rows_meeting(sheet, c, names, is_strict) for c in columns.where if c != EVERY_ROW}
    unmet = [
        next((f"not {c}" for c, met in conditions.items() if not met[n]), None) for n in range(len(rows))
    ]

    by_owner: dict[tuple[str, str], list[int]] = defaultdict(list)
    left_out: dict[str, list[str]] = defaultdict(list)
    slide_reasons: dict[str, str] = {}
    secondary = secondary_diagnoses(sheet, names)
    for number, row in enumerate(rows):
        if row.owner is None:
            left_out["no id"].append(f"row {sheet.rows[number][0]}")
            slide_reasons |= dict.fromkeys(row.slides, "its row names no patient")
        elif number not in secondary:
            by_owner[row.owner].append(number)
            slide_reasons |= dict.fromkeys(row.slides if unmet[number] else (), unmet[number] or "")
    mixed = [
        name
        for (_, name), own in by_owner.items()
        if len({classes[n] for n in own if rows[n].named and not unmet[n]} - {None}) > 1
    ]
    by_slide = columns.by == "slide" or (columns.by is None and bool(mixed))

    kept, rows_of = [], {}
    for case, listed in _cases(rows, by_owner, by_slide):
        own = [number for number in listed if not unmet[number]]
        case = replace(
            case,
            slides=case.slides or tuple(dict.fromkeys(s for n in own for s in rows[n].slides)),
            label=_agreed(sheet, case.id, own, classes),
            time=_agreed(sheet, case.id, own, outcomes.times if outcomes else blank),
            event=_agreed(sheet, case.id, own, outcomes.events if outcomes else blank),
            group=_agreed(sheet, case.id, own, groups),
        )
        excluded = outcomes and next((outcomes.excluded[n] for n in own if n in outcomes.excluded), None)
        reason = (excluded or _what_is_lacking(case, columns)) if own else unmet[listed[0]]
        if not reason and roster and not set(case.slides) & roster.slides.keys():
            reason = "no slide in the set"
        if reason:
            left_out[reason].append(case.id)
            slide_reasons |= dict.fromkeys(case.slides, reason)
        else:
            kept.append(case)
            rows_of[case.id] = own
    if outcomes:
        lacking = [
            n for own in by_owner.values() for n in own if not unmet[n] and outcomes.events[n] is False
        ]
        _refuse_untimed_survivors(sheet, [outcomes.times[n] for n in lacking], [names[n] for n in lacking])

    what = (
        outcomes.understood
        if outcomes
        else f"classes from {sheet.header[sheet.column(columns.target or '')]}"
    )
    understood = f"{what}; {ids.describe(sheet)}"
    if by_slide:
        cause = f", as the labels differ within {len(mixed)} patients ({some_of(mixed)})" if mixed else ""
        understood += f"; one prediction a slide{cause}"
    has_unknown = not columns.slides_are_patients and any(case.patient is None for case in kept)
    asked = filter(None, (columns.target, columns.time, columns.event, columns.censored))
    used = {ids.patient, ids.slide, *map(sheet.find, asked)}
    return Labels(
        understood,
        bool(outcomes),
        kept,
        dict(left_out),
        len(by_owner),
        sum(any(outcomes.events[n] for n in own) for own in by_owner.values()) if outcomes else 0,
        by_slide,
        _slides_left_out(rows, rows_of, kept, slide_reasons, roster),
        suspect_shared_patients(sheet, rows_of, kept, used) if has_unknown else [],
        tuple(text for text in conditions if _picks_individuals(sheet, text, ids)),
        bool(mixed),
    )


def _with_patients(rows: list[Row], known: Roster) -> list[Row]:
    found = known.slides_named(name for row in rows for name in row.named)
    patients = [[known.patient_of(slide) for name in row.named for slide in found[name]] for row in rows]
    return [
        replace(r, patient=r.patient or next(iter(own), None)) for r, own in zip(rows, patients, strict=True)
    ]


def _cases(
    rows: Sequence[Row], by_owner: Mapping[tuple[str, str], list[int]], by_slide: bool
) -> list[tuple[Case, list[int]]]:
    """Each case, as yet without its label, and its rows."""
    cases = []
    for (kind, name), own in by_owner.items():
        patient = name if kind == "patient" else None
        if by_slide:
            rows_of = defaultdict(list)
            for number in own:
                for slide in rows[number].named or rows[number].slides:
                    rows_of[slide].append(number)
            cases += [(Case(slide, (slide,), patient=patient), listed) for slide, listed in rows_of.items()]
        else:
            # A slide that stands for its own patient is not the patient who happens to have its id.
            is_taken = patient is None and ("patient", name) in by_owner
            cases.append((Case(f"slide/{name}" if is_taken else name, patient=patient), own))
    return sorted(cases, key=lambda each: each[0].id)


def _agreed(sheet: Sheet, name: str, rows: list[int], values: Sequence[Value | None]) -> Value | None:
    stated = {values[row]: sheet.rows[row][0] for row in reversed(rows) if values[row] is not None}
    if len(stated) > 1:
        listed = " and ".join(
            f"{value} in row {row}" for value, row in sorted(stated.items(), key=lambda s: s[1])
        )
        raise FeatureStoreError(
            f"{sheet.path}: the rows of {name} disagree: {listed}. Correct them, or use --where. If they are "
            "about different slides, give --slide-column and --by slide."
        )
    return next(iter(stated), None)


def _what_is_lacking(case: Case, columns: LabelColumns) -> str | None:
    if columns.target:
        if case.label is None:
            return "no label"
    elif case.event is None:
        return "no status"
    elif case.time is None:
        return "no time"
    elif case.time < 0:
        return "negative time"
    return f"no {columns.group_by}" if columns.group_by and case.group is None else None


def _refuse_untimed_survivors(sheet: Sheet, times: Sequence[float | None], names: Sequence[str]) -> None:
    """Leaving most of the censored out would give a model, and a c-index, of the dead alone."""
    untimed = set(names) - {name for name, time in zip(names, times, strict=True) if time is not None}
    if len(untimed) > max(1, len(set(names)) / 2):
        raise FeatureStoreError(
            f"{sheet.path}: {len(untimed)} of the {len(set(names))} censored patients have no time "
            f"({some_of(untimed)}). The time must be to the event, or else to the last follow-up."
        )


def _slides_left_out(
    rows: Sequence[Row],
    rows_of: Mapping[str, list[int]],
    kept: Sequence[Case],
    reasons: Mapping[str, str],
    roster: Roster | None,
) -> dict[str, list[str]]:
    if roster is None:
        return {}
    left_out = defaultdict(list)
    for slide in sorted((reasons.keys() & roster.slides.keys()) - {s for case in kept for s in case.slides}):
        left_out[reasons[slide]].append(slide)
    named = {name for own in rows_of.values() for number in own for name in rows[number].named}
    return {**left_out, "in the table, but not in the set": sorted(named - roster.slides.keys())}


def _picks_individuals(sheet: Sheet, text: str, ids: IdColumns) -> bool:
    condition = parse_condition(text)
    if (column := sheet.find(condition.column)) is None:
        return False
    kinds, rows = len({cells[column] for _, cells in sheet.rows}), len(sheet.rows)
    is_varied = kinds > min(rows / 2, max(_MAX_KINDS_OF_A_CATEGORY, rows / 10))
    return column in (ids.patient, ids.slide) or (is_varied and condition.sign[0] not in "<>")
