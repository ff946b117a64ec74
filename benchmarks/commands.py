"""Every command, as a whole process, on 10, 1,000 and 10,000 small slides. Ingest has a script of its own."""

import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from featurestore import draw_tissue, write_slide
from featurestore.core.grid import z_sorted
from featurestore.ingest import plan_ingest
from featurestore.store.writing import commit, create_set
from made_stores import stage
from timing import FS, SCRATCH, main, report, run_timed

KEYS = z_sorted(np.argwhere(np.ones((4, 4))))
# Whoever did the same job by hand would at least wait for these.
LIBRARIES = {
    "nothing": "pass",
    "Lance": "import lance",
    "torch": "import torch",
    "matplotlib": "import lance, matplotlib.figure",
}


def write_cohort(folder, count):
    """Slide files, and a store that holds them as if ingested, with made-up features."""
    first, rng = write_slide(folder / "slides/s0.svs", draw_tissue(300, 200, 0)), np.random.default_rng(0)
    for number in range(1, count):
        shutil.copy(first, folder / f"slides/s{number}.svs")
    plan = plan_ingest(folder / "slides", folder / "store", magnifications=[20], verbose=False)
    store, updates = create_set(plan.root, "resnet50", plan.sets["resnet50"].recipe), []
    for job in plan.jobs:
        update, file = stage(store, job.file.slide, {20.0: (KEYS, rng.random((16, 1024)))}), job.file
        record = replace(
            update.record, path=str(file.path), size_bytes=file.size_bytes, modified_ns=file.modified_ns
        )
        updates.append(replace(update, record=record))
    commit(plan.root, "resnet50", updates)
    (folder / "labels.csv").write_text("slide,y\n" + "".join(f"s{n},{n % 2}\n" for n in range(count)))


def command_lines(folder):
    """Each with the library that it cannot do without. Those that change nothing are run three times."""
    labels, run = f"{folder}/labels.csv --target y", folder / "run"
    return [
        ("--help", "nothing", 3),
        ("encoders", "nothing", 3),
        ("models", "torch", 1),
        (f"labels {labels}", "nothing", 3),
        ("status", "Lance", 3),
        ("query s3", "Lance", 3),
        (f"ingest {folder}/slides --magnifications 20", "Lance", 3),
        ("search s3 --at 20,1,1", "Lance", 1),
        ("search s3", "Lance", 1),
        (f"report -o {folder}/report", "matplotlib", 1),
        (f"train abmil --labels {labels} --folds 2 --epochs 1 --out {run}", "torch", 1),
        (f"compare {run}", "nothing", 1),
        (f"predict {run} -o {folder}/p.csv", "torch", 1),
        (f"heatmap {run} s3", "torch", 1),
        (f"report {run} --heatmaps 10 -o {folder}/runs", "torch", 1),
        (f"export {folder}/out --format clam", "torch", 1),
        (f"import {folder}/out --format clam --store {folder}/copy", "Lance", 1),
        ("verify", "Lance", 1),
        ("remove s3", "Lance", 1),
        ("gc", "Lance", 1),
    ]


def commands(counts=(10, 1000, 10_000)):
    floors = {
        name: min(run_timed(sys.executable, "-c", code)[0] for _ in range(3))
        for name, code in LIBRARIES.items()
    }
    rows = [
        [line.replace("DIR/", ""), library, floors[library]]
        for line, library, _ in command_lines(Path("DIR"))
    ]
    for count in counts:
        with tempfile.TemporaryDirectory(dir=SCRATCH) as name:
            write_cohort(Path(name), count)
            for row, (line, _, repeats) in zip(rows, command_lines(Path(name)), strict=True):
                command = ["env", f"FS_STORE={name}/store", FS, *line.split()]
                row.append(np.median([run_timed(*command)[0] for _ in range(repeats)]))
    report("Seconds", ["fs", "needs", "importing that", *(f"{count:,} slides" for count in counts)], rows)


if __name__ == "__main__":
    main(commands=commands)
