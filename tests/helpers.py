import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile

from featurestore import open_store
from featurestore.core.grid import z_sorted

TESTS = Path(__file__).parent
FS = str(Path(sys.executable).with_name("fs"))


def random_levels(rng, width, patches=40, side=12, magnifications=(5.0, 10.0, 20.0)):
    """Nested random keys with random features."""
    finest = rng.integers(side, size=(patches, 2))
    keys = {level: z_sorted(finest // round(max(magnifications) / level)) for level in magnifications}
    return {
        level: (uv, rng.standard_normal((len(uv), width)).astype(np.float16)) for level, uv in keys.items()
    }


def cosines(first, second):
    first, second = np.asarray(first, float), np.asarray(second, float)
    return (first * second).sum(1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)


LEVELS = (0.625, 1.25, 2.5, 5.0, 10.0, 20.0)


def planted_slide(rng, width, strength, patches=14):
    """Noise, with `strength` added to a few features in one corner of the slide, at every level."""
    levels = random_levels(rng, width, patches, side=40, magnifications=LEVELS)
    focus = levels[20.0][0][: patches // 2]
    for level, (uv, features) in levels.items():
        inside = (uv[:, None] == focus // round(20 / level)).all(2).any(1)
        features[inside, :6] += strength
    return levels


def write_rows(path, *rows):
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    return path


class Payload:
    """Unpickling it would create a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def damage_tiles(path, indices, page=0):
    offsets = tifffile.TiffFile(path).pages[page].dataoffsets
    with Path(path).open("r+b") as file:
        for index in indices:
            file.seek(offsets[index])
            file.write(bytes(40))
    return path


def contents(folder):
    """Every row, less what differs from one run to the next."""
    return open_store(folder).scan().read_all().drop_columns("revision")


def in_namespaces(script, folder):
    """Run a shell script with its own network, mounts and processes, which all end with it."""
    unshare = ["unshare", "--net", "--mount", "--pid", "--kill-child", "--mount-proc"]
    unshare += ["--map-root-user"] if os.geteuid() else []
    if not all(map(shutil.which, ["strace", "ip", "unshare"])) or subprocess.call([*unshare, "true"]):
        pytest.skip("needs strace, iproute2 and user namespaces")
    environment = {**os.environ, "PATH": f"{Path(FS).parent}:{os.environ['PATH']}"}
    command = [*unshare, "bash", "-c", f"ip link set lo up\n{script}\nexit $?"]
    ended = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=240)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended


def bags_store(folder, slides, width=6, seed=0, **recipe):
    """A store of one small bag a slide. `slides` may map each id to a shift of its first feature."""
    from made_stores import store_of

    rng, shifts = (
        np.random.default_rng(seed),
        slides if isinstance(slides, dict) else dict.fromkeys(slides, 0),
    )
    levels = {slide: random_levels(rng, width, 6, magnifications=(20.0,)) for slide in shifts}
    for slide, shift in shifts.items():
        levels[slide][20.0][1][:, 0] += shift
    return store_of(Path(folder).absolute(), levels, width, **recipe)


def read_rows(path):
    with Path(path).open() as file:
        return list(csv.DictReader(file))


def slides_by_case(run):
    return {case["id"]: case["slides"] for case in json.loads(Path(run, "run.json").read_text())["patients"]}


def assert_apart(run, unit_of):
    """In no fold do two slides of one unit have different roles."""
    slides = slides_by_case(run)
    for fold in json.loads(Path(run, "run.json").read_text())["folds"]:
        roles = {}
        for role in ("train", "validation", "test"):
            for slide in (slide for case in fold[role] for slide in slides[case]):
                assert roles.setdefault(unit_of(slide), role) == role, slide


def succeeded(ended):
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended


def refused(ended, words, status=(1, 2)):
    assert ended.returncode in status and words in ended.stderr.splitlines()[-1], ended.stdout + ended.stderr
    assert "Traceback" not in ended.stderr


def files_in(folder):
    return {str(path): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
