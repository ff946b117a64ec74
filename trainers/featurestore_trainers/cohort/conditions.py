"""`--where`: which rows belong to the cohort."""

import operator
import re

from featurestore import FeatureStoreError, Sheet, UsageError, as_number, is_missing, nearest_names

from .values import class_key, read_numbers

_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def parse_condition(condition: str) -> tuple[str, str, str]:
    """The column, the operator and the value."""
    match = re.fullmatch(r"\s*(.+?)\s*(!=|<=|>=|==?|~|<|>)\s*(.+?)\s*", condition)
    if not match or (match[2] in _COMPARISONS and as_number(match[3]) is None):
        raise UsageError(
            f"--where takes COLUMN=A|B, COLUMN!=A, COLUMN~PART or COLUMN>=NUMBER, not {condition!r}."
        )
    return match[1], match[2], match[3]


def rows_meeting(sheet: Sheet, condition: str) -> list[bool]:
    """Text is compared without regard to case, and a missing value meets no condition."""
    name, sign, value = parse_condition(condition)
    column = sheet.column(name)
    texts = [cells[column] for _, cells in sheet.rows]
    options = [option.strip().strip("'\"") for option in value.split("|")]
    if sign in _COMPARISONS:
        bound = as_number(value) or 0
        met = [
            number is not None and _COMPARISONS[sign](number, bound) for number in read_numbers(sheet, column)
        ]
    elif sign == "~":
        met = [any(option.casefold() in text.casefold() for option in options) for text in texts]
    else:
        keys = set(map(class_key, options))
        met = [(class_key(text) in keys) != (sign == "!=") and not is_missing(text) for text in texts]
    if not any(met):
        nearest = nearest_names(options[0], set(filter(None, texts)))
        raise FeatureStoreError(f"No row of {sheet.path} has {condition}. The nearest values: {nearest}.")
    return met
