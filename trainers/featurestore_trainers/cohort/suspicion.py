"""Signs that slides whose patients are unknown do share them."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from statistics import median

from featurestore import Sheet, is_missing

from .cases import Case, Suspicion, some_of

# Patients have a few slides each. Larger groups are classes, batches or years.
_MAX_USUAL_SLIDES, _MAX_SLIDES, _MIN_PATIENTS = 8, 50, 4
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
_LAST_PART = r".*[-_. ](.+)"


def suspect_shared_patients(
    sheet: Sheet, rows_of: Mapping[str, Sequence[int]], cases: Sequence[Case], used: Collection[int | None]
) -> list[Suspicion]:
    """Every group has a case whose patient is unknown. Columns that are `used` already are no evidence."""
    return [*_by_columns(sheet, rows_of, cases, used), *_by_stems(cases)]


def _by_columns(
    sheet: Sheet, rows_of: Mapping[str, Sequence[int]], cases: Sequence[Case], used: Collection[int | None]
) -> Iterator[Suspicion]:
    for column, name in enumerate(sheet.header):
        if column in used or not name or _NAMES_A_PLACE.search(name):
            continue
        values = [(sheet.rows[rows_of[case.id][0]][1][column], case) for case in cases]
        is_named = bool(_NAMES_SOMEONE.search(name))
        groups = _shared([(text, case) for text, case in values if not is_missing(text)], is_named)
        if groups and (is_named or _outcomes_agree(groups, cases)):
            evidence = f"The column {name!r} puts slides together, such as {some_of(_ids(groups)[0])}"
            yield Suspicion(evidence, f"--patient-column {name!r}", _ids(groups))


def _by_stems(cases: Sequence[Case]) -> Iterator[Suspicion]:
    for pattern in (*_STEM_PATTERNS, _LAST_PART):
        stem_of = re.compile(pattern).match
        matches = [(stem_of(slide), slide, case) for case in cases for slide in case.slides]
        stems = [((match[1] if match else slide).casefold(), case) for match, slide, case in matches]
        kinds = {stem for stem, _ in stems}
        groups = _shared(stems, len(kinds) >= 2 * _MIN_PATIENTS and all(re.search(r"\d", k) for k in kinds))
        # Names such as tumour_1 and normal_1 start with their class, and end with a mere count.
        is_by_class = len(kinds) <= len({case.label for case in cases})
        if groups and not is_by_class and (pattern != _LAST_PART or _outcomes_agree(groups, cases)):
            evidence = f"The slides' ids fall into groups, such as {some_of(_ids(groups)[0])}"
            yield Suspicion(evidence, f"--patient-pattern '{pattern}'", _ids(groups))


def _shared(values: Sequence[tuple[str, Case]], looks_like_ids: bool) -> list[list[Case]]:
    """The cases that share a value, if the values are as many and as thinly spread as patients."""
    groups: dict[str, dict[str, Case]] = defaultdict(dict)
    for value, case in values:
        groups[value][case.id] = case
    sizes = [len(group) for group in groups.values() for _ in group]
    if len(groups) < _MIN_PATIENTS or median(sizes) > (_MAX_SLIDES if looks_like_ids else _MAX_USUAL_SLIDES):
        return []
    shared = [list(group.values()) for group in groups.values() if len(group) > 1]
    return [group for group in shared if any(case.patient is None for case in group)]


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
