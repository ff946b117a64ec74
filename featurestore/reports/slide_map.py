"""A map of the slides in feature space, which shows batch effects."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from markupsafe import Markup

from ..system.spreadsheets import as_number
from .figures import literal, new_axes
from .pages import Page
from .surveying import Survey, principal_components
from .suspicion import FLAGGED_FROM, nearest_rows, standardised_means

_MAX_COLOURS, _MAX_NAME_LENGTH = 10, 28
_MIN_FITTED_SLIDES, _MAX_FITTED_SLIDES = 8, 2000
# tab10 without its grey, which stands for the rest.
_COLOURS = ["C0", "C1", "C2", "C3", "C4", "C5", "C6", "C8", "C9", "navy"]


@dataclass(frozen=True)
class SlideMap:
    """`shared` is how often a slide's nearest neighbour has its value; `chance`, any other slide."""

    title: str
    svg: Markup
    shared: float | None
    chance: float | None


def draw_maps(surveys: Sequence[Survey], colourings: Mapping[str, Mapping[str, str]]) -> list[SlideMap]:
    """One for each way of colouring. A point links to `#slide-N`, where N is its place in `surveys`."""
    placed, means = standardised_means(surveys)
    if len(placed) < 3:
        return []
    flagged = np.array([survey.suspicion >= FLAGGED_FROM for survey in placed])
    # One spoiled slide would otherwise take an axis for itself.
    ordinary = means[~flagged] if (~flagged).sum() >= _MIN_FITTED_SLIDES else means
    points = principal_components(means, ordinary, 2, _MAX_FITTED_SLIDES)
    nearest = nearest_rows(means, 1)[1][:, 0]
    shares = points.var(0) / max(means.var(0).sum(), 1e-12)
    places = {survey.record.slide: number for number, survey in enumerate(surveys)}
    links = np.array([f"#slide-{places[survey.record.slide]}" for survey in placed])
    size = float(np.clip(6000 / len(placed), 8, 50))
    maps = []
    for title, by_slide in colourings.items():
        values = np.array(_binned([by_slide.get(survey.record.slide, "") for survey in placed]))
        counts = Counter(filter(None, values.tolist()))
        across, up = (f"Component {n + 1} ({shares[n]:.0%})" for n in (0, 1))
        figure, axes = new_axes("", across, up, (12, 3.2))
        named = sorted(name for name, _ in counts.most_common(_MAX_COLOURS))
        groups = [("other or unknown", ~np.isin(values, named), "silver")]
        groups += [(name, values == name, colour) for name, colour in zip(named, _COLOURS, strict=False)]
        for name, members, colour in (group for group in groups if group[1].any()):
            label = f" {literal(name[:_MAX_NAME_LENGTH])} ({members.sum()})"
            axes.scatter(
                points[members, 0],
                points[members, 1],
                size,
                colour,
                alpha=0.85,
                lw=0,
                label=label,
                urls=links[members].tolist(),
            )
        if flagged.any():
            axes.scatter(
                points[flagged, 0],
                points[flagged, 1],
                2.5 * size,
                "none",
                edgecolors="black",
                lw=0.8,
                label=" flagged",
            )
        axes.set(xticks=[], yticks=[])
        axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1), handletextpad=0, fontsize=9)
        shared = chance = None
        if len(counts) > 1 and (known := (values != "") & (values[nearest] != "")).any():
            shared, total = float(np.mean((values == values[nearest])[known])), counts.total()
            chance = sum(count * (count - 1) for count in counts.values()) / (total * (total - 1))
        maps.append(SlideMap(title, Page.inline(figure), shared, chance))
    return maps


def _binned(values: list[str]) -> list[str]:
    """Many different numbers, such as ages, become quartiles."""
    numbers = {text: as_number(text) for text in filter(None, values)}
    if len(numbers) <= _MAX_COLOURS or None in numbers.values():
        return values
    edges = np.quantile([numbers[text] or 0 for text in values if text], [0, 0.25, 0.5, 0.75, 1])
    bins = {text: int(edges[1:-1].searchsorted(number or 0)) for text, number in numbers.items()}
    return [
        text and f"Q{bins[text] + 1}: {edges[bins[text]]:.3g} to {edges[bins[text] + 1]:.3g}"
        for text in values
    ]
