"""What a worker can say about itself: its counts, its calls and its threads."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from farcall._local_jobs import FILE_NAME, WorkerAddress
from farcall.backends.base import OBSERVER
from farcall.backends.datapath import arena
from farcall.rpc.core import current
from farcall.rpc.core.calls.call import Call
from farcall.rpc.core.calls.request import Request
from farcall.rpc.errors import RpcError
from farcall.rpc.keys import Key
from farcall.rpc.protocol import frames
from farcall.rpc.protocol.states import AWAITING, NEEDS_TICKET, QUEUED, RUNNING
from farcall.rpc.runtime import waits
from farcall.rpc.runtime.activities import OnThread
from farcall.rpc.startup import store

from . import outside
from .values import MOST_LISTED, RRefInfo, Values

_MOST_CALLS = 1000
_MACHINERY = (
    "farcall",
    "threading",
    "multiprocessing",
    "concurrent",
    "asyncio",
    "selectors",
    "socket",
    "queue",
    "bdb",
    "cmd",
    "pdb",
)


class Inspector:
    def __init__(self) -> None:
        agent = current.agent()
        self.values = Values(agent.control_plane, agent.membership, agent.references)
        self._membership = agent.membership
        self._call_table = agent.call_table
        self._callee = agent.callee
        self._executor = agent.executor
        self._backend = agent.backend
        # Features describe themselves here, in plain data, once they are in use.
        self.sections: dict[str, Callable[[], object]] = {"services": list, "queues": list}
        self.questions: dict[str, Callable[..., dict[str, Any]]] = {"status": self._status, "stacks": self._stacks}
        # Each debugger that is at its prompt, with the call that it is in.
        self.stopped: dict[object, Request | None] = {}
        self._address_file: int | None = None

    def reference_counts(self) -> dict[str, str]:
        creations = sum(call.creation is not None for call in self._call_table.awaited())
        return {name: str(count) for name, count in (self.values.counts() | {"num_pending_futures": creations}).items()}

    def stats(self, values: list[RRefInfo] | None = None) -> dict[str, Any]:
        values = self.values.report() if values is None else values
        return {
            "peers": {
                peer.name: {
                    "called": peer.called.summary(),
                    "served": peer.served.summary(is_served=True),
                }
                for peer in list(self._membership.live.values())
                if peer.called or peer.served
            },
            "queue_depth": len(self._executor.plain) + len(self._executor.nested),
            "pending_calls": len(self._call_table.awaited()),
            "threads": len(self._executor.threads),
            "references": len(values),
            "reference_bytes": sum(each.tensor_bytes for each in values),
        }

    def _calls(self) -> dict[str, Any]:
        """The oldest calls in each direction. A call is known throughout the job as `caller#number`."""
        now = time.monotonic()
        me = self._membership.me.name
        requests = sorted(self._callee.unanswered(), key=lambda each: (each.state != RUNNING, each.arrived))
        stopped = set(self.stopped.copy().values())
        serving: list[dict[str, Any]] = [
            {"id": _id_of(each), "function": each.title, "caller": each.peer.name}
            | {"state": "at a breakpoint" if each in stopped else _state(each)}
            | {"seconds": now - each.arrived, "thread": _thread_of(each)}
            for each in requests[:_MOST_CALLS]
        ]
        waiters = {call: thread.ident for thread in waits.thread_states() for call in _calls_awaited_by(thread)}
        waiting = [
            {"id": f"{me}#{call.id}", "function": call.name, "callee": call.peer.name}
            | {"seconds": now - call.started, "thread": waiters.get(call)}
            | {"made_by": _id_of(call.parent)}
            for call in self._call_table.awaited()[:_MOST_CALLS]
        ]
        return {"serving": serving, "waiting": waiting}

    def _coroutines(self) -> list[dict[str, Any]]:
        """Each waiting `async def` handler, in the shape of a thread."""
        found = []
        for request in [each for each in self._callee.unanswered() if each.state == AWAITING][:MOST_LISTED]:
            stack = _stack_of(getattr(request.running, "coroutine", None))
            name = f"coroutine of {request.title}"
            found.append({"id": id(request), "name": name, "stack": stack, "own_stack": stack, "waits_for": None})
        return found

    def open(self, address: WorkerAddress, key: Key) -> None:
        """Let this user's tools find the worker. Without a descriptor to spare, they need the job's address."""
        self.address = address
        self._key = key
        with contextlib.suppress(OSError):
            if arena.available():
                self._address_file = arena.new_memfd(FILE_NAME)
                os.write(self._address_file, json.dumps([os.getpid(), address]).encode())

    def close(self) -> None:
        if self._address_file is not None:
            os.close(self._address_file)
            self._address_file = None

    def _status(self) -> dict[str, Any]:
        values = self.values.report()
        largest = sorted(values, key=lambda each: -each.tensor_bytes)[:MOST_LISTED]
        report = {"stats": self.stats(values), "largest_references": list(map(vars, largest)), **self._calls()}
        return report | {name: describe() for name, describe in self.sections.copy().items()}

    def _stacks(self) -> dict[str, Any]:
        return {"threads": _threads() + self._coroutines(), **self._calls()}

    def answer(self, route: Any, head: bytes) -> None:
        """Answer a tool outside the job, in JSON."""
        question, details = json.loads(head[1:])
        if question == "job":  # It waits for every worker, this one too.
            threading.Thread(
                target=self._ask_all, args=(route,), kwargs=details, name="farcall-inspect", daemon=True
            ).start()
            return
        me = self._membership.me
        report: dict[str, Any] = {"name": me.name, "rank": me.info.id, "pid": os.getpid()}
        report["workers"] = [info.name for info in self._membership.workers()]
        if question in self.questions:
            report |= self.questions[question](**details)
        self._reply(route, report)

    def _ask_all(self, route: Any, about: str, seconds: float) -> None:
        """For a tool on this host, which then need not import torch to read the store."""
        try:
            job = outside.ask_all(
                store.locate_address(self.address.store), self._key, self.address.trusts_network, about, seconds
            )
        except RpcError:
            job = None
        self._reply(route, job)

    def _reply(self, route: Any, report: object) -> None:
        head = frames.BATCH.pack(frames.QUESTION) + json.dumps(report).encode()
        self._backend.reply(OBSERVER, route, head, (), False)


def inspector() -> Inspector:
    """The current agent's."""
    return current.agent().extensions.get(Inspector)


