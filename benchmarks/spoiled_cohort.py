"""A cohort composed from real tiles, in which five slides are spoiled."""

import shutil

import cv2
import numpy as np

from compose import TISSUE_CLASSES, Palette
from featurestore import write_slide
from spoiling import PENS, inked


def section(palette, rng, tiles=(16, 20), radius=1.0):
    """A blob of a few tissue classes, from one source slide where it has them."""
    source = rng.choice(palette.sources[1:])

    def field(grain):
        return cv2.resize(rng.standard_normal((grain, grain)), tiles[::-1], interpolation=cv2.INTER_CUBIC)

    y, x = np.ogrid[-1 : 1 : tiles[0] * 1j, -1 : 1 : tiles[1] * 1j]
    inside = (x**2 + y**2) / radius**2 + 0.15 * field(5) < rng.uniform(0.5, 0.8)
    kinds, layout = np.argmax([field(3) for _ in TISSUE_CLASSES], axis=0), np.zeros(tiles, int)
    for number, kind in enumerate(TISSUE_CLASSES):
        weights = (palette.classes == kind) * np.where(palette.sources == source, 10.0, 1)
        here = inside & (kinds == number)
        layout[here] = rng.choice(len(weights), here.sum(), p=weights / weights.sum())
    return palette.tiles[layout].swapaxes(1, 2).reshape(tiles[0] * palette.tile_px, -1, 3)


def write_spoiled_cohort(folder, count, seed=0, tiles=(16, 20)):
    """Returns how each spoiled slide was spoiled.

    Labels are in labels.csv: three sites that stain differently.
    """
    palette, rng = Palette(20), np.random.default_rng(seed)
    names = [f"case-{number:03}" for number in range(count)]
    kinds = ["blurred", "inked", "nearly blank", "duplicate", "wrong scale"]
    spoiled = dict(zip(rng.choice(names[1:], 5, replace=False).tolist(), kinds, strict=True))
    tints = {"north": (1, 1, 1), "south": (0.8, 1.1, 1.1), "west": (1.1, 0.9, 0.7)}
    sites = dict(zip(names, rng.choice(list(tints), count).tolist(), strict=True))
    for name in names:
        kind = spoiled.get(name)
        image = section(palette, rng, tiles, radius=0.2 if kind == "nearly blank" else 1)
        stain = 243 * (np.arange(256)[:, None] / 243) ** tints[sites[name]]
        image = cv2.LUT(image, stain.clip(0, 255).astype(np.uint8)[:, None])
        if kind == "blurred":
            image = cv2.GaussianBlur(image, (0, 0), 3)
        if kind == "inked":
            image = inked(image, PENS["blue"], 200, seed, strokes=0)[0]
        if kind == "duplicate":
            shutil.copy(folder / f"{names[0]}.svs", folder / f"{name}.svs")
        else:
            write_slide(folder / f"{name}.svs", image, 0.25 if kind == "wrong scale" else 0.495)
    (folder / "labels.csv").write_text("slide,site\n" + "".join(f"{n},{site}\n" for n, site in sites.items()))
    return spoiled
