"""A page that opens from disk, with its pictures in a folder beside it."""

import io
import os
import warnings
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg
from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from matplotlib.figure import Figure

from ..core.errors import FeatureStoreError
from ..system.files import writing_at, written_whole
from .canvas import Picture

_SIGNATURE = b'<meta name="generator" content="wsi-featurestore">'
_UNFINISHED = b"This report is not finished."
_PICTURES = "pictures"


class Page:
    """An earlier report of the same `kind` is replaced.

    `package` holds further templates, in `templates/`.
    """

    def __init__(self, folder: str | os.PathLike[str], kind: str, package: str = __package__) -> None:
        self.path, self._numbers = Path(folder, "index.html"), count()
        pictures = self.path.with_name(_PICTURES)
        if self.path.is_file() and _SIGNATURE in (earlier := self.path.read_bytes())[:500]:
            # Only a report on the cohort has a table of slides beside it.
            was = "cohort" if self.path.with_name("slides.csv").exists() else "runs"
            if was != kind and _UNFINISHED not in earlier[:500]:
                raise FeatureStoreError(f"{folder} holds a report on the {was}. Choose another -o.")
            for picture in pictures.glob("*.jpg"):
                if picture.stem.isdigit():
                    picture.unlink()
        elif taken := [
            path for path in (self.path, pictures, self.path.with_name("slides.csv")) if path.exists()
        ]:
            raise FeatureStoreError(
                f"{taken[0]} is not part of a report, and would be replaced. Choose another -o."
            )
        with written_whole(self.path) as partial:
            partial.write_bytes(_SIGNATURE + _UNFINISHED)
        pictures.mkdir(exist_ok=True)
        loader = ChoiceLoader([PackageLoader(package), PackageLoader(__package__)])
        self._templates = Environment(
            loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
        )

    def add_picture(self, picture: Picture) -> str:
        """Its address. Files are numbered, since a slide's id can hold anything. Safe in threads."""
        address = f"{_PICTURES}/{next(self._numbers)}.jpg"
        jpeg = simplejpeg.encode_jpeg(np.ascontiguousarray(picture), 85, colorsubsampling="422")
        with writing_at(self.path.parent / address):
            (self.path.parent / address).write_bytes(jpeg)
        return address

    @staticmethod
    def inline(figure: Figure) -> Markup:
        """As SVG, in which matplotlib draws users' text as outlines."""
        svg = io.StringIO()
        # A font lacks some scripts, and says so for each letter.
        with warnings.catch_warnings(action="ignore"):
            figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        return Markup(svg.getvalue()[svg.getvalue().index("<svg") :])

    def write(self, template: str, **values: Any) -> Path:
        with written_whole(self.path) as partial:
            partial.write_text(self._templates.get_template(template).render(values), "utf-8")
        return self.path
