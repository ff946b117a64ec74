"""What this process may use of the machine."""

import os
import re
import resource
from contextlib import suppress
from pathlib import Path

import psutil

from ..core.errors import FeatureStoreError

_AMPLE_THREADS = 20_000
_OUT_OF_MEMORY = "out of memory|can.?t allocate|cannot allocate|failed to map segment|bad_alloc"
_OUT_OF_THREADS = "start new thread|spawn (worker )?thread|pthread_create|Resource temporarily unavailable"


def available_memory_bytes() -> int:
    """The least of what the machine, a container or Slurm job, and `ulimit -v` have left."""
    left = [int(psutil.virtual_memory().available), *_control_group_room_bytes()]
    if limit := soft_limit(resource.RLIMIT_AS):
        left.append(limit - psutil.Process().memory_info().vms)
    return max(0, min(left))


def describe_exhaustion(error: BaseException) -> str | None:
    """Which limit an error came from, if any. Each library has its own words for it."""
    text, address_space, threads = (
        str(error),
        soft_limit(resource.RLIMIT_AS),
        soft_limit(resource.RLIMIT_NPROC),
    )
    lacks_memory = isinstance(error, MemoryError) or re.search(_OUT_OF_MEMORY, text, re.IGNORECASE)
    lacks_threads = re.search(_OUT_OF_THREADS, text, re.IGNORECASE)
    if address_space and (lacks_memory or lacks_threads):
        return (
            f"Memory ran out under `ulimit -v`, which allows {address_space / 1e9:.1f} GB. Raise that limit."
        )
    if lacks_threads:
        return f"No more threads could be started. `ulimit -u` allows {threads or 'any number'}."
    if lacks_memory:
        return "Memory ran out. For a very large slide, --max-patches reads only a sample."
    return None


def soft_limit(kind: int) -> int | None:
    limit = resource.getrlimit(kind)[0]
    return None if limit == resource.RLIM_INFINITY else limit


def _control_group_room_bytes() -> list[int]:
    """A limit can be set on any ancestor of the group, in either version of cgroups."""
    room = []
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            file_name = "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in (Path(group), *Path(group).parents):
                with suppress(OSError, ValueError):
                    limit = int(Path(f"/sys/fs/cgroup/{controllers}/{folder}/{file_name}").read_text())
                    room.append(limit - psutil.Process().memory_info().rss)
    return room


def require_room(threads: int, address_space_bytes: int, task: str) -> None:
    """Refuse work that a `ulimit` would stop part-way, where native libraries hang or abort."""
    if (limit := soft_limit(resource.RLIMIT_AS)) and limit < address_space_bytes:
        raise FeatureStoreError(
            f"{task} reserves {address_space_bytes / 1e9:.1f} GB of address space, and `ulimit -v` allows "
            f"{limit / 1e9:.1f} GB. Raise that limit."
        )
    limit = soft_limit(resource.RLIMIT_NPROC)
    if limit and limit < _AMPLE_THREADS and os.getuid():  # The limit does not bind root.
        every = [each.info for each in psutil.process_iter(["uids", "num_threads"])]
        running = sum(
            each["num_threads"] or 0 for each in every if each["uids"] and each["uids"].real == os.getuid()
        )
        if running + threads > limit:
            raise FeatureStoreError(
                f"{task} starts about {threads} threads, and `ulimit -u` allows {limit}, of which "
                "you already "
                f"run {running}. Raise that limit, or use a compute node."
            )
