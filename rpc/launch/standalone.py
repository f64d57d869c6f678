"""What `farcall key`, `store` and `worker` run. The last two go on until SIGTERM or Ctrl-C."""

from __future__ import annotations

import contextlib
import importlib
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence

from farcall.backends.wakeup import Wakeup
from farcall.rpc import keys, timing
from farcall.rpc.codec import failures
from farcall.rpc.errors import RpcError
from farcall.rpc.startup import backend_registry, store
from farcall.rpc.supervision import child
from farcall.rpc.supervision.child import Assignment, Child, ChildTask
from farcall.rpc.supervision.incarnation import Incarnation
from farcall.rpc.supervision.supervisor import Supervisor
from farcall.rpc.worker_info import check_name

from .serving_worker import serve


@contextlib.contextmanager
def _on_stop_signals(action: Callable[[], None]) -> Iterator[None]:
    former = {number: signal.signal(number, lambda *_: action()) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield
    finally:
        for number, handler in former.items():
            signal.signal(number, handler)


def _default_key() -> keys.Key:
    """The key of a job that is given no options."""
    return keys.find_key(None, keys.trusts_network())


def _run_store(host: str, port: int, announce: Callable[[str], None]) -> None:
    wakeup = Wakeup()
    key = _default_key()
    with _on_stop_signals(wakeup.wake), contextlib.closing(store.StandaloneStore(host, port)) as served:
        served.sign(key.secret, keys.trusts_network())
        announce(f"The store is at {served.location.url.removeprefix('tcp://')}.")
        while not wakeup.sleep(timing.SPAWN_POLL):  # A signal that another thread has received wakes nobody.
            pass


def _import_and_serve(me: Child, task: ChildTask, modules: Sequence[str]) -> bool:
    scope = vars(sys.modules["__main__"])
    for name in [each for each in scope if not each.startswith("__")]:  # Or the command's `main` would be the caller's.
        del scope[name]
    sys.path.insert(0, os.getcwd())  # As for `python -m`.
    for module in modules:
        importlib.import_module(module)
    return serve(me, task, None)


def _is_wanted_back(worker: Incarnation) -> bool:
    """An exception before the first join, such as a failed import, would only come again."""
    has_raised = worker.error is not None and worker.history.furthest >= child.JOINED
    was_terminated = bool(worker.result)  # That is what `serve` returns.
    return bool(worker.death) or has_raised or was_terminated


def _run_worker(
    address: str, name: str, modules: Sequence[str], max_restarts: int | None, announce: Callable[[str], None]
) -> BaseException | None:
    """Returns why the worker has ended for good, unless it was asked to. Raises if it could never join."""
    try:
        check_name(name)
    except RpcError as error:
        raise ValueError(*error.args) from None
    location = store.locate_address(address)
    kind, options = backend_registry._choose(None, None)
    task = ChildTask(_import_and_serve, (modules,), kind.name, options._resolved({"init_method": location.url}))
    supervisor = Supervisor([Assignment(name, "auto", None, {})], task, max_restarts, _is_wanted_back)
    announced = None  # The last incarnation whose joining was announced.

    def stop() -> None:
        if supervisor.is_finishing:
            supervisor.abort()
        else:
            supervisor.finish(timing.SPAWN_EXIT)

    with contextlib.closing(supervisor), _on_stop_signals(stop):
        while supervisor.is_active():
            supervisor.step()
            for worker in supervisor.running():
                if worker.stage >= child.READY and worker is not announced:
                    announced = worker
                    announce(f"Worker {name!r} has joined the job at {location}.")
        supervisor.wind_down()
    (last,) = supervisor.workers
    if supervisor.is_finishing or last.error is None:
        return None
    failure = failures.bare(last.error)
    if isinstance(failure, RpcError) and not last.death and last.history.furthest < child.JOINED:
        raise failure
    return failure
