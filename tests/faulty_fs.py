"""`fs`, with one planted fault: `faulty_fs.py FAULT_AS_JSON ARGUMENTS...`.

A fault is {"at": POINT, "do": ACTION} with, optionally, "call" (strike at the nth call), "once" (a file that
marks it spent) and "slide" (strike only where the call's arguments name this slide).
"""

import importlib
import json
import os
import signal
import sys
import time
from contextlib import suppress
from itertools import count

import psutil

WORKER_POINTS = {
    "opening": "featurestore.slides.slide:Slide.__init__",
    "embedding": "featurestore.encoders.engines:OnnxEngine.__call__",
    "writing": "featurestore.core.checksums:RowsChecksum.update",
    "syncing": "featurestore.store.durable:sync",
}
DRIVER_POINTS = {
    "before the records": "featurestore.store.writing:append_records",
    "before the rows": "featurestore.store.writing:_swap_rows",
    "inside a commit": "featurestore.store.durable:sync",
    "after the rows": "featurestore.store.writing:retire_records",
}


def strike(action, driver_pid):
    if action == "hang":
        time.sleep(3600)
    if action == "segfault":
        os.kill(os.getpid(), signal.SIGSEGV)
        time.sleep(60)
    if action == "exhaust memory":
        raise MemoryError
    driver = psutil.Process(driver_pid)
    family = driver.children(recursive=True)
    victims = [driver] if action == "kill driver" else [driver, *family]
    if action == "kill worker":
        victims = [process for process in family if "ray::Worker" in process.name()]
    for victim in sorted(victims, key=lambda process: process.pid == os.getpid()):
        with suppress(psutil.NoSuchProcess):
            victim.kill()


def plant(points, fault, driver_pid):
    if fault["at"] not in points:
        return
    module, _, path = points[fault["at"]].partition(":")
    owner, (*parents, name), calls = importlib.import_module(module), path.split("."), count(1)
    for parent in parents:
        owner = getattr(owner, parent)
    original = getattr(owner, name)

    def faulty(*arguments, **options):
        if fault.get("slide", "") in str(arguments[1:2]) and next(calls) >= fault.get("call", 1):
            with suppress(FileExistsError):
                if "once" in fault:
                    os.close(os.open(fault["once"], os.O_CREAT | os.O_EXCL))
                strike(fault["do"], driver_pid)
        return original(*arguments, **options)

    setattr(owner, name, faulty)


if __name__ == "__main__":
    from featurestore.ingest import scheduler
    from featurestore_cli.main import main

    FAULT, DRIVER_PID = json.loads(sys.argv.pop(1)), os.getpid()

    class Worker(scheduler.Worker):
        def start(self, *arguments):
            plant(WORKER_POINTS, FAULT, DRIVER_PID)
            super().start(*arguments)

    scheduler.Worker = Worker
    plant(DRIVER_POINTS, FAULT, DRIVER_PID)
    main()
