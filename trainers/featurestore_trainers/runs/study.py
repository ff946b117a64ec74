"""The cases and folds that all the models of one command share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from featurestore import Roster

from ..cohort.cases import Case, Labels
from ..cohort.folds import Fold, make_folds, refuse_suspected_leaks
from ..cohort.matching import Cohort
from ..cohort.splits import read_splits
from ..tasks import Task
from ..training.plan import check_learnable
from .folder import Run
from .options import DEFAULT_FOLDS, TrainOptions


@dataclass(frozen=True)
class Study:
    task: Task
    cases: list[Case]
    folds: list[Fold]

    @property
    def slides(self) -> list[str]:
        return [slide for case in self.cases for slide in case.slides]


def divide(
    cohort: Cohort,
    table: Labels,
    kind: type[Task],
    roster: Roster,
    options: TrainOptions,
    begun: Run | None,
    tell: Callable[..., None],
) -> Study:
    """Draw or read the folds, and refuse those that could leak or cannot be learned from."""
    folds = None
    if options.splits:
        folds = read_splits(options.splits, cohort.patients, roster, options.splits_by, tell)
        cohort = _as_listed(cohort, folds)
    task = kind.of(cohort.patients)
    cohort = replace(cohort, patients=task.prepared(cohort.patients))
    tell(*cohort.describe())
    if folds is None:
        folds = _drawn_folds(
            cohort, DEFAULT_FOLDS if options.folds is None else options.folds, options.seed, begun
        )
    if not begun:
        refuse_suspected_leaks(folds, table.suspicions)
    tell(*_describe_folds(folds, cohort, table.noun))
    check_learnable(cohort.patients, folds, task)
    return Study(task, cohort.patients, folds)


def _as_listed(cohort: Cohort, folds: Sequence[Fold]) -> Cohort:
    used = {name for fold in folds for name in fold.train + fold.validation + fold.test}
    crossing = {name for fold in folds for name in fold.overlap} - used
    left_out = {
        "on the wrong side of a split": sorted(crossing),
        "in no split file": [case.id for case in cohort.patients if case.id not in used | crossing],
    }
    kept = [case for case in cohort.patients if case.id in used]
    return replace(cohort, patients=kept, patients_left_out=cohort.patients_left_out | left_out)


def _drawn_folds(cohort: Cohort, count: int, seed: int, begun: Run | None) -> list[Fold]:
    """A run of format 1 goes on with its own folds, however they would be drawn today."""
    ids = {case.id for case in cohort.patients}
    if begun and (begun.settings.format, begun.fold_count, set(begun.patients)) == (1, count, ids):
        return begun.settings.folds
    return make_folds(cohort.patients, count, seed)


def _describe_folds(folds: Sequence[Fold], cohort: Cohort, noun: str) -> list[str]:
    lines = [f"Folds    {len(folds)}, testing {', '.join(str(len(fold.test)) for fold in folds)} {noun}"]
    if (units := len({case.unit_name for case in cohort.patients})) < len(cohort.patients):
        lines[0] += f". Those with a patient, group or slide in common stay together, in {units} units"
    if any(fold.overlap for fold in folds):
        counts = ", ".join(str(len(fold.overlap)) for fold in folds)
        lines.append(
            "Overlap  Some patients, or copies of their slides, are on two sides. Not learned from, by "
            f"fold: {counts}"
        )
    return lines
