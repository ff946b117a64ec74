"""`fs`, stopped at its nth write: `mortal_fs.py N SIGNAL ARGUMENTS...`. With N of 0 it counts its writes.

The signal comes a moment after the write begins, so it can strike before, inside or after it.
"""

import atexit
import os
import random
import signal
import sys
import threading
from itertools import count
from pathlib import Path

import lance
from lance.dataset import DatasetOptimizer, MergeInsertBuilder
from obstore.store import LocalStore

from featurestore_cli.main import main

WRITES = {
    lance.LanceDataset: "commit delete add_columns update_schema_metadata create_index cleanup_old_versions",
    lance.LanceFragment: "create",
    DatasetOptimizer: "compact_files optimize_indices",
    MergeInsertBuilder: "execute",
    LocalStore: "put copy rename delete",
    Path: "replace",
}
FATAL, SIGNAL, CALLS = int(sys.argv.pop(1)), signal.Signals[sys.argv.pop(1)], count(1)


def mortal(write):
    def call(*arguments, **options):
        if next(CALLS) != FATAL:
            return write(*arguments, **options)
        longest_s = 0.3 if write.__name__ == "create_index" else 0.002
        strike = threading.Timer(random.Random(FATAL).uniform(0, longest_s), os.kill, (os.getpid(), SIGNAL))
        strike.start()
        try:
            return write(*arguments, **options)
        finally:
            strike.join()

    return call


for owner, names in WRITES.items():
    for name in names.split():
        setattr(owner, name, mortal(getattr(owner, name)))
atexit.register(lambda: print(next(CALLS) - 1))
main()
