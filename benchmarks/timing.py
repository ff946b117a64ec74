"""Timing and printing, shared by the benchmarks."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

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


def run_timed(*command):
    """A whole process: its seconds and its stdout."""
    began = time.perf_counter()
    ended = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if ended.returncode:
        raise SystemExit(f"{command} failed:\n{ended.stdout}{ended.stderr}")
    return time.perf_counter() - began, ended.stdout


def report(title, headers, rows):
    print(f"\n{title}\n\n{tabulate(rows, headers, tablefmt='github', floatfmt='.4g')}", flush=True)


def main(**benchmarks):
    """Run the benchmarks named on the command line, or all."""
    if unknown := set(sys.argv[1:]) - benchmarks.keys():
        raise SystemExit(f"No benchmark {unknown.pop()}. There are: {', '.join(benchmarks)}")
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()
