"""The installed command as a process: signals, crashes, and what it connects to."""

import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from featurestore import open_store
from featurestore.encoders.resolve import resolve_encoder
from helpers import FS, TESTS, in_namespaces, refused, write_rows


@pytest.fixture
def many_slides(slides, tmp_path):
    (tmp_path / "many").mkdir()
    for number in range(80):
        (tmp_path / "many" / f"{number}.svs").hardlink_to(slides / "a.svs")
    return tmp_path / "many"


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


def start_ingest(slides, store, encoder):
    """Returns once the first fragment is being written."""
    process = psutil.Popen(
        [FS, "ingest", slides, "--store", store, "--encoder", encoder],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    wait_until(lambda: len(list(store.glob("tiny.lance/data/*.lance"))) > 4)
    return process


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_stopping_leaves_no_process_and_the_same_command_resumes(
    ingest, ingested, many_slides, tiny_encoder, tmp_path, stop
):
    process = start_ingest(many_slides, tmp_path / "store", tiny_encoder)
    children = process.children(recursive=True)
    assert sum(each.num_threads() for each in (process, *children)) < 165 + 5 * psutil.cpu_count()
    assert {child.nice() for child in children} == {process.nice()}
    (os.kill if stop == signal.SIGTERM else os.killpg)(process.pid, stop)
    _, errors = process.communicate(timeout=20)
    wait_until(lambda: not any(map(is_alive, children)), seconds=20)
    assert "Traceback" not in errors
    assert process.returncode == 130
    kept = open_store(tmp_path / "store").slides().num_rows
    assert len(ingest(many_slides, tmp_path / "store").done) == 80 - kept <= 77
    assert open_store(tmp_path / "store").table.count_rows() == 80 * sum(
        open_store(ingested).records["a"].patches
    )


def test_the_demo_contacts_nothing_beyond_loopback(tmp_path):
    resolve_encoder("resnet50")
    ended = in_namespaces(
        "strace -f -qq --seccomp-bpf -e trace=connect,sendto,bind -o trace fs demo --quick", tmp_path
    )
    assert "1024 features" in ended.stdout
    trace = (tmp_path / "trace").read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace))
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert "htons(53)" not in trace


def test_an_ingest_with_nothing_to_do_loads_neither_ray_nor_torch(ingested, slides, tiny_encoder):
    program = f"""
import sys
from featurestore.ingest import ingest
assert len(ingest({str(slides)!r}, {str(ingested)!r}, encoder={tiny_encoder!r}).unchanged) == 3
assert not {{"ray", "torch"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_gpu_benchmark_runs_without_ray_lance_or_a_network(tmp_path):
    for name in ("ray", "lance", "lancedb"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    script = TESTS.parent / "benchmarks/gpu.py"
    ended = in_namespaces(
        f"HF_HOME=$PWD PYTHONPATH=$PWD {sys.executable} {script} --device cpu --quick", tmp_path
    )
    assert "resnet50" in ended.stdout and "ht-mil" in ended.stdout


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full"])
def test_progress_that_cannot_be_shown_is_no_failure(ingested, tmp_path, redirection):
    command = f"{FS} export out --format parquet --store {ingested} {redirection}"
    assert subprocess.call(["bash", "-c", command], cwd=tmp_path) == 0


def test_a_full_or_read_only_disk_is_named_in_one_line_and_nothing_is_left_cut_short(ingested, tmp_path):
    shutil.copytree(ingested, tmp_path / "store")
    write_rows(tmp_path / "labels.csv", ("slide", "y"), *zip("abc", "010", strict=True))
    write_rows(tmp_path / "splits_0.csv", ("train", "val"), ("a", "c"), ("b", ""))
    train = "train abmil --labels labels.csv --target y --splits splits_0.csv --epochs 1 --out small/run"
    checkpointing = (
        "import featurestore_trainers.training.loop as loop; loop._CHECKPOINT_INTERVAL_S = 0;"
        "from featurestore_cli.main import main; main()"
    )
    script = f"""
        export FS_STORE=store
        mkdir small; mount -t tmpfs -o size=8k tmpfs small
        last() {{ "$@" 2> errors > /dev/null; echo "$? $(grep -c Traceback errors) $(tail -n 1 errors)"; }}
        last fs query a -o small/a.parquet; ls -A small
        last fs export small/out --format trident; ls -A small/out; rm -r small/*
        last {sys.executable} -c "{checkpointing}" {train}
        fs export features --format trident > /dev/null 2>&1
        TMPDIR=$PWD/small last fs import features --format trident --store another
        mount --bind -o ro store store; last fs gc
    """
    lines = in_namespaces(script, tmp_path).stdout.splitlines()
    places = [
        "small/a.parquet",
        "small/out",
        "small/run/fold-0/checkpoint.pt",
        "set TMPDIR",
        "Cannot write to",
    ]
    assert len(lines) == len(places), lines
    for line, place in zip(lines, places, strict=True):
        assert line.startswith("1 0 Error: ") and place in line and ("is full" in line or "/store" in line), (
            line
        )


@pytest.mark.parametrize(
    ("limit", "option"), [("RLIMIT_NPROC, (100, 100)", "-u"), ("RLIMIT_AS, (3 << 30,) * 2", "-v")]
)
def test_a_limit_too_low_for_an_ingest_is_named(ingested, slides, tiny_encoder, tmp_path, limit, option):
    program = (
        f"import os, resource; resource.setrlimit(resource.{limit}); os.getuid = lambda: 1000;"
        "from featurestore_cli.main import main; main()"
    )
    command = [sys.executable, "-c", program, "ingest", slides, "--encoder", tiny_encoder]
    refused(
        subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60), f"ulimit {option}"
    )


def test_an_install_in_the_users_home_is_in_sight_of_rays_processes(slides, tiny_encoder, tmp_path):
    """The interpreter under this environment stands for the system's, and finds us only through ~/.local."""
    if sys.prefix == sys.base_prefix:
        pytest.skip("needs a virtual environment")
    version = "python{}.{}".format(*sys.version_info)
    (packages := tmp_path / f".local/lib/{version}/site-packages").mkdir(parents=True)
    (packages / "ours.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")
    command = [
        Path(sys.executable).resolve(),
        "-m",
        "featurestore_cli",
        "ingest",
        slides,
        "--encoder",
        tiny_encoder,
    ]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUSERBASE"}
    subprocess.run(command, cwd=tmp_path, env=environment | {"HOME": str(tmp_path)}, check=True, timeout=60)


def test_importing_and_reading_leave_the_process_as_it_was(ingested):
    program = f"""
import logging, os, cv2, sklearn, torch
os.environ.update(AWS_ACCESS_KEY_ID="a", AWS_SECRET_ACCESS_KEY="b", AWS_ENDPOINT_URL="http://127.0.0.1:9")
def state():
    return dict(os.environ), cv2.getNumThreads(), logging.getLogger("tifffile").level
before = state()
import featurestore, featurestore.interop
from featurestore.ingest import ingest
from featurestore.reports import report_cohort
from featurestore_trainers import train
featurestore.open_store({str(ingested)!r}).read("a", 20)
try:
    featurestore.open_store("s3://bucket/store")
except featurestore.FeatureStoreError:
    pass
assert state() == before, set(state()[0].items()) ^ set(before[0].items())
"""
    clean = {name: value for name, value in os.environ.items() if not name.startswith(("RAY", "OPENCV"))}
    subprocess.run([sys.executable, "-c", program], env=clean, check=True)
