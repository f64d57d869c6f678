"""A worker that only serves, until its parent says that it is done."""

from __future__ import annotations

import atexit
import os
import signal
import sys
import threading
from collections.abc import Callable

from farcall.backends import forks
from farcall.rpc import hooks, timing
from farcall.rpc.core import current
from farcall.rpc.core.calls.call import Call
from farcall.rpc.core.calls.startup_queue import StartupQueue
from farcall.rpc.errors import RpcError
from farcall.rpc.protocol import frames
from farcall.rpc.runtime import waits
from farcall.rpc.serving.named.hosting import ServiceHost
from farcall.rpc.supervision import child
from farcall.rpc.supervision.child import Child, ChildTask
from farcall.rpc.supervision.exiting import Interruptible
from farcall.rpc.supervision.pickling import dump_result


def _is_open_ended(subject: waits.Waitable) -> bool:
    """Whether it is a wait for what some program may do one day, as opposed to one for a function to return."""
    calls = [each for each in waits.reach([subject]) if isinstance(each, Call)]
    return all(call.flags & frames.PROMPT and not call.is_value() for call in calls)


class _SettingUp:
    """Calls wait for `on_start`, unless that turns out to be the worker's own work, which waits for the job."""

    def __init__(self, me: Child) -> None:
        self._me = me
        self._thread_state = waits.this_thread()
        self.queue = StartupQueue()
        self._has_returned = threading.Event()
        self._main_thread = Interruptible()

    def run(self, on_start: Callable[[], object]) -> None:
        self._thread_state.depth = frames.SETTING_UP
        watcher = threading.Thread(target=self._watch, name="farcall-on-start-watch", daemon=True)
        watcher.start()
        try:
            self._main_thread.run(lambda: child.run_to_its_end(on_start))
        except RpcError:
            if not self._me.may_shut_down():  # Otherwise the end of the job has caused the error.
                raise
        finally:
            self._thread_state.depth = 0
            self._has_returned.set()
        watcher.join()

    def _watch(self) -> None:
        before = None
        waited = 0.0  # How long `on_start` has been waiting on `before`.
        while not self._has_returned.wait(timing.SPAWN_POLL):
            if self._me.may_shut_down():
                self._shut_down_beside_it()
                return
            subject = self._thread_state.waiting_on
            is_blocked = subject is not None and subject is before and _is_open_ended(subject)
            waited = waited + timing.SPAWN_POLL if is_blocked or self._me.assignment.was_still_starting else 0.0
            if waited >= timing.BLOCKED_ON_START and not self.queue.is_over:
                self.release()
            before = subject

    def _shut_down_beside_it(self) -> None:
        self.release()
        self._me.shut_down()
        if self._has_returned.wait(timing.BLOCKED_ON_START):
            return
        self._main_thread.interrupt()
        if self._main_thread.was_interrupted.wait(timing.BLOCKED_ON_START):
            self._has_returned.wait(timing.SPAWN_EXIT)  # For its `finally` blocks.
        if not self._has_returned.is_set():
            self._exit_without_main_thread()

    def _exit_without_main_thread(self) -> None:
        self._me.tell(child.RETURNED, dump_result(None))
        try:
            atexit._run_exitfuncs()
            sys.stdout.flush()
        finally:
            os._exit(0)

    def release(self) -> None:
        self._thread_state.depth = 0
        self.queue.release()
        self._me.tell(child.READY)


def serve(me: Child, task: ChildTask, on_start: Callable[[], object] | None) -> bool:
    """Returns whether it was SIGTERM that ended it."""
    setting_up = _SettingUp(me)
    me.join(task, setting_up.queue)
    agent = current.agent()
    terminations = []
    if me.assignment.world_size is None:  # Slurm and systemd signal every process, and not only the parent.
        signal.signal(signal.SIGTERM, lambda number, _: terminations.append(number))
        forks.in_child.append(lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    if on_start is not None:
        setting_up.run(on_start)
    setting_up.release()
    me.tell(child.DONE)
    while not (agent.status.closed or terminations):
        if me.may_shut_down(timing.SPAWN_POLL):
            break
    if not agent.status.closed:
        hooks.state(ServiceHost).is_expected_back = True  # If it leaves alone, that is a scheduler's doing.
    return bool(terminations)
