"""Signs that slides whose patients are unknown do share them."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from statistics import median

from featurestore import Sheet, is_missing

from .cases import Case, Suspicion, some_of

# Patients have a few slides each. Larger groups are classes, batches or years.
_MAX_USUAL_SLIDES, _MIN_PATIENTS = 8, 4
_MAX_CHANCE = 1e-3
_NAMES_SOMEONE = re.compile(
    r"patient|subj|particip|person|donor|individual|animal|mouse|accession|specimen|block|\bcase"
    r"|(?:\b|_)(?:id|nr|no|number)\b",
    re.IGNORECASE,
)
_NAMES_A_PLACE = re.compile(
    r"site|batch|cent(er|re)|hospital|scanner|fold|split|stain|class|label", re.IGNORECASE
)
# An id's first one to four parts, the id less its last part, and a number less a block's letter.
_STEM_PATTERNS = (
    r"([^-_. ]+)[-_. ]",
    *(rf"((?:[^-_. ]+[-_. ]+){{{count}}}[^-_. ]+)[-_. ]" for count in (1, 2, 3)),
    r"(.+)[-_. ]",
    r"(\D*\d+)[A-Za-z]{1,2}\d{0,2}$",
)


def suspect_shared_patients(
    sheet: Sheet, rows_of: Mapping[str, Sequence[int]], unknown: Sequence[Case], used: Collection[int | None]
) -> list[Suspicion]:
    """Among the cases whose patients are `unknown`. Columns that are `used` already are no evidence."""
    return [*_by_columns(sheet, rows_of, unknown, used), *_by_stems(unknown)]


def _by_columns(
    sheet: Sheet, rows_of: Mapping[str, Sequence[int]], cases: Sequence[Case], used: Collection[int | None]
) -> Iterator[Suspicion]:
    for column, name in enumerate(sheet.header):
        if column in used or not name or _NAMES_A_PLACE.search(name):
            continue
        values = {case.id: sheet.rows[rows_of[case.id][0]][1][column] for case in cases}
        groups = _shared(cases, {key: text for key, text in values.items() if not is_missing(text)})
        if groups and (_NAMES_SOMEONE.search(name) or _outcomes_agree(groups, cases)):
            evidence = f"The column {name!r} puts slides together, such as {some_of(_ids(groups)[0])}"
            yield Suspicion(evidence, f"--patient-column {name!r}", _ids(groups))


def _by_stems(cases: Sequence[Case]) -> Iterator[Suspicion]:
    for pattern in _STEM_PATTERNS:
        matches = {case.id: re.match(pattern, case.id) for case in cases}
        stems = {key: (match[1] if match else key).casefold() for key, match in matches.items()}
        # Names such as tumour_1 and normal_1 start with their class.
        is_by_class = len(set(stems.values())) <= len({case.label for case in cases})
        if not is_by_class and (groups := _shared(cases, stems)):
            evidence = f"The slides' ids fall into groups, such as {some_of(_ids(groups)[0])}"
            yield Suspicion(evidence, f"--patient-pattern '{pattern}'", _ids(groups))


def _shared(cases: Sequence[Case], values: Mapping[str, str]) -> list[list[Case]]:
    """The cases that share a value, if the values are as many and as thinly spread as patients."""
    groups = defaultdict(list)
    for case in cases:
        if case.id in values:
            groups[values[case.id]].append(case)
    sizes = [len(group) for group in groups.values() for _ in group]
    if len(groups) < _MIN_PATIENTS or median(sizes) > _MAX_USUAL_SLIDES:
        return []
    return [group for group in groups.values() if len(group) > 1]


def _outcomes_agree(groups: Sequence[Sequence[Case]], cases: Sequence[Case]) -> bool:
    """Whether each group has one outcome, where chance would hardly give that."""

    def outcome(case: Case) -> object:
        return case.label, case.time, case.event

    if any(len(set(map(outcome, group))) > 1 for group in groups):
        return False
    counts = Counter(map(outcome, cases))
    log_chance = sum((len(group) - 1) * math.log(counts[outcome(group[0])] / len(cases)) for group in groups)
    return log_chance < math.log(_MAX_CHANCE)


def _ids(groups: Sequence[Sequence[Case]]) -> list[list[str]]:
    return [[case.id for case in group] for group in groups]
