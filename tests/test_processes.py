"""The installed command as a process: signals, crashes, and what it connects to."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from featurestore import open_store
from featurestore.encoders.resolve import resolve_encoder
from helpers import FS, in_namespaces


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


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_stopping_leaves_no_process_and_the_same_command_resumes(
    ingest, ingested, many_slides, tiny_encoder, tmp_path, stop
):
    process = start_ingest(many_slides, tmp_path / "store", tiny_encoder)
    children = process.children(recursive=True)
    assert {child.nice() for child in children} == {process.nice()}
    (os.killpg if stop == signal.SIGINT else os.kill)(process.pid, stop)
    _, errors = process.communicate(timeout=20)
    wait_until(lambda: not any(map(is_alive, children)), seconds=20)
    assert "Traceback" not in errors
    assert process.returncode == 130
    kept = open_store(tmp_path / "store").slides().num_rows
    assert len(ingest(many_slides, tmp_path / "store").done) == 80 - kept < 80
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
    script = Path(__file__).parents[1] / "benchmarks/gpu.py"
    ended = in_namespaces(
        f"HF_HOME=$PWD PYTHONPATH=$PWD {sys.executable} {script} --device cpu --quick", tmp_path
    )
    assert "resnet50" in ended.stdout and "ht-mil" in ended.stdout
