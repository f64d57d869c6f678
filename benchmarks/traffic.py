"""Rows shaped like the traffic of real jobs."""

import itertools
import time
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from benchmarks import remote
from benchmarks.measure import Context, Series, timed

FRAMES_EACH = 200


def _check(title: str, sent: Any, received: Any) -> None:
    """Called last, when buffers are being reused: a fast wrong answer must not count."""
    if not all(map(np.array_equal, *map(tree_leaves, (sent, received)))):
        raise AssertionError(f"{title}: what came back differs from what was sent")


def _sent(context: Context, title: str, value: object, function: Any) -> list[Series]:
    series = timed(context, title, partial(context.link.call, function, (value,)))
    _check(title, value, context.link.call(remote.echo, (value,)))
    return series


def observation(context: Context) -> list[Series]:
    value = {
        "image": torch.randint(256, (3, 64, 64), dtype=torch.uint8),
        "position": torch.rand(3),
        "velocity": torch.rand(3),
        "last_action": torch.tensor(2),
        "joints": np.random.rand(12).astype(np.float32),
        "reward": 0.5,
        "step": 1234,
        "done": False,
    }
    return _sent(context, "an observation", value, len)


def transitions(context: Context) -> list[Series]:
    value = [(torch.rand(4), torch.tensor(step % 2), 1.0, torch.rand(4), False) for step in range(256)]
    return _sent(context, "256 transitions", value, len)


class Transition(NamedTuple):
    state: torch.Tensor
    action: torch.Tensor
    next_state: torch.Tensor
    reward: torch.Tensor


def named_tuples(context: Context) -> list[Series]:
    value = [Transition(torch.rand(4), torch.tensor(step % 2), torch.rand(4), torch.rand(1)) for step in range(256)]
    return _sent(context, "256 named tuples", value, len)


def rows_with_gaps(context: Context) -> list[Series]:
    return _sent(context, "256 rows with gaps", list(torch.rand(256, 16)[:, ::2]), len)


def module(context: Context) -> list[Series]:
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(12)))
    series = timed(context, "a module of 12 layers", partial(context.link.call, len, (model,)))
    _check("a module", model.state_dict(), context.link.call(remote.echo, (model,)).state_dict())
    return series


def weights_to_one(context: Context) -> list[Series]:
    value = {f"layer{index}": torch.rand(128 << 10) for index in range(40)}
    return _sent(context, "20 MiB of weights", value, remote.keep_weights)


def state_dict(context: Context) -> list[Series]:
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 12)
    return _sent(context, "a state_dict of 144 tensors", model.state_dict(), remote.echo)


def rollout(context: Context) -> list[Series]:
    series = timed(context, "a rollout of 3.5 MiB", partial(context.link.call, remote.latest_rollout))
    _check("a rollout", *(context.link.call(remote.latest_rollout) for _ in range(2)))
    return series


def weights(context: Context) -> list[Series]:
    """The first caller pushes to all the other ranks."""
    rpc = context.link.rpc
    if context.place.rank != 1:
        return []
    values = {f"layer{index}": torch.rand(128 << 10) for index in range(80)}

    def push() -> None:
        for future in [rpc.rpc_async(rank, remote.keep_weights, (values,)) for rank in (0, 2, 3, 4)]:
            future.wait()

    return timed(context, "40 MiB of weights to four workers", push)


def publishing(context: Context) -> list[Series]:
    """The same weights reach the same workers, pushed and published. Each reader looks at every page that it gets."""
    rpc = context.link.rpc
    if context.place.rank != 1:
        return []
    values = {f"layer{index}": torch.rand(128 << 10) for index in range(80)}
    latest = rpc.Latest()

    def push() -> None:
        rpc.wait_all([rpc.rpc_async(rank, remote.use_weights, (values,)) for rank in (0, 2, 3, 4)])

    def publish(readers: tuple[int, ...]) -> float:
        """Returns the publisher's own microseconds."""
        began = time.perf_counter()
        version = latest.publish(values)
        took = time.perf_counter() - began
        rpc.wait_all([rpc.rpc_async(rank, remote.use_published, (latest, version - 1)) for rank in readers])
        return took * 1e6

    series = timed(context, "40 MiB pushed to four readers", push)
    series += timed(context, "40 MiB published to four readers", partial(publish, (0, 2, 3, 4)))
    for readers in ((0,), (0, 2, 3, 4)):
        series.append(Series(f"publish alone, {len(readers)} reading", "us", [publish(readers) for _ in range(30)]))
    _check("published weights", values, rpc.rpc_sync(0, latest.get)[1])
    return series


def queue_items(context: Context) -> list[Series]:
    rpc = context.link.rpc
    item = torch.rand(4)
    items = rpc.rpc_sync(0, rpc.Queue)
    series = timed(context, "a put and a get", lambda: (items.put(item), items.get()))
    with rpc.stream(0, itertools.repeat, (item,)) as stream:
        return series + timed(context, "1,000 items of a stream", lambda: list(itertools.islice(stream, 1000)))


def observers(context: Context) -> list[Series]:
    """The first caller times rounds in which each caller asks the server about its frames, one after another."""
    rpc = context.link.rpc
    if context.place.rank != 1:
        return []

    def play() -> None:
        for future in [rpc.rpc_async(rank, _observe) for rank in range(1, context.place.world_size)]:
            future.wait()

    return timed(context, f"four observers, {FRAMES_EACH} frames each", play)


def _observe() -> None:
    from farcall import rpc

    frame = torch.randint(256, (4, 84, 84), dtype=torch.uint8)
    for _ in range(FRAMES_EACH):
        rpc.rpc_sync(0, remote.act, (frame,))
