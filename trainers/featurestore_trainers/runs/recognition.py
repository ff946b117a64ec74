"""Which of the slides being predicted a run has met before."""

import re
from collections.abc import Iterable, Mapping

from featurestore import Roster, barcode_patient, loose_id, patient_key

from ..cohort.cases import Case
from .folder import Run

# Two hospitals can both have an `s0` or a `17`, but hardly the same accession number.
_DIGITS_OF_A_UNIQUE_ID = 5


class Recogniser:
    """`contents` gives each slide's fingerprint and the names of its features, as far as they are known.

    Equal contents always count. Equal ids count if `shares_ids`. By default they do, unless some slide has
    one of the run's ids and other contents, which shows that these slides were numbered apart from the run's.
    """

    def __init__(
        self,
        run: Run,
        roster: Roster,
        contents: Mapping[str, Iterable[str | None]],
        shares_ids: bool | None = None,
    ) -> None:
        self._run, self._roster = run, roster
        by_content: dict[str, list[str]] = {}
        for slide, then in run.settings.contents.items():
            for mark in filter(None, (then.fingerprint, then.features)):
                by_content.setdefault(mark, []).append(slide)
        by_name = {loose_id(slide): slide for slide in run.case_of_slide}
        unplaced = set(run.settings.fingerprints)
        self.originals: dict[str, list[str]] = {}
        self._unplaced_copies: set[str] = set()
        namesakes = {}
        for slide in roster.slides:
            marks, namesake = set(filter(None, contents.get(slide, ()))), by_name.get(loose_id(slide))
            self.originals[slide] = [each for mark in marks for each in by_content.get(mark, [])]
            # Format 1 lists fingerprints without their slides, and none for imported features.
            if namesake and (marks & unplaced or not (by_content or unplaced)):
                self.originals[slide] = [namesake]
            elif marks & unplaced:
                self._unplaced_copies.add(slide)
            elif namesake and not self.originals[slide]:
                namesakes[slide] = namesake
        # A slide that was scanned again is no sign of other numbering, among many that are the run's own.
        own = sum(slide in originals for slide, originals in self.originals.items())
        self._is_told = shares_ids is not None
        self._shares_ids = len(namesakes) <= own if shares_ids is None else shares_ids
        self.strangers = [slide for slide in namesakes if not self._id_counts(slide)]
        self.originals |= {slide: [name] for slide, name in namesakes.items() if self._id_counts(slide)}

    def case_of(self, slide: str) -> Case | None:
        """The run's case that has this very slide, under this id."""
        named = [each for each in self.originals.get(slide, []) if loose_id(each) == loose_id(slide)]
        return self._run.case_of_slide[named[0]] if named else None

    def seen(self, cases: Iterable[Case], folds: Iterable[int]) -> set[str]:
        """The cases whose patient or slide one of these folds was trained or validated on."""
        run, cases = self._run, list(cases)
        learned = [
            run.patients[name]
            for n in folds
            for name in run.settings.folds[n].train + run.settings.folds[n].validation
        ]
        slides = {slide for case in learned for slide in case.slides}
        patients = {patient_key(name) for case in learned for name in _patients_of(case)}

        def is_met(slide: str) -> bool:
            return slide in self._unplaced_copies or not slides.isdisjoint(self.originals[slide])

        def is_known(patient: str | None) -> bool:
            return bool(patient and patient_key(patient) in patients and self._id_counts(patient))

        met_patients = {self._roster.patient_of(slide) for slide in self._roster.slides if is_met(slide)} - {
            None
        }
        units = set()
        for case in cases:
            owners = {
                case.patient,
                *map(self._roster.patient_of, case.slides),
                *map(barcode_patient, case.slides),
            }
            if pattern := run.settings.columns.patient_pattern:
                owners |= {match[1] for slide in case.slides if (match := re.match(pattern, slide))}
            if any(map(is_met, case.slides)) or owners & met_patients or any(map(is_known, owners)):
                units.add(case.unit_name)
        return {case.id for case in cases if case.unit_name in units}

    def _id_counts(self, name: str) -> bool:
        is_long = not self._is_told and len(re.findall(r"\d", name)) >= _DIGITS_OF_A_UNIQUE_ID
        return self._shares_ids or is_long or barcode_patient(name) is not None


def _patients_of(case: Case) -> list[str]:
    return list(filter(None, (case.known_patient, *map(barcode_patient, case.slides))))
