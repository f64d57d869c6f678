"""Rows that count what a call costs both workers together. Unlike times, these are much the same on every host."""

import os
import subprocess
import sys
import threading
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import torch

from benchmarks import remote
from benchmarks.links import SERVER, connect
from benchmarks.measure import Context, Series

CALLS = 2000
# All system calls, and then those of a spin, which only pass the time.
_EVENTS = ("raw_syscalls:sys_enter", "syscalls:sys_enter_sched_yield", "syscalls:sys_enter_poll")
_python_calls = [0]


def _operations(context: Context) -> dict[str, Callable[[], object]]:
    call = context.link.call
    start = context.link.rpc.rpc_async
    small = (torch.rand(4),)
    return {
        "no-op": partial(call, remote.noop),
        "4 floats": partial(call, remote.echo, small),
        "one rpc_async(...).wait()": lambda: start(SERVER, remote.echo, small).wait(),
    }


def _repeat(operation: Callable[[], object], times: int) -> None:
    for _ in range(times):
        operation()


def _count(frame: FrameType, event: str, argument: Any) -> None:
    _python_calls[0] += 1


def python_calls_so_far() -> int:
    return _python_calls[0]


def python_calls(context: Context) -> list[Series]:
    """Runs on the server too, since a thread can be traced only from its start."""
    threading.settrace(_count)
    sys.settrace(_count)
    if context.place.rank == 0:
        connect(context.place)
        return []
    series = []
    for title, operation in _operations(context).items():
        _repeat(operation, CALLS // 10)
        before = context.link.call(python_calls_so_far) + python_calls_so_far()
        _repeat(operation, CALLS)
        counted = python_calls_so_far() + context.link.call(python_calls_so_far) - before
        series.append(Series(f"{title}, Python functions", "a call", [counted / CALLS]))
    return series


def system_calls(context: Context) -> list[Series]:
    """Needs `perf`, the right to use it, and a mounted tracefs."""
    pids = f"{remote.pid()},{context.link.call(remote.pid)}"
    series = []
    for title, operation in _operations(context).items():
        command = ["perf", "stat", "-x,", "-e", ",".join(_EVENTS), "-p", pids, "sh", "-c", "echo; cat"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as perf:
            assert perf.stdout is not None
            if not os.read(perf.stdout.fileno(), 1):
                raise RuntimeError(f"perf cannot count system calls here: {perf.communicate()[1].decode()}")
            _repeat(operation, 10 * CALLS)
            lines = perf.communicate()[1].decode().splitlines()
        every, *spinning = (int(line.split(",")[0]) for line in lines if "sys_enter" in line)
        series.append(Series(f"{title}, system calls", "a call", [(every - sum(spinning)) / (10 * CALLS)]))
        series.append(Series(f"{title}, system calls in spins", "a call", [sum(spinning) / (10 * CALLS)]))
    return series
