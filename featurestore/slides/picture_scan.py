"""Reading a PNG or JPEG as a slide."""

import threading
from pathlib import Path

import numpy as np
import PIL.Image

from ..core.errors import SlideError
from .scans import FlatLevel, Scan, check_colours, check_size

_LIMIT_LOCK = threading.Lock()


def load_picture(path: Path) -> PIL.Image.Image | None:
    """None for other kinds of file."""
    with path.open("rb") as file:
        try:
            # Pillow's limit is global, and below sizes that are usual here. Ours is checked instead.
            with _LIMIT_LOCK:
                limit, PIL.Image.MAX_IMAGE_PIXELS = PIL.Image.MAX_IMAGE_PIXELS, None
                try:
                    picture = PIL.Image.open(file, formats=["PNG", "JPEG"])
                finally:
                    PIL.Image.MAX_IMAGE_PIXELS = limit
            check_size(*picture.size, is_flat=True)
            picture.load()
        except PIL.UnidentifiedImageError:
            return None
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
