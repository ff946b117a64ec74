"""Reading a PNG or JPEG as a slide."""

from pathlib import Path

import numpy as np
import PIL.Image
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile

from ..errors import SlideError
from .scans import FlatLevel, Scan, check_colours, check_size

_KINDS = {b"\x89PNG": PngImageFile, b"\xff\xd8\xff": JpegImageFile}


def load_picture(path: Path) -> PIL.Image.Image | None:
    """None for other kinds of file. `PIL.Image.open` would refuse sizes that are usual here."""
    with path.open("rb") as file:
        start = file.peek(4)
        kind = next((kind for magic, kind in _KINDS.items() if start.startswith(magic)), None)
        if kind is None:
            return None
        try:
            picture = kind(file)
            check_size(*picture.size, is_flat=True)
            picture.load()
        except (OSError, SyntaxError, ValueError) as error:
            raise SlideError(f"It is cut short or damaged ({error}). Download or export it again.") from error
    return picture


def picture_scan(picture: PIL.Image.Image) -> Scan:
    """A picture's stated resolution is its screen's or printer's, so it has no scale."""
    if picture.mode not in ("P", "CMYK"):
        check_colours(
            16 if picture.mode.startswith("I") else 8, 1 if picture.mode == "LA" else len(picture.getbands())
        )
    mode = "RGBA" if picture.has_transparency_data else "RGB"
    level = FlatLevel(np.asarray(picture if picture.mode == mode else picture.convert(mode)))
    return Scan(str(picture.format).lower(), "pillow", [level], icc_profile=picture.info.get("icc_profile"))
