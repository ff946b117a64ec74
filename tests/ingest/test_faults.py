"""Whatever dies, the same command finishes the job. FS_KILLS=100 runs the long trial."""

import json
import os
import random
import shutil
import subprocess
import sys

import pytest

from faulty_fs import DRIVER_POINTS, WORKER_POINTS
from featurestore import collect_garbage, open_store, verify
from helpers import FS, TESTS, contents, in_namespaces

KILLS = int(os.environ.get("FS_KILLS", "3"))
KILLS_PER_STORE = 3
ACTIONS = ["kill worker", "kill driver", "kill node"]


def run_faulty(fault, *arguments):
    command = [sys.executable, (TESTS / "faulty_fs.py"), json.dumps(fault), *arguments]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize("seed", range(-(-KILLS // KILLS_PER_STORE)))
def test_seeded_kills_end_in_the_clean_store(ingest, ingested, slides, tiny_encoder, tmp_path, seed):
    """Each command after a kill asks for more levels too, so that it always has work to be killed in."""
    rng, store = random.Random(seed), tmp_path / "store"
    for number, levels in enumerate(["10", "1.25,10,20", "0.625,1.25,2.5,5,10,20"]):
        point = rng.choice([*list(WORKER_POINTS)[1:], *DRIVER_POINTS])
        most_calls = {"embedding": 3, "writing": 3, "syncing": 3, "inside a commit": 7}.get(point, 1)
        fault = {"at": point, "do": ACTIONS[(seed + number) % 3], "call": rng.randint(1, most_calls)}
        command = ["ingest", slides, "--store", store, "--encoder", tiny_encoder, "--magnifications", levels]
        ended = run_faulty(fault | {"once": str(tmp_path / f"struck-{number}")}, *command)
        assert (tmp_path / f"struck-{number}").exists(), ended.stderr
        assert ended.returncode == (0 if fault["do"] == "kill worker" else -9), ended.stderr
        assert verify(store, verbose=False).damage == []
    assert not ingest(slides, store).failed
    collect_garbage(store)
    assert contents(store) == contents(ingested)
    assert len(list(store.glob("tiny.lance/data/*"))) == open_store(store).catalog.count_rows() == 3


@pytest.mark.parametrize(
    ("action", "reason"),
    [("segfault", "crashed its worker"), ("hang", "no progress for 5 s"), ("exhaust memory", "memory")],
)
def test_a_slide_that_takes_its_worker_down_fails_alone(slides, tiny_encoder, tmp_path, action, reason):
    command = [
        "ingest",
        slides,
        "--store",
        tmp_path,
        "--encoder",
        tiny_encoder,
        "--json",
        "--timeout",
        5 if action == "hang" else 60,
    ]
    result = json.loads(run_faulty({"at": "opening", "do": action, "slide": "c.svs"}, *command).stdout)
    assert sorted(result["done"]) == ["a", "b"]
    assert list(result["failed"]) == ["c"] and reason in result["failed"]["c"]


def test_shards_and_identical_commands_fill_one_set_at_once(ingested, slides, tiny_encoder, tmp_path):
    command = [FS, "ingest", slides, "--store", tmp_path, "--encoder", tiny_encoder, "--json"]
    jobs = [
        subprocess.Popen([*command, *shard], stdout=subprocess.PIPE)
        for shard in ([], ["--shard", "1/2"], ["--shard", "2/2"])
    ]
    whole, *shards = (json.loads(job.communicate(timeout=300)[0]) for job in jobs)
    assert [job.returncode for job in jobs] == [0, 0, 0]
    assert sorted(whole["done"] + whole["unchanged"]) == ["a", "b", "c"]
    assert sorted(slide for shard in shards for slide in shard["done"] + shard["unchanged"]) == [
        "a",
        "b",
        "c",
    ]
    assert contents(tmp_path) == contents(ingested)


def test_a_full_disk_stops_cleanly_and_resumes(slides, tiny_encoder, tmp_path):
    for number in range(40):
        (tmp_path / "slides").mkdir(exist_ok=True)
        shutil.copy(slides / "a.svs", tmp_path / f"slides/{number}.svs")
    (tmp_path / "disk").mkdir()
    command = f"{FS} ingest slides --store disk/store --encoder {tiny_encoder}"
    script = f"""
        mount -t tmpfs -o size=300k tmpfs disk
        {command} 2> errors; echo "exit $?"
        {FS} verify --store disk/store
        mount -o remount,size=50m disk
        {command} && {FS} gc --store disk/store && {FS} verify --store disk/store
        echo "$(ls -A disk/store/tiny.lance/data | wc -l) files"
    """
    printed = in_namespaces(script, tmp_path).stdout
    errors = (tmp_path / "errors").read_text()
    assert "is full" in errors.splitlines()[-1] and "Traceback" not in errors
    assert printed.startswith("exit 1") and printed.count("All is well") == 2
    assert "0 failed" in printed and "of 40 slides" in printed and "40 files" in printed
