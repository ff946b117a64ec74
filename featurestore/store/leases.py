"""Notes that tell `fs gc` that a writer is at work. They lock nothing, and lapse by themselves."""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path

from obstore.exceptions import BaseError

from ..core.schema import new_revision
from .locations import Root, files_of

LEASES_FOLDER = "_leases"
_RENEWAL_S = 30
_LAPSE = timedelta(minutes=15)


@contextmanager
def lease(root: Root, feature_set: str, version: int) -> Iterator[str]:
    """Held while writing on top of `version`. Yields the lease's path within the store."""
    files, path, ended = files_of(root), f"{LEASES_FOLDER}/{new_revision()}.json", threading.Event()
    note = json.dumps(
        {"set": feature_set, "version": version, "machine": _process_space(), "pid": os.getpid()}
    )

    def renew() -> None:
        while not ended.wait(_RENEWAL_S):
            with suppress(BaseError, OSError):
                files.put(path, note.encode())

    files.put(path, note.encode())
    renewing = threading.Thread(target=renew, daemon=True)
    renewing.start()
    try:
        yield path
    finally:
        ended.set()
        renewing.join()
        with suppress(BaseError, OSError):
            files.delete(path)


@contextmanager
def lease_if_writable(root: Root, feature_set: str, version: int) -> Iterator[None]:
    with ExitStack() as held:
        with suppress(BaseError, OSError):
            held.enter_context(lease(root, feature_set, version))
        yield


def versions_in_use(root: Root) -> dict[str, int]:
    """For each set that is being written, the oldest version that a writer began from."""
    files, clock = files_of(root), f"{LEASES_FOLDER}/{new_revision()}.clock"
    # The store's own clock, since the nodes' may differ. An empty file fits even on a full disk.
    files.put(clock, b"")
    now = files.head(clock)["last_modified"]
    files.delete(clock)
    versions: dict[str, int] = {}
    for found in files.list(LEASES_FOLDER).collect():
        with suppress(FileNotFoundError, ValueError):
            note = json.loads(bytes(files.get(found["path"]).bytes()))
            has_ended = (
                note["machine"]
                and note["machine"] == _process_space()
                and not Path(f"/proc/{note['pid']}").exists()
            )
            if has_ended or now - found["last_modified"] > _LAPSE:
                files.delete(found["path"])
            else:
                versions[note["set"]] = min(note["version"], versions.get(note["set"], note["version"]))
    return versions


def _process_space() -> str | None:
    """Equal for processes of one user that can see each other's ids."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {Path('/proc/self/ns/pid').readlink()} {os.getuid()}"
    return None
