"""The real scheduler and workers in this process, with no Ray between them."""

from concurrent.futures import Future
from contextlib import nullcontext
from types import SimpleNamespace

from featurestore.ingest.pool import CallFailedError, Node


class FakePool:
    """A call runs as it is made."""

    def __init__(self, nodes=None):
        self.alive = nodes or [Node("1", "here", 1, 0)]

    def nodes(self):
        return self.alive

    def start_actor(self, kind, node, *_):
        actor = kind()

        def remote(method):
            def call(*arguments):
                future = Future()
                try:
                    future.set_result(getattr(actor, method)(*arguments))
                except Exception as error:
                    future.set_exception(CallFailedError(str(error), error))
                return future

            return SimpleNamespace(remote=call)

        return SimpleNamespace(**{method: remote(method) for method in ("start", "run", "progress")})

    def kill(self, actor):
        pass

    def finished(self, calls, timeout_s):
        return {call for call in calls if call.done()}

    def result(self, call):
        return call.result()


def open_fake_pool(address, gpus):
    return nullcontext(FakePool())
