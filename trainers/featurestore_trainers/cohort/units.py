"""Who must stay together: cases that share a patient, a group, or a copy of a slide."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

from featurestore import Roster, barcode_patient, patient_key

from .cases import Case


def with_units(
    cases: Sequence[Case], roster: Roster, contents: Mapping[str, Iterable[str | None]]
) -> list[Case]:
    """Every source of patients counts: the table, the store and barcodes. Links also chain."""
    parents: dict[Hashable, Hashable] = {}

    def root(node: Hashable) -> Hashable:
        while (parent := parents.setdefault(node, node)) != node:
            parents[node] = parents[parent]
            node = parent
        return node

    def join(node: Hashable, others: Iterable[Hashable]) -> None:
        for other in others:
            parents[root(other)] = root(node)

    # Slides without a label count too, as one can be the copy that joins two patients.
    for slide in roster.slides:
        patients = filter(None, (roster.patient_of(slide), barcode_patient(slide)))
        join(("slide", slide), (("patient", patient_key(patient)) for patient in patients))
        join(("slide", slide), (("content", mark) for mark in contents.get(slide, ()) if mark))
    for case in cases:
        join(("case", case.id), (("slide", slide) for slide in case.slides))
        join(("case", case.id), [("patient", patient_key(case.patient))] if case.patient else [])
        join(("case", case.id), [("group", case.group)] if case.group else [])

    names: dict[Hashable, str] = {}
    for case in sorted(cases, key=lambda case: case.id):
        names.setdefault(root(("case", case.id)), case.group or case.id)
    return [replace(case, unit=names[root(("case", case.id))]) for case in cases]
