"""Made-up slides, for the demo and for tests."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
import tifffile

from .pixels import Image, resize

_GLASS, _STROMA, _TUMOUR, _NUCLEUS = (243, 242, 244), (232, 165, 200), (190, 130, 195), (85, 45, 135)


def draw_tissue(width_px: int, height_px: int, seed: int, foci: int = 0) -> Image:
    """A cartoon of an H&E section at 20×: a pink blob with sparse nuclei, and foci of large crowded ones."""
    rng = np.random.default_rng(seed)

    def noise(grain_px: int) -> np.ndarray:
        coarse = rng.standard_normal((height_px // grain_px + 2, width_px // grain_px + 2), np.float32)
        return cv2.resize(coarse, (width_px, height_px), interpolation=cv2.INTER_CUBIC)

    y, x = np.ogrid[-1 : 1 : height_px * 1j, -1 : 1 : width_px * 1j]
    tissue = (x**2 + y**2).astype(np.float32) + 0.1 * noise(500) < 0.65
    tumour = np.zeros_like(tissue, np.uint8)
    for centre in rng.uniform(0.28, 0.72, (foci, 2)) * (width_px, height_px):
        cv2.circle(tumour, centre.astype(int).tolist(), int(rng.integers(200, 300)), [1], -1)
    kind = tissue * (1 + tumour)
    image = np.array([_GLASS, _STROMA, _TUMOUR], np.uint8)[kind]
    for column, row in rng.integers((width_px, height_px), size=(width_px * height_px // 300, 2)).tolist():
        if kind[row, column] == 2 or (kind[row, column] == 1 and rng.random() < 0.15):
            radii = (rng.integers(3, 6, 2) * kind[row, column]).tolist()
            cv2.ellipse(image, (column, row), radii, rng.uniform(0, 180), 0, 360, _NUCLEUS, -1, cv2.LINE_AA)
    fibres = (8 * noise(6) * tissue).astype(np.int16)
    return np.asarray((image + fibres[..., None]).clip(0, 255), np.uint8)


def write_slide(
    path: Path,
    image: Image,
    mpp: float | None = 0.5,
    objective_power: float | None = None,
    downsamples: Sequence[int] = (1, 4, 16),
    tile_px: int = 240,
    **codec: object,
) -> Path:
    """Save an image as an Aperio-style pyramid. `codec` goes to tifffile; the default is RGB JPEG."""
    height, width = image.shape[:2]
    stated = {"AppMag": objective_power, "MPP": mpp}
    description = "Aperio Image Library (synthetic)" + "".join(
        f"|{name} = {value}" for name, value in stated.items() if value is not None
    )
    codec = codec or {"compression": "jpeg", "compressionargs": {"level": 85, "outcolorspace": "rgb"}}
    path.parent.mkdir(parents=True, exist_ok=True)
    with tifffile.TiffWriter(path) as tiff:
        for factor in downsamples:
            whole_pixels = image[: height - height % factor, : width - width % factor]
            tiff.write(
                resize(whole_pixels, width // factor, height // factor),
                tile=(tile_px, tile_px),
                description=description,
                metadata=None,
                **{"photometric": "rgb", **codec},  # type: ignore[arg-type]
            )
    return path
