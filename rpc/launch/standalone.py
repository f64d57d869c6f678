"""What `farcall key`, `store` and `worker` run. The last two go on until SIGTERM or Ctrl-C."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from time import monotonic

from farcall.backends.wakeup import Wakeup
from farcall.rpc import keys, timing
from farcall.rpc.codec import failures
from farcall.rpc.errors import RpcError
from farcall.rpc.startup import backend_registry, store
from farcall.rpc.supervision import child
from farcall.rpc.supervision.child import ChildTask
from farcall.rpc.supervision.supervisor import SupervisedWorker, Supervisor
from farcall.rpc.worker_info import check_name

from .serving_worker import serve


@contextlib.contextmanager
def _stop_requests(wake: Callable[[], None]) -> Iterator[list[int]]:
    """The signals that have come."""
    received: list[int] = []

    def on_signal(number: int, _: object) -> None:
        received.append(number)
        wake()

    former = {number: signal.signal(number, on_signal) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield received
    finally:
        for number, handler in former.items():
            signal.signal(number, handler)


def _default_key() -> keys.Key:
    """The key of a job that is given no options."""
    return keys.find_key(None, keys.trusts_network())


def _run_store(host: str, port: int, announce: Callable[[str], None]) -> None:
    wakeup = Wakeup()
    key = _default_key()
    with _stop_requests(wakeup.wake) as requests, contextlib.closing(store.StandaloneStore(host, port)) as served:
        served.sign(key.secret, keys.trusts_network())
        announce(f"The store is at {served.location.url.removeprefix('tcp://')}.")
        while not requests:
            wakeup.sleep(timing.SPAWN_POLL)  # A signal that another thread has received wakes nobody.


def _import_all(modules: Sequence[str]) -> None:
    scope = vars(sys.modules["__main__"])
    for name in [each for each in scope if not each.startswith("__")]:  # Or the command's `main` would be the caller's.
        del scope[name]
    sys.path.insert(0, os.getcwd())  # As for `python -m`.
    for module in modules:
        importlib.import_module(module)


def _run_worker(
    address: str, name: str, modules: Sequence[str], max_restarts: int | None, announce: Callable[[str], None]
) -> BaseException | None:
    """Returns why the worker has ended for good, unless it was asked to."""
    try:
        check_name(name)
    except RpcError as error:
        raise ValueError(*error.args) from None
    location = store.locate_address(address)
    kind, options = backend_registry._choose(None, None)
    options = options._resolved({"init_method": location.url})
    task = ChildTask(serve, (functools.partial(_import_all, modules), None), kind.name, options)
    worker = SupervisedWorker(name, "auto")
    announced = None  # The last incarnation whose joining was announced.

    def is_wanted_back(_: SupervisedWorker) -> bool:
        """An exception before the first join, such as a failed import, would only come again."""
        incarnation = worker.incarnation
        if requests or incarnation is None:
            return False
        has_raised = incarnation.error is not None and worker.furthest >= child.JOINED
        was_terminated = bool(incarnation.result)  # That is what `serve` returns.
        return bool(incarnation.death) or has_raised or was_terminated

    supervisor = Supervisor([worker], None, task, max_restarts, location, is_wanted_back)
    with contextlib.closing(supervisor), _stop_requests(supervisor.wake) as requests:
        while not (requests or worker.is_over):
            supervisor.step()
            if not worker.is_over and worker.stage >= child.READY and worker.incarnation is not announced:
                announced = worker.incarnation
                announce(f"Worker {name!r} has joined the job at {location}.")
        if not worker.is_over and worker.incarnation is not None and worker.stage >= child.JOINED:
            worker.incarnation.tell()
            deadline = monotonic() + timing.SPAWN_EXIT
            while len(requests) < 2 and monotonic() < deadline and not worker.is_over:
                supervisor.step()
        supervisor.let_exit(is_called_off=lambda: len(requests) >= 2)
    return None if requests or worker.error is None else failures.bare(worker.error)
