"""What the text in a column means: missing, a number, an event, a class."""

import math
import re
from collections import Counter, defaultdict
from unicodedata import normalize

from featurestore import Sheet, as_number, is_missing, plain_name

_FLAGS = {"true": True, "yes": True, "y": True, "false": False, "no": False, "n": False}
_OUTCOMES = {
    **dict.fromkeys(
        ["dead", "deceased", "died", "event", "recurredprogressed", "progression", "deadwithtumor"], True
    ),
    **dict.fromkeys(["alive", "living", "censored", "diseasefree", "aliveordeadtumorfree"], False),
}


def read_numbers(sheet: Sheet, column: int) -> list[float | None]:
    """The column as a whole decides whether its commas and dots mark decimals or thousands."""
    texts = [
        None
        if _is_no_value(cells[column])
        else re.sub(r"(?<=\d)[\s'\u2019](?=\d{3})", "", cells[column]).replace("\u2212", "-")
        for _, cells in sheet.rows
    ]
    numbered = [(row, text) for (row, _), text in zip(sheet.rows, texts, strict=True) if text]
    decimal = _decimal_mark(sheet, column, numbered)
    thousands = "," if decimal == "." else "."
    grouped = re.compile(rf"[+-]?\d{{1,3}}(\{thousands}\d{{3}})+(\{decimal}\d*)?")

    def number(row: int, text: str) -> float:
        value = (
            as_number(text.replace(thousands, ""))
            if thousands not in text or grouped.fullmatch(text)
            else None
        )
        if value is None or not math.isfinite(value):
            raise sheet.error(row, column, f"{text!r} is not a number like the others in its column.")
        return value

    return [
        None if text is None else number(row, text) for (row, _), text in zip(sheet.rows, texts, strict=True)
    ]


def _is_no_value(text: str) -> bool:
    """Where a number or an event should be, anything in square brackets is a remark in its place."""
    return is_missing(text) or re.fullmatch(r"\[[^\d]*\]", text) is not None


def _decimal_mark(sheet: Sheet, column: int, numbered: list[tuple[int, str]]) -> str:
    unclear = None
    for row, text in numbered:
        marks = re.findall(r"[.,]", text)
        if len(marks) == 1 and re.fullmatch(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", text):
            unclear = unclear or (row, text, marks[0])
        elif marks:
            last = str(marks[-1])
            return last if marks.count(last) == 1 else ".,".replace(last, "")
    if unclear is None:
        return "."
    row, text, mark = unclear
    # Thousands are marked only from 1000 up, so they come with plain smaller numbers. Decimal commas come
    # with semicolons, where a dot is not to be trusted.
    is_alone = all(mark in other for _, other in numbered)
    if mark == "." and (sheet.separator != ";" or is_alone):
        return "."
    if is_alone and sheet.separator == ";":
        return ","
    raise sheet.error(
        row,
        column,
        f"{text!r} could be a decimal or thousands. Save the column without thousands separators, "
        "or with other than three decimals.",
    )


def read_events(sheet: Sheet, column: int, marks_censoring: bool = False) -> list[bool | None]:
    def event(row: int, text: str) -> bool | None:
        if _is_no_value(text):
            return None
        word = plain_name(re.sub(r"^[01]\s*:", "", text))
        if word in _OUTCOMES:
            if marks_censoring:
                raise sheet.error(row, column, f"{text!r} names an outcome. Give this column as --event.")
            return _OUTCOMES[word]
        flag = _FLAGS.get(word, as_number(text))
        if flag not in (0, 1):
            raise sheet.error(
                row, column, f"{text!r} is not 0 or 1, true or false, yes or no, dead or alive."
            )
        return bool(flag) != marks_censoring

    return [event(row, cells[column]) for row, cells in sheet.rows]


def class_key(text: str) -> str:
    """Equal for spellings of one class: `LUAD` and `luad`, `1` and `1.0`."""
    number = as_number(text)
    return (
        " ".join(normalize("NFKC", text).casefold().split()).rstrip(".")
        if number is None
        else f"{number:.15g}"
    )


def read_texts(sheet: Sheet, column: int) -> list[str | None]:
    """None where a value is missing. A dash is a grade in a column of `-`, `+` and `++`."""
    texts = [cells[column] for _, cells in sheet.rows]
    kinds = {text.casefold() for text in texts}
    has_plus = any(re.fullmatch(r"\++|\+/-|±", kind) for kind in kinds)
    is_scored_from_one = "1+" in kinds and not kinds & {"0", "0+", "neg", "negative"}
    grades = {"-"} if has_plus or is_scored_from_one else set()
    if {"-", "++"} <= kinds:
        grades.add("--")
    return [None if is_missing(text) and text not in grades else text for text in texts]


def read_classes(sheet: Sheet, column: int) -> list[str | None]:
    """Each class under its commonest spelling."""
    texts = read_texts(sheet, column)
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for text in filter(None, texts):
        spellings[class_key(text)][text if as_number(text) is None else class_key(text)] += 1
    names = {key: min(counts, key=lambda text: (-counts[text], text)) for key, counts in spellings.items()}
    return [text and names[class_key(text)] for text in texts]
