"""What a test worker does, from the fork on. `worker_protocol` lists its stages."""

from __future__ import annotations

import asyncio
import faulthandler
import gc
import inspect
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

import numpy.random
import pytest
import torch

from farcall import rpc

from . import timing
from . import worker_protocol as protocol

_channel: Connection | None = None
_reporting = threading.Lock()


def _report(stage: int, text: str = "") -> None:
    assert _channel is not None
    with _reporting:
        _channel.send((stage, text))


def die() -> NoReturn:
    """End this worker as `kill -9` would, without failing the test."""
    if _channel is None:
        raise RuntimeError("die() would end pytest itself. Call it in a `farcall_ranks` test, or on another worker.")
    _report(protocol.DYING)
    os.kill(os.getpid(), signal.SIGKILL)
    os._exit(1)


def check_for_leaks() -> None:
    """For an elastic job, where no common shutdown does it: raise if others go on holding this worker's values."""
    if not rpc._is_current_rpc_agent_set():
        return
    deadline = time.monotonic() + timing.LEAK
    while True:
        gc.collect()  # Until the whole job is clean, since this worker may be the holder.
        held = [each for each in rpc.rref_report() if each.holders]
        if not held or time.monotonic() > deadline:
            break
        time.sleep(timing.LEAK_POLL)
    leaks = [f"Leaking RRef: {each}" for each in held if each.owner == rpc.get_worker_info().name]
    if leaks:
        raise rpc.RRefLeakError("\n".join([*leaks, "Drop these references, or mark the test with check_leaks=False."]))


def _take_on(state: protocol.ProcessState) -> None:
    os.environ.clear()
    os.environ.update(state.environment)
    os.chdir(state.directory)
    sys.path[:] = state.path
    # Or every worker would draw the fork server's numbers.
    torch.default_generator.seed()
    numpy.random.seed()


def _run_body(body: bytes) -> None:
    result = pickle.loads(body)()
    if inspect.iscoroutine(result):
        asyncio.run(result)


def _go_through_stages(channel: Connection) -> None:
    _take_on(channel.recv())
    spec: protocol.WorkerSpec = channel.recv()
    settings = spec.settings
    spec.module.load()
    _report(protocol.LOADED)
    settings.join(spec.name, spec.rank, spec.init_method)
    _report(protocol.JOINED)
    channel.recv()
    if spec.body:
        _run_body(spec.body)
    _report(protocol.DONE)
    if settings.elastic:
        if channel.recv():
            check_for_leaks()
        _report(protocol.CHECKED)
        channel.recv()
    rpc.shutdown(check_leaks=settings.check_leaks and not settings.elastic)
    _report(protocol.CLOSED)


def _describe(error: BaseException) -> str:
    frames = error.__traceback__
    while frames and Path(frames.tb_frame.f_code.co_filename).parent == Path(__file__).parent:
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


def main(channel: int, output: int, stacks: int) -> None:
    global _channel
    os.dup2(output, 1)
    os.dup2(output, 2)
    for descriptor in (channel, output, stacks):
        os.set_inheritable(descriptor, False)
    faulthandler.enable()
    faulthandler.register(protocol.STACKS_SIGNAL, stacks)  # It works while another thread holds the GIL.
    _channel = Connection(channel)
    try:
        _go_through_stages(_channel)
        return
    except pytest.skip.Exception as skipped:
        _report(protocol.SKIPPED, skipped.msg or "")
    except pytest.xfail.Exception as xfailed:
        _report(protocol.XFAILED, xfailed.msg or "")
    except BaseException as error:
        _report(protocol.FAILED, _describe(error))
    threading.Event().wait()  # An exit would make the other ranks fail too, and bury the cause.
