"""Joining labels to the slides that have features."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from featurestore import FeatureStoreError, barcode_patient, loose_id

from .cases import Patient, describe_left_out, describe_strata

_TCGA_SAMPLE = re.compile(r"TCGA-\w\w-\w{4}-(\d\d)[A-Z]?(?:-\w+-([A-Z]{2}))?", re.IGNORECASE)


@dataclass(frozen=True)
class SlideRule:
    """Which of a patient's slides are pooled into their one prediction."""

    include_frozen: bool = False
    include_normal: bool = False
    first_slide_only: bool = False

    def objection(self, slide: str) -> str | None:
        sample = _TCGA_SAMPLE.match(slide)
        if sample and sample[1].startswith("1") and not self.include_normal:
            return "normal tissue; --include-normal keeps them"
        if sample and (sample[2] or "").upper() in ("TS", "BS", "MS") and not self.include_frozen:
            return "frozen section; --include-frozen keeps them"
        return None


@dataclass(frozen=True)
class Cohort:
    patients: list[Patient]
    patients_left_out: dict[str, list[str]] = field(default_factory=dict)
    slides_left_out: dict[str, list[str]] = field(default_factory=dict)

    def describe(self) -> list[str]:
        slides = sum(len(patient.slides) for patient in self.patients)
        return [
            *describe_left_out(self.patients_left_out, "patients"),
            *describe_left_out(self.slides_left_out, "slides"),
            f"Matched  {len(self.patients)} patients with {slides} slides ({describe_strata(self.patients)})",
        ]


def match_cohort(
    labelled: Iterable[Patient],
    slides: Iterable[str],
    rule: SlideRule | None = None,
    unusable: Mapping[str, str] | None = None,
    owners: Mapping[str, str] | None = None,
) -> Cohort:
    """Give each labelled patient their slides.

    `unusable` maps slides that lack features to the reason, and `owners` maps slides to their patients.
    """
    rule, unusable = rule or SlideRule(), unusable or {}
    known = sorted(slides)
    by_name: dict[str, list[str]] = defaultdict(list)
    for slide in known:
        # A table may name a slide in full, without TCGA's trailing UUID, or by its patient.
        barcode = barcode_patient(slide)
        for name in {slide, *((barcode, slide.partition(".")[0], slide[:15], slide[:16]) if barcode else ())}:
            by_name[loose_id(name)].append(slide)
        if owners and slide in owners:
            by_name[loose_id(owners[slide])].append(slide)

    patients = []
    patients_left_out: dict[str, list[str]] = defaultdict(list)
    slides_left_out: dict[str, list[str]] = defaultdict(list)
    claimed = set()
    for patient in labelled:
        found = []
        for name in patient.slides or [patient.id]:
            matches = by_name.get(loose_id(name), [])
            found += [name] if name in matches else matches
            if not matches and patient.slides:
                slides_left_out["in the table, but not in the set"].append(name)
        claimed.update(found)
        kept: list[str] = []
        for slide in dict.fromkeys(found):
            reason = rule.objection(slide) or unusable.get(slide)
            if reason := reason or ("not the patient's first" if kept and rule.first_slide_only else None):
                slides_left_out[reason].append(slide)
            else:
                kept.append(slide)
        if kept:
            patients.append(replace(patient, slides=tuple(kept)))
        else:
            patients_left_out["no usable slide" if found else "no slide in the set"].append(patient.id)
    slides_left_out["no label"] = [slide for slide in known if slide not in claimed]
    if not patients:
        details = describe_left_out(patients_left_out, "patients")
        raise FeatureStoreError(
            "No patient has a usable slide. A label table needs a column of slide ids, unless its patients "
            "are named by TCGA or CPTAC barcodes, or by a --slide-table at ingest.\n"
            + "\n".join(details + describe_left_out(slides_left_out, "slides"))
        )
    return Cohort(patients, dict(patients_left_out), dict(slides_left_out))
