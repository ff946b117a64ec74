"""Ray itself: starting or joining it, its nodes and its actors. The only file that imports Ray."""

import logging
import secrets
import signal
import site
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from warnings import catch_warnings, filterwarnings

from joblib import cpu_count

from ..core.errors import FeatureStoreError, brief
from ..system.environment import environment
from ..system.limits import require_room

# Only job descriptions and thumbnails pass through it.
_OBJECT_STORE_BYTES = 100 << 20
# Ray's sockets lie some 70 characters below its folder, and a socket's path holds 103.
_MAX_TEMP_ROOT_LENGTH = 20
# As measured with one worker on two cores.
_THREADS, _THREADS_PER_CORE, _ADDRESS_SPACE_BYTES = 130, 5, 3_600_000_000
# Ray remembers the first token that a process uses.
_TOKEN = secrets.token_hex(32)


@dataclass(frozen=True)
class Node:
    id: str
    address: str
    cores: float
    gpus: int


class CallFailedError(Exception):
    """The actor died, cannot be reached, or let an exception out. `cause` is that exception, if any."""

    def __init__(self, message: str, cause: BaseException | None) -> None:
        super().__init__(message)
        self.cause = cause


class Pool:
    """The little of Ray that scheduling needs."""

    def __init__(self) -> None:
        import ray

        self._ray: Any = ray

    def nodes(self) -> list[Node]:
        try:
            alive = [node for node in self._ray.nodes() if node["Alive"]]
        except self._ray.exceptions.RayError as error:
            raise FeatureStoreError(
                f"The Ray head is gone ({brief(error)}). The same command resumes."
            ) from error
        return [
            Node(
                n["NodeID"],
                n["NodeManagerAddress"],
                n["Resources"].get("CPU", 0),
                int(n["Resources"].get("GPU", 0)),
            )
            for n in alive
        ]

    def start_actor(self, kind: type, node: Node, cores: float, gpus: float, calls_at_once: int) -> Any:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        here = NodeAffinitySchedulingStrategy(node.id, soft=False)
        options = {
            "num_cpus": cores,
            "num_gpus": gpus,
            "max_concurrency": calls_at_once,
            "scheduling_strategy": here,
        }
        return self._ray.remote(kind).options(**options).remote()

    def kill(self, actor: Any) -> None:
        self._ray.kill(actor)

    def finished(self, calls: list[Any], timeout_s: float) -> set[Any]:
        """Every call that has ended, waiting up to `timeout_s` for the first."""
        if not calls:
            time.sleep(timeout_s)
            return set()
        self._ray.wait(calls, timeout=timeout_s)
        return set(self._ray.wait(calls, num_returns=len(calls), timeout=0)[0])

    def result(self, call: Any) -> Any:
        try:
            return self._ray.get(call)
        except self._ray.exceptions.RayError as error:
            last_line = str(error).strip().splitlines()[-1]
            raise CallFailedError(last_line, getattr(error, "cause", None)) from error


@contextmanager
def open_pool(address: str | None, gpus: int) -> Iterator[Pool]:
    """Join the cluster at `address`, or start a Ray of our own. One already started is used as it is."""
    settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
    if address is None and "ray" not in sys.modules:
        # Read as Ray is imported. Without it, even a local Ray listens on the LAN.
        settings["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    with environment(**settings), _connected(address, gpus) as pool:
        yield pool


@contextmanager
def _connected(address: str | None, gpus: int) -> Iterator[Pool]:
    if address is None and "ray" not in sys.modules:
        require_room(_THREADS + _THREADS_PER_CORE * cpu_count(), _ADDRESS_SPACE_BYTES, "An ingest")
    import ray

    if ray.is_initialized():
        yield Pool()
        return
    on_terminate = signal.getsignal(signal.SIGTERM)
    root = tempfile.gettempdir() if len(tempfile.gettempdir()) <= _MAX_TEMP_ROOT_LENGTH else "/tmp"
    # Ray prints a worker's death to stdout, which is for results.
    with (
        tempfile.TemporaryDirectory(prefix="fs", dir=root, ignore_cleanup_errors=True) as home,
        redirect_stdout(sys.stderr),
    ):
        try:
            with catch_warnings():
                # Ray forks only to start other programs.
                filterwarnings("ignore", "lance is not fork-safe")
                _start(home, gpus) if address is None else _join(address)
            if on_terminate is not None and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, on_terminate)  # Ray has put its own handler in place.
            yield Pool()
        finally:
            ray.shutdown()


def _start(home: str, gpus: int) -> None:
    """On loopback, and behind a token."""
    import ray

    # Without this file in its HOME, Ray asks cloud metadata addresses what it is running on.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    # Had the caller imported Ray first, it would have read its default.
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False
    with (
        environment(
            RAY_worker_niceness="0",  # By default workers starve beside any busy process.
            HOME=home,
            PYTHONUSERBASE=site.getuserbase(),  # Where `pip install --user` put us, under the real HOME.
            RAY_AUTH_TOKEN=_TOKEN,
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
            OPENBLAS_NUM_THREADS="1",
            RAY_enable_worker_prestart="0",
            RAY_prestart_worker_first_driver="0",
            RAY_enable_metrics_collection="0",
            RAY_task_events_report_interval_ms="0",
            RAY_object_manager_rpc_threads_num="1",
        ),
        _without_side_processes(),
    ):
        ray.init(
            address="local",
            include_dashboard=False,
            num_cpus=cpu_count(),  # Unlike Ray's own count, this heeds a Slurm job's affinity mask.
            num_gpus=gpus,
            object_store_memory=_OBJECT_STORE_BYTES,
            logging_level=logging.ERROR,
            log_to_driver=False,
            _temp_dir=home,
        )


@contextmanager
def _without_side_processes() -> Iterator[None]:
    """`ray.init` has no switch for these three, which take 15 threads each and serve only a cluster."""
    from unittest.mock import patch

    from ray._private.node import Node as RayNode

    with ExitStack() as patched:
        for name in ("start_monitor", "start_log_monitor", "start_api_server"):
            if hasattr(RayNode, name):
                patched.enter_context(patch.object(RayNode, name))
        yield


def _join(address: str) -> None:
    import ray

    host, _, port = address.rpartition(":")
    try:
        if address != "auto":
            # Ray itself would retry a wrong address for many minutes.
            socket.create_connection((host.strip("[]"), int(port)), timeout=20).close()
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise FeatureStoreError(
            f"Cannot join Ray at {address} ({brief(error)}). Give the head's HOST:PORT or auto, and run "
            "this on one of the cluster's nodes, with its token."
        ) from error
