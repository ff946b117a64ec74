"""Stores and runs that the first release's own code writes, taken from the repository's history."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from featurestore import open_store, verify
from featurestore.store import tables
from featurestore.store.migration import migrate
from helpers import files_in, read_rows, succeeded, write_rows

RELEASE = "75a7a1c"
PATIENTS = {f"id{n}": f"P{n // 2}" for n in range(8)}
TRAIN = ["train", "clam-sb", "--labels", "labels.csv", "--time", "t", "--event", "e", "--out", "run"]
TRAIN += ["--folds", "2", "--epochs", "2", "--set", "tiny"]
PROGRAM = """
import json, sys
import featurestore_cli.main as cli
from fake_pool import open_fake_pool
from featurestore.ingest import run

run.open_pool = open_fake_pool
for arguments in json.loads(sys.argv[1]):
    assert not cli.app(arguments, standalone_mode=False)
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """A function that runs commands of 0.1.0 in a folder."""
    code, tests = tmp_path_factory.mktemp("release"), Path(__file__).parent
    if subprocess.call(["git", "archive", "-o", code / "code.tar", RELEASE], cwd=tests.parent):
        pytest.skip("needs the repository's history")
    with tarfile.open(code / "code.tar") as archive:
        archive.extractall(code, filter="data")
    shutil.copy(tests / "fake_pool.py", code)
    environment = os.environ | {"PYTHONPATH": f"{code}:{code}/trainers:{code}/cli"}

    def run(folder, *commands):
        command = [sys.executable, "-c", PROGRAM, json.dumps(commands)]
        return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)

    return run


@pytest.fixture(scope="module")
def written(release, scans, tiny_encoder, tmp_path_factory):
    """Renamed slides with patients, a scale and a mask; a run; and a level that was added after it."""
    folder = tmp_path_factory.mktemp("written")
    rows = [
        (f"slides/{n}.svs", s, p, 0.25 if n == 1 else "", "m.json" * (n == 2))
        for n, (s, p) in enumerate(PATIENTS.items())
    ]
    for number in range(8):
        scans(number, folder / f"slides/{number}.svs")
    (folder / "m.json").write_text(
        '{"type": "Polygon", "coordinates": [[[0, 0], [700, 0], [0, 400], [0, 0]]]}'
    )
    write_rows(folder / "slides.csv", ("file", "slide", "patient", "mpp", "mask"), *rows)
    write_rows(folder / "labels.csv", ("patient", "t", "e"), *[(f"P{n}", 1 + n, 1) for n in range(4)])
    ingest = ["ingest", "--slide-table", "slides.csv", "--encoder", tiny_encoder, "--magnifications"]
    succeeded(release(folder, [*ingest, "20"], TRAIN, ["predict", "run", "-o", "old.csv"], [*ingest, "10"]))
    (folder / "m.json").unlink()
    return folder


@pytest.fixture
def old(written, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(written, tmp_path / "copy"))
    return Path("fs-store").absolute()


def rows_of(name):
    return open_store("fs-store", name).scan().read_all().drop_columns("revision")


def test_reading_and_predicting_change_nothing(fs, old):
    before = files_in(old)
    version = json.loads(Path("run/run.json").read_text())["store_version"]
    assert open_store(old).patients == open_store(old, version=version).patients == PATIENTS
    succeeded(fs("predict", "run", "--store", old, "-o", "new.csv"))
    succeeded(fs("verify"))
    succeeded(fs("report", "run", "--store", old))
    assert read_rows("new.csv") == read_rows("old.csv") and files_in(old) == before


def test_a_store_goes_on_growing_and_its_facts_reach_a_second_set(old, quick_ingest, scans, release):
    scans(8, Path("slides/8.svs"))
    assert sorted(quick_ingest("slides", magnifications=[5, 10, 20]).done) == ["8", *PATIENTS]
    assert quick_ingest("slides", magnifications=[5, 10, 20], name="second").failed == {}
    assert rows_of("second").drop_columns("ink") == rows_of("tiny").drop_columns("ink")
    assert open_store(old, "second").patients == PATIENTS and verify(old, verbose=False).damage == []
    assert "Upgrade" in release(old.parent, ["status", "--set", "tiny"]).stderr


def test_a_run_resumes_to_the_same_predictions_and_gains_a_model(fs, old):
    before = read_rows("run/predictions.csv")
    shutil.rmtree("run/fold-1")
    succeeded(fs(*TRAIN))
    assert read_rows("run/predictions.csv") == before
    shutil.move("run/model", "given")
    succeeded(fs("predict", "given", "-o", "new.csv"))
    assert [row["risk"] for row in read_rows("new.csv")] == [row["risk"] for row in read_rows("old.csv")]


def test_jobs_that_start_together_all_migrate(old):
    facts = open_store(old).facts
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(migrate, [old] * 6))
    assert tables.format_of(open_store(old).catalog) == 2
    assert open_store(old).facts == facts and verify(old, verbose=False).damage == []


def test_a_set_goes_on_growing_under_a_new_tissue_rule(fs, old, quick_ingest, scans, monkeypatch):
    former = open_store(old).records["id0"].tissue_rule
    monkeypatch.setattr("featurestore.tissue.mapping.TISSUE_RULE", "better")
    quick_ingest(scans(8, Path("slides/8.svs")))
    records = open_store(old).records
    assert former and (records["id0"].tissue_rule, records["8"].tissue_rule) == (former, "better")
    succeeded(fs("predict", "run", "--store", old, "-o", "new.csv"))


def test_sets_that_disagree_each_keep_their_own_patient(old, release, tiny_encoder, quick_ingest):
    table = write_rows(Path("t.csv"), ("file", "slide", "patient"), ("slides/0.svs", "id0", "other"))
    succeeded(release(".", ["ingest", "--slide-table", str(table), "--encoder", tiny_encoder, "--name", "b"]))
    for _ in range(2):
        assert [open_store(old, name).patients["id0"] for name in ("tiny", "b")] == ["P0", "other"]
        quick_ingest("slides/0.svs", magnifications=[5])