def answer_tool(route: Any, head: bytes) -> None:
    with contextlib.suppress(RpcError):  # This worker is not in its job yet, or has left it.
        inspector().answer(route, head)


def _id_of(request: Request | None) -> str | None:
    return None if request is None else f"{request.peer.name}#{request.id}"


def _stack_of(coroutine: Any) -> list[str]:
    chain = []
    frame = getattr(coroutine, "cr_frame", None)
    while frame is not None:
        chain.append((frame, frame.f_lineno))
        coroutine = getattr(coroutine, "cr_await", None)
        frame = getattr(coroutine, "cr_frame", None)
    return traceback.StackSummary.extract(iter(chain)).format()


def _state(request: Request) -> str:
    state = request.state
    ticket = request.lock_ticket
    holder = ticket.lock.holder if state == NEEDS_TICKET and ticket is not None else None
    return state if holder is None else f"{QUEUED} behind {holder.name}"


def _thread_of(request: Request) -> int | None:
    if request.state == RUNNING and request.thread is not None:
        return request.thread.ident
    return id(request) if request.state == AWAITING else None


def _calls_awaited_by(thread: waits.ThreadState) -> list[Call]:
    """Through futures, but not through what other threads do."""
    reached = waits.reach(OnThread(thread, 0.0).blockers(False), through=lambda node: type(node) is waits.Notifier)
    return [each for each in reached if isinstance(each, Call)]


def _own_stack(innermost: FrameType) -> list[str]:
    """Without the frames of farcall, and of what starts threads or waits, unless the program has called them."""
    kept = []
    is_called_by_program = False
    for frame, line in reversed(list(traceback.walk_stack(innermost))):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        is_programs = package not in _MACHINERY and frame.f_code.co_filename != "<string>"
        if is_programs or is_called_by_program:
            kept.append((frame, line))
        is_called_by_program = is_programs
    return traceback.StackSummary.extract(iter(kept)).format()


def _threads() -> list[dict[str, Any]]:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    subjects = {each.ident: each.waiting_on for each in waits.thread_states()}
    waits_for = {ident: subject.describe() for ident, subject in subjects.items() if subject is not None}
    return [
        {"id": ident, "name": names.get(ident, "(not Python's)"), "stack": traceback.format_stack(frame)}
        | {"waits_for": waits_for.get(ident), "own_stack": _own_stack(frame)}
        for ident, frame in sys._current_frames().items()
        if ident != threading.get_ident()
    ]
