"""`--where`: which rows belong to the cohort."""

import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass

from featurestore import FeatureStoreError, Sheet, UsageError, as_number, hospital_of, nearest_names

from .sites import site_codes
from .values import class_key, read_numbers, read_texts

# As the only condition, it stands for none, and so replaces those that a run was trained under.
EVERY_ROW = "all"
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_USAGE = "--where takes COLUMN=A|B, COLUMN!=A, COLUMN~PART, COLUMN!~PART or COLUMN>=NUMBER"
# Headers match whatever their punctuation, which would swallow other languages' signs for "not".
_STRAY_SIGN = re.compile(r"^[!~^¬-]|[!~^¬/]$")


@dataclass(frozen=True)
class Condition:
    text: str
    column: str
    sign: str
    options: list[str]


def parse_condition(text: str) -> Condition:
    match = re.fullmatch(r"\s*(.+?)\s*(!=|!~|<=|>=|==?|~|<|>)\s*(.+?)\s*", text)
    if not match or (match[2] in _COMPARISONS and as_number(match[3]) is None):
        raise UsageError(f"{_USAGE}, not {text!r}.")
    options = [option.strip().strip("'\"") for option in match[3].split("|")]
    if not all(options):
        raise UsageError(f"{_USAGE}, and {text!r} has an empty value.")
    for option in options if "~" not in match[2] else ():
        if re.fullmatch(r"[+-]?[1-9]\d{0,2}(,\d{3}|\.000)", option):
            raise UsageError(
                f"In {text!r}, {option} could be a decimal or thousands. Write it without separators, or "
                "with a dot and other than three decimals."
            )
    return Condition(text, match[1], match[2], options)


def rows_meeting(sheet: Sheet, text: str, names: Sequence[str], is_strict: bool = True) -> list[bool]:
    """Text is compared without regard to case, and a missing value meets no condition.

    `names` are the rows' patients or slides, whose barcodes give `site`. If `is_strict`, a value that no row
    has is taken for a slip.
    """
    condition = parse_condition(text)
    if _STRAY_SIGN.search(condition.column) and condition.column not in sheet.header:
        raise UsageError(f"{_USAGE}, not {text!r}.")
    if compare := _COMPARISONS.get(condition.sign):
        bound, numbers = (
            as_number(condition.options[0]) or 0,
            read_numbers(sheet, sheet.column(condition.column)),
        )
        met = [number is not None and compare(number, bound) for number in numbers]
    else:
        spellings = _spellings(sheet, condition.column, names)
        hits = {option: _hits(spellings, option, "~" in condition.sign) for option in condition.options}
        if is_strict and (absent := [option for option, own in hits.items() if not any(own)]):
            nearest = nearest_names(absent[0], {each for own in spellings for each in own})
            raise FeatureStoreError(
                f"No row of {sheet.path} has {absent[0]!r} in {condition.column}, as --where {text} "
                f"expects. The nearest values: {nearest}."
            )
        is_negated = condition.sign.startswith("!")
        met = [
            bool(own) and any(hit) != is_negated for own, *hit in zip(spellings, *hits.values(), strict=True)
        ]
    if not any(met):
        raise FeatureStoreError(f"No row of {sheet.path} has {text}.")
    return met


def _spellings(sheet: Sheet, column: str, names: Sequence[str]) -> list[tuple[str, ...]]:
    """Each row's value. A TCGA site goes by its code or by its hospital's name."""
    if codes := site_codes(sheet, column, names):
        return [(code, hospital_of(code)) if code else () for code in codes]
    return [(text,) if text else () for text in read_texts(sheet, sheet.column(column))]


def _hits(spellings: Sequence[tuple[str, ...]], option: str, is_part: bool) -> list[bool]:
    key = option.casefold() if is_part else class_key(option)
    verdicts = {
        own: any(key in each.casefold() if is_part else key == class_key(each) for each in own)
        for own in set(spellings)
    }
    return [verdicts[own] for own in spellings]
