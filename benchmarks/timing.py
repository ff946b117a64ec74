"""Timing and printing, shared by the benchmarks."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from tabulate import tabulate

FS = str(Path(sys.executable).with_name("fs"))
# Composed slides are kept here between runs.
SCRATCH = Path(os.environ.get("FS_BENCH_DIR", Path(tempfile.gettempdir(), "fs-benchmarks")))
SCRATCH.mkdir(parents=True, exist_ok=True)


def median_seconds(work, repeats=5, warm_up=True):
    if warm_up:
        work()
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def forget_pages(paths):
    """Drop files from the page cache, so that the next read comes from the disk."""
    for path in paths:
        with Path(path).open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def run_timed(*command):
    """A whole process: its seconds and its stdout."""
    began = time.perf_counter()
    ended = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if ended.returncode:
        raise SystemExit(f"{command} failed:\n{ended.stdout}{ended.stderr}")
    return time.perf_counter() - began, ended.stdout


def peak_bytes(*command, process_name=None):
    """Run a command. Returns its peak resident memory, or that of its descendants with this name."""
    peak = 0
    process = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        time.sleep(0.2)
        with suppress(psutil.Error, OSError, IndexError):
            for each in process.children(recursive=True) if process_name else [process]:
                if each.name().startswith(process_name or ""):
                    status = Path(f"/proc/{each.pid}/status").read_text()
                    peak = max(peak, 1024 * int(status.split("VmHWM:")[1].split()[0]))
    if process.returncode:
        raise SystemExit(f"{command} failed")
    return peak


def report(title, headers, rows):
    print(f"\n{title}\n\n{tabulate(rows, headers, tablefmt='github', floatfmt='.3g')}", flush=True)


def main(**benchmarks):
    """Run the benchmarks named on the command line, or all."""
    if unknown := set(sys.argv[1:]) - benchmarks.keys():
        raise SystemExit(f"No benchmark {unknown.pop()}. There are: {', '.join(benchmarks)}")
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()
