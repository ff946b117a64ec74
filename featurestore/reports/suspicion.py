"""What looks wrong with a slide, by itself or beside its cohort. Weights run from 0 to 100."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.grid import MPP_AT_1X
from .surveying import Survey

FLAGGED_FROM = 15
_MIN_COHORT = 8
_NEIGHBOURS = 5
_MAX_COPY_DIFFERENCE = 0.025

Finding = tuple[Survey, str, float, str]
"""The slide, the kind of finding, its weight and its words."""


def add_findings(surveys: Sequence[Survey]) -> None:
    """What most slides share is the cohort's nature rather than one slide's fault, and weighs less."""
    findings = [
        *(finding for survey in surveys for finding in _by_itself(survey)),
        *_beside_the_cohort(surveys),
        *_copies(surveys),
        *_outliers(surveys),
    ]
    prevalence = Counter(kind for _, kind, _, _ in findings)
    for survey, kind, weight, words in findings:
        damping = 1 if kind == "status" else 1 - 0.7 * (prevalence[kind] - 1) / len(surveys)
        survey.findings.append((weight * damping, words))
    for survey in surveys:
        survey.findings.sort(reverse=True)


def nearest_rows(rows: NDArray[Any], count: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """The distances and numbers of each row's nearest others."""
    squares, distances, numbers = (rows**2).sum(1), [], []
    for block in np.array_split(np.arange(len(rows)), 1 + len(rows) // 512):
        gaps = squares[block, None] + squares - 2 * rows[block] @ rows.T
        gaps[np.arange(len(block)), block] = np.inf
        nearest = np.argpartition(gaps, range(count), axis=1)[:, :count]
        numbers.append(nearest)
        distances.append(np.take_along_axis(gaps, nearest, 1).clip(0) ** 0.5)
    return np.concatenate(distances), np.concatenate(numbers)


def standardised_means(surveys: Sequence[Survey]) -> tuple[list[Survey], NDArray[Any]]:
    placed = [survey for survey in surveys if survey.mean is not None]
    if not placed:
        return [], np.empty((0, 0))
    means = np.array([survey.mean for survey in placed])
    spread = means.std(0)
    # A dimension that barely varies must not be blown up.
    return placed, (means - means.mean(0)) / spread.clip(max(0.3 * spread.mean(), 1e-12))


def _by_itself(survey: Survey) -> Iterator[Finding]:
    record = survey.record
    if record.status != "done":
        words = f"{record.status.title()}: {record.reason}"
        yield survey, "status", 200 if record.status == "failed" else 150, words
    if survey.ink_share and survey.ink_share > 0.05:
        words = f"Much ink: {survey.ink_share:.0%} of ink and tissue"
        yield survey, "ink", min(75, 35 + 120 * survey.ink_share), words
    if survey.blurred_share and survey.blurred_share > 0.2:
        words = f"Blurred: {survey.blurred_share:.0%} of patches"
        yield survey, "blur", 40 + 40 * survey.blurred_share, words
    if record.lost_patches:
        yield survey, "damage", 55, f"Damaged tiles cost {len(record.lost_patches)} patches"
    if not record.mpp or not record.fingerprint:
        return
    used = f"{record.mpp:.3g} µm/px"
    if record.mpp_source == "user" and record.header_mpp and abs(record.header_mpp / record.mpp - 1) > 0.1:
        yield survey, "override", 60, f"Scale overridden: {used}, where the file says {record.header_mpp:.3g}"
    elif record.mpp_source != "header" and not record.header_mpp:
        yield survey, "no scale", 20, f"Scale not in the file: {used}, from the {record.mpp_source}"
    if record.objective_power and not 1 / 1.4 < record.objective_power * record.mpp / MPP_AT_1X < 1.4:
        words = f"Scale of {used} contradicts the {record.objective_power:g}× objective"
        yield survey, "objective", 60, words


def _beside_the_cohort(surveys: Sequence[Survey]) -> Iterator[Finding]:
    done = [survey for survey in surveys if survey.record.status == "done"]
    has_areas = all(survey.tissue_mm2 is not None for survey in done)
    amounts = [(survey.tissue_mm2 if has_areas else max(survey.record.patches)) or 0 for survey in done]
    usual_amount = np.median(amounts) if done else 0
    usual_sharpness = np.median([survey.sharpness for survey in done if survey.sharpness is not None] or [0])
    octaves = [survey.record.mpp and round(np.log2(survey.record.mpp)) for survey in done]
    scales = Counter(octaves)
    for survey, amount, octave in zip(done, amounts, octaves, strict=True):
        if (share := amount / (usual_amount or 1)) < 0.2 and usual_amount:
            yield survey, "tissue", 75 - 200 * share, f"Little tissue: {share:.1%} of the median slide's"
        if (
            survey.sharpness is not None
            and survey.sharpness < 0.7 * usual_sharpness
            and (survey.blurred_share or 0) <= 0.2
        ):
            words = f"Soft focus: sharpness {survey.sharpness:.2f}, against a median of {usual_sharpness:.2f}"
            yield survey, "blur", 45, words
        if octave is not None and scales[octave] <= 0.03 * len(done):
            yield survey, "rare scale", 40, f"Rare scale in this cohort: {survey.record.mpp:.3g} µm/px"


def _copies(surveys: Sequence[Survey]) -> Iterator[Finding]:
    """The older file counts as the original."""
    by_age = sorted(surveys, key=lambda survey: (survey.record.modified_ns or 0, survey.record.slide))
    same: dict[object, list[Survey]] = defaultdict(list)
    for survey in by_age:
        mean = None if survey.mean is None else survey.mean.tobytes()
        same[survey.record.fingerprint or mean or survey.record.slide].append(survey)
    pairs = [(copy, original, "Duplicate of") for original, *copies in same.values() for copy in copies]
    pictured = [
        first for first, *_ in same.values() if first.signature is not None and first.record.status == "done"
    ]
    if len(pictured) > 1:
        signatures = np.array([survey.signature for survey in pictured], np.float32)
        signatures -= signatures.mean(1, keepdims=True)
        distances, numbers = nearest_rows(signatures, 1)
        is_alike = distances[:, 0] < _MAX_COPY_DIFFERENCE * np.linalg.norm(signatures, axis=1)
        pairs += [
            (pictured[n], pictured[numbers[n, 0]], "Looks like a copy of")
            for n in np.flatnonzero(is_alike)
            if numbers[n, 0] < n
        ]
    for copy, original, words in pairs:
        yield copy, words, 80 if words == "Duplicate of" else 60, f"{words} {original.record.slide}"
    for original in {id(original): original for _, original, _ in pairs}.values():
        yield original, "original", 1, "Has a copy in this set"


def _outliers(surveys: Sequence[Survey]) -> Iterator[Finding]:
    placed, means = standardised_means(surveys)
    if len(placed) >= _MIN_COHORT:
        gaps = nearest_rows(means, _NEIGHBOURS)[0].mean(1)
        usual = np.median(gaps)
        fence = max(1.8 * usual, usual + 6 * np.median(np.abs(gaps - usual)))
        for survey, gap in zip(placed, gaps.tolist(), strict=True):
            if gap > fence > 0:
                words = f"Outlier in feature space: {gap / usual:.1f} times the usual distance"
                yield survey, "outlier", min(50, 20 * gap / fence), words
