"""Rows that time one caller's calls."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks import remote
from benchmarks.links import SERVER, TORCH
from benchmarks.measure import Context, Series, timed

KIB = 1 << 10
MIB = 1 << 20


def noop(context: Context) -> list[Series]:
    return timed(context, "no-op", partial(context.link.call, remote.noop))


def async_calls(context: Context) -> list[Series]:
    start = context.link.start
    assert start is not None

    def operation() -> None:
        for future in [start(remote.noop) for _ in range(1000)]:
            future.wait()

    return timed(context, "1,000 async calls", operation)


def async_wait(context: Context) -> list[Series]:
    start = context.link.rpc.rpc_async
    args = (torch.rand(4),)
    return timed(context, "one rpc_async(...).wait()", lambda: start(SERVER, remote.echo, args).wait())


def by_value(context: Context) -> list[Series]:
    """torch cannot send a lambda, so there it is a named function."""
    call = context.link.call
    step = 1
    if context.place.impl in TORCH:
        return timed(context, "a lambda", lambda: call(operator.add, (2, step)))
    return timed(context, "a lambda", lambda: call(lambda number: number + step, (2,)))


def remote_to_here(context: Context) -> list[Series]:
    rpc = context.link.rpc
    return timed(context, "remote + to_here", lambda: rpc.remote(SERVER, remote.echo, (1,)).to_here())


def proxy_method(context: Context) -> list[Series]:
    counter = context.link.rpc.remote(SERVER, remote.Counter)
    return timed(context, "proxy method", lambda: counter.rpc_sync().increment())


def echo(title: str, nbytes: int, count: int, context: Context) -> list[Series]:
    """Send a tensor, or a dict of `count` tensors, and get it back."""
    link = context.link
    device = context.place.device
    tensors = [torch.rand(nbytes // 4).to(device) for _ in range(count)]
    if context.place.impl == "floor" and nbytes > KIB:
        return timed(context, title, _two_warm_copies(nbytes * count))

    values = [link.convert(tensor) for tensor in tensors]
    payload: Any = values[0] if count == 1 else {f"layer{index}": value for index, value in enumerate(values)}
    operation = partial(link.call, remote.echo, (payload,))

    def operation_on_gpu() -> None:
        operation()
        torch.cuda.synchronize()

    series = timed(context, title, operation_on_gpu if device == "cuda" else operation)
    # Checked last, when buffers are being reused: a fast wrong answer must not count.
    reply = operation()
    for sent, received in zip(tensors, [reply] if count == 1 else [reply[key] for key in payload], strict=True):
        if not torch.equal(sent, torch.asarray(received, copy=True)):
            raise AssertionError(f"{title}: the echo differs from what was sent")
    return series


def _two_warm_copies(nbytes: int) -> Callable[[], None]:
    sent, served, returned = (np.ones(nbytes, np.uint8) for _ in range(3))

    def operation() -> None:
        np.copyto(served, sent)
        np.copyto(returned, served)

    return operation
