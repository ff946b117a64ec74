"""A command that is stopped at any of its writes spoils nothing, and the same command finishes the job.

FS_KILLS=100 tries every write of each command.
"""

import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from featurestore import FeatureStoreError, exclude_slides, list_sets, open_store, remove_slides, verify
from featurestore.store import tables
from helpers import TESTS, contents, random_levels, succeeded
from made_stores import store_of

KILLS = int(os.environ.get("FS_KILLS", "3"))


def stopped_runs(*arguments, stop="SIGKILL"):
    """Yields after each stop, in a fresh copy of the working folder."""
    original = Path.cwd()

    def run(write):
        os.chdir(shutil.copytree(original, original.with_name(f"{original.name}-{write}")))
        command = [sys.executable, TESTS / "mortal_fs.py", str(write), stop, *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    writes = int(succeeded(run(0)).stdout.split()[-1])
    for write in random.Random(0).sample(range(1, writes + 1), min(KILLS, writes)):
        ended = run(write)
        assert ended.returncode == (-9 if stop == "SIGKILL" else 130) and "Traceback" not in ended.stderr
        yield


@pytest.fixture
def made(here):
    rng = np.random.default_rng(0)
    return store_of(here / "fs-store", {f"s{n}": random_levels(rng, 64, 2000, 99) for n in range(5)}, 64)


def is_sound(store="fs-store"):
    return verify(store, verbose=False).damage == []


@pytest.mark.parametrize("harm", ["data file", "manifest"])
def test_repair(fs, made, harm):
    statuses = ["done"] * 5
    if harm == "manifest":
        (made.location / tables.manifests(made.location, "made")[made.version]).write_bytes(b"")
    else:
        fragment, statuses[1] = made.placements["s1"].extents[0].fragment, "failed"
        (made.location / "made.lance/data" / fragment.metadata.files[0].path).write_bytes(b"")
    for _ in stopped_runs("verify", "--repair"):
        assert not is_sound() or open_store("fs-store").slides()["status"].to_pylist() == statuses
        fs("gc")
        succeeded(fs("verify", "--repair"))
        assert is_sound() and open_store("fs-store").slides()["status"].to_pylist() == statuses


@pytest.mark.parametrize("stop", ["SIGKILL", "SIGTERM"])
def test_export_to_a_store(fs, made, stop):
    command = ["export", "out", "--format", "store"]
    for _ in stopped_runs(*command, stop=stop):
        try:
            open_store("out")
        except FeatureStoreError:
            succeeded(fs(*command))
        assert is_sound("out") and contents("out") == contents("fs-store")


def test_export_to_files(fs, made):
    command = ["export", "out", "--format", "parquet"]
    succeeded(fs("export", "whole", "--format", "parquet"))
    for _ in stopped_runs(*command):
        assert Path("out/UNFINISHED-EXPORT.txt").exists()
        succeeded(fs(*command))
        assert pq.read_table("out").equals(pq.read_table("whole"))


@pytest.mark.parametrize("stop", ["SIGKILL", "SIGTERM"])
def test_index(fs, made, stop):
    query = ("s2", 20, *made.keys("s2", 20)[7].tolist())
    for _ in stopped_runs("index", stop=stop):
        succeeded(fs("gc"))
        left = list(Path("fs-store/made.lance").glob("_indices/*"))
        assert len(left) == open_store("fs-store").table.has_index
        succeeded(fs("index"))
        assert is_sound() and open_store("fs-store").search(query, 1)["slide"].to_pylist() == ["s2"]


def test_gc(fs, made):
    made.pin()
    exclude_slides("fs-store", ["s0", "s4"])
    for slide in ("s3", "s4"):
        remove_slides(open_store("fs-store"), [slide])
    rows, records = contents("fs-store"), made.records
    for _ in stopped_runs("gc"):
        for _ in range(2):
            pinned = open_store("fs-store", version=made.version)
            assert (pinned.records, list(pinned.excluded)) == (records, ["s0", "s4"]) and len(
                pinned.read("s4", 20)
            )
            assert is_sound() and contents("fs-store") == rows
            succeeded(fs("gc"))


@pytest.mark.parametrize("kind", ["1", "1-full"])
def test_the_migration(fs, here, kind):
    def everything():
        sets = [open_store("fs-store", name) for name in list_sets("fs-store")]
        return [(list(s.pictured_records(s.records)), s.patients, s.scan().read_all()) for s in sets]

    shutil.copytree(TESTS / f"fixtures/store-{kind}", here / "fs-store")
    before = everything()
    for _ in stopped_runs("exclude", "a"):
        assert is_sound() and everything() == before
        succeeded(fs("exclude", "a"))
        store = open_store("fs-store", "ingested")
        assert everything() == before and (tables.format_of(store.catalog), list(store.excluded)) == (
            2,
            ["a"],
        )
