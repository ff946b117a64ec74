"""What all plots share. Without pyplot they need no screen, and change no global state."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..system.files import written_whole


def literal(text: str) -> str:
    """Users' text, kept from being read as TeX."""
    return text.replace("$", r"\$")


def new_axes(title: str, across: str, up: str, size: tuple[float, float] = (5.5, 4.2)) -> tuple[Figure, Axes]:
    figure = Figure(size, layout="constrained")
    axes = figure.add_subplot(title=title, xlabel=across, ylabel=up)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def save_figure(figure: Figure, path: Path, dpi: int = 130) -> None:
    """In the format that the path's extension names."""
    with written_whole(path, makes_folder=False) as partial:
        figure.savefig(partial, dpi=dpi, format=path.suffix[1:].lower())
