"""Shares of rightly ordered pairs, under many resamples at once. AUC and the c-index are both such shares."""

import numpy as np


def concordance(
    order: np.ndarray, leads: np.ndarray, scores: np.ndarray, counts: np.ndarray, tie: float
) -> np.ndarray:
    """Of pairs where one that `leads` is earlier in `order`, the share in which it scores higher.

    `counts` is (resamples, cases).
    """
    weights = np.ascontiguousarray(counts.T, np.float32)
    right, total = np.zeros((2, weights.shape[1]))
    # Every pair across a cut in `order` is comparable, so running sums over the scores count them.
    # Each side is then cut in turn, and stays sorted by score.
    groups = [scores.argsort()]
    for group in groups:
        steps = np.unique(order[group])
        if len(steps) < 2 or not leads[group].any():
            continue
        is_early = order[group] < steps[len(steps) // 2]
        early, late = group[is_early], group[~is_early]
        groups += [early, late]
        first = early[leads[early]]
        weight_below = np.zeros((len(late) + 1, weights.shape[1]), weights.dtype)
        np.cumsum(weights[late], axis=0, out=weight_below[1:])
        beaten = scores[late].searchsorted(scores[first] - tie)
        beaten_or_tied = scores[late].searchsorted(scores[first] + tie, "right")
        right += (weights[first] * (weight_below[beaten] + weight_below[beaten_or_tied])).sum(0, float) / 2
        total += weights[first].sum(0, float) * weight_below[-1]
    with np.errstate(invalid="ignore"):
        return np.asarray(right / total)
