"""Joining labels to the slides that have features."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import featurestore
from featurestore import (
    FeatureStoreError,
    PatchFilter,
    Roster,
    UsageError,
    format_levels,
)

from .cases import Case, Labels, describe_left_out, describe_strata
from .options import LabelColumns, SlideRule
from .rows import slides_of_patients
from .units import with_units

_MAX_SCALE_ERROR = 0.1

if TYPE_CHECKING:
    from featurestore import SlideRecord, Store


@dataclass(frozen=True)
class Cohort:
    """`patients` has one case a patient, or one a slide if `by_slide`."""

    patients: list[Case]
    patients_left_out: dict[str, list[str]] = field(default_factory=dict)
    slides_left_out: dict[str, list[str]] = field(default_factory=dict)
    by_slide: bool = False

    def __repr__(self) -> str:
        return f"<Cohort: {self.describe()[-1].removeprefix('Matched').strip()}>"

    def describe(self) -> list[str]:
        slides = sum(len(case.slides) for case in self.patients)
        patients = len({(case.patient, None if case.patient else case.id) for case in self.patients})
        counts = (
            f"{slides} slides of {patients} patients"
            if self.by_slide
            else f"{patients} patients with {slides} slides"
        )
        return [
            *describe_left_out(self.patients_left_out, "slides" if self.by_slide else "patients"),
            *describe_left_out(self.slides_left_out, "slides"),
            f"Matched  {counts} ({describe_strata(self.patients)})",
        ]


def match_cohort(
    labelled: Labels | Iterable[Case],
    slides: "Store | Roster | Iterable[str]",
    rule: SlideRule | None = None,
    unusable: Mapping[str, str] | None = None,
    owners: Mapping[str, str] | None = None,
    contents: Mapping[str, Iterable[str | None]] | None = None,
) -> Cohort:
    """Give each labelled case its slides, and its unit.

    `slides` is a store, or ids. A store knows the other three: why some slides are `unusable`, the patients
    who are their `owners`, and the `contents` by which copies are known.
    """
    rule, unusable = rule or SlideRule(), dict(unusable or {})
    table = labelled if isinstance(labelled, Labels) else None
    cases = labelled.patients if isinstance(labelled, Labels) else list(labelled)
    if isinstance(slides, featurestore.Store):
        unusable, contents = unusable_slides(slides) | unusable, contents_of(slides.records)
        slides = slides.roster
    elif isinstance(slides, Mapping) and all(hasattr(each, "content") for each in slides.values()):
        contents = contents_of(slides)
        owners = owners or {slide: record.patient for slide, record in slides.items() if record.patient}
    roster = slides if isinstance(slides, Roster) else Roster(slides, owners)
    by_slide, rule = bool(table and table.by_slide), rule.under(table) if table else rule
    if by_slide and rule.first_slide_only:
        raise UsageError("--first-slide chooses among a patient's slides, and these labels go by slide.")

    by_name = roster.slides_named(name for case in cases for name in case.slides)
    by_patient = slides_of_patients((case.id for case in cases if not case.slides), roster, LabelColumns())
    matched = []
    claimed: dict[str, str] = {}
    cases_left_out: dict[str, list[str]] = defaultdict(list)
    slides_left_out = defaultdict(
        list, {k: list(v) for k, v in (table.slides_left_out if table else {}).items()}
    )
    for case in cases:
        found = (
            [slide for name in case.slides for slide in by_name[name]] if case.slides else by_patient[case.id]
        )
        slides_left_out["in the table, but not in the set"] += [n for n in case.slides if not by_name[n]]
        kept: list[str] = []
        for slide in dict.fromkeys(found):
            if claimed.setdefault(slide, case.id) != case.id:
                raise FeatureStoreError(f"Both {claimed[slide]} and {case.id} have the slide {slide}.")
            reason = rule.objection(slide) or unusable.get(slide)
            if reason := reason or ("not the patient's first" if kept and rule.first_slide_only else None):
                slides_left_out[reason].append(slide)
            else:
                kept.append(slide)
        if kept:
            matched.append(replace(case, slides=tuple(kept)))
        elif not (by_slide and found):
            cases_left_out["no usable slide" if found else "no slide in the set"].append(case.id)
    accounted = {*claimed, *(slide for own in slides_left_out.values() for slide in own)}
    slides_left_out["no label"] += [slide for slide in roster.slides if slide not in accounted]
    left_out = {reason: own for reason, own in slides_left_out.items() if own}
    if not matched:
        details = describe_left_out(cases_left_out, "patients") + describe_left_out(left_out, "slides")
        raise FeatureStoreError(
            "No patient has a usable slide. A label table needs a column of slide ids, unless its patients "
            "are named by barcodes, or by a --slide-table at ingest. --slide-column and --patient-column say "
            "what a column holds.\n" + "\n".join(details)
        )
    return Cohort(with_units(matched, roster, contents or {}), dict(cases_left_out), left_out, by_slide)


def contents_of(records: "Mapping[str, SlideRecord]") -> dict[str, tuple[str | None, ...]]:
    """Copies have the same file or, where features were imported, the same features."""
    return {slide: (record.fingerprint, record.content, record.checksum) for slide, record in records.items()}


def unusable_slides(store: "Store", level_sets: Sequence[Sequence[float]] = ()) -> dict[str, str]:
    """With the reason. Each of `level_sets` is what one model reads, so that all models see one cohort."""
    unusable: dict[str, str] = {}
    is_filtered = store.patch_filter != PatchFilter()
    for slide, record in store.records.items():
        facts = store.facts[slide]
        true_mpp = float(facts.get("mpp") or (record.mpp_source == "user" and facts.get("fallback_mpp")) or 0)
        if slide in store.excluded:
            unusable[slide] = "excluded with `fs exclude`"
        elif record.status != "done":
            unusable[slide] = f"{record.status} in the set"
        elif record.is_lost and store.patients and not record.patient:
            unusable[slide] = "its record is lost, and with it its patient"
        elif record.fingerprint and true_mpp and abs((record.mpp or 0) / true_mpp - 1) > _MAX_SCALE_ERROR:
            unusable[slide] = "its scale was corrected after it was embedded; ingest it again"
        for levels in level_sets if slide not in unusable else ():
            if not (held := set(levels) & set(record.magnifications)):
                unusable[slide] = f"no patches at {format_levels(levels)}"
            # Coarse patches pass a filter on sharpness even where every fine one is blurred.
            elif is_filtered and max(held) not in store.magnifications(slide):
                unusable[slide] = f"no patches at {format_levels([max(held)])} pass the filter"
    return unusable
