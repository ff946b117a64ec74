"""Draws docs/report.png: the cohort report on made-up slides, four of them spoiled."""

import os
import shutil
import tempfile
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from browser import browser_page
from featurestore import draw_tissue, write_slide
from spoiling import PENS, faded, inked
from timing import FS, run_timed

PICTURE = Path(__file__).resolve().parent.parent / "docs/report.png"
STAIN_BY_SITE = {"north": 1.0, "south": 0.75, "west": 1.3}


def write_cohort(folder, count=36):
    rng, rows = np.random.default_rng(0), ["slide,site"]
    for number in range(count):
        name, site = f"case-{number:02}", rng.choice(list(STAIN_BY_SITE))
        image = draw_tissue(rng.integers(2400, 3400), 2000, number, foci=rng.integers(3))
        image = faded(image, STAIN_BY_SITE[site])
        if number == 7:
            image = cv2.GaussianBlur(image, (0, 0), 4)
        if number == 12:
            image = inked(image, PENS["green"], 130, seed=1, strokes=0)[0]
        write_slide(folder / f"{name}.svs", image, 0.25 if number == 26 else 0.5)
        rows.append(f"{name},{site}")
    shutil.copy(folder / "case-03.svs", folder / "case-31.svs")
    (folder / "sites.csv").write_text("\n".join(rows))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, browser_page() as page:
        os.chdir(scratch)
        write_cohort(Path("slides"))
        run_timed(FS, "ingest", "slides")
        run_timed(FS, "report", "--labels", "slides/sites.csv", "--colour-by", "site")
        page.set_viewport_size({"width": 1400, "height": 1250})
        page.goto(Path("fs-report/index.html").resolve().as_uri(), wait_until="networkidle")
        page.screenshot(path="whole.png")
        Image.open("whole.png").convert("RGB").quantize(256).save(PICTURE, optimize=True)
