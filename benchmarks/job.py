"""Runs some rows on one implementation, in processes of their own."""

import multiprocessing
import multiprocessing.connection
import os
import socket
import tempfile
import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection

import torch

from benchmarks import netns, remote
from benchmarks.links import Place, connect
from benchmarks.measure import Context, Series
from benchmarks.rows import Row

# Forking from a parent that has imported torch, and used none of it, saves seconds for each process.
_fork = multiprocessing.get_context("fork")


class JobError(Exception):
    pass


@dataclass(frozen=True)
class Settings:
    seconds: float
    timeout: float
    device: str
    transports: list[str] | None
    namespaces: tuple[str, str] | None


def run(impl: str, rows: Sequence[Row], settings: Settings) -> list[Series]:
    world_size = rows[0].world_size
    host, interface = (netns.ADDRESSES[0], netns.INTERFACE) if settings.namespaces else ("127.0.0.1", "lo")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    barrier = _fork.Barrier(world_size - 1)
    processes = []
    pipes = []
    with tempfile.TemporaryFile("a+", errors="replace") as log:
        try:
            for rank in range(world_size):
                place = Place(impl, rank, world_size, host, port, interface, settings.device, settings.transports)
                reader, writer = _fork.Pipe(duplex=False)
                args = (Context(place, settings.seconds, barrier.wait), rows, settings, writer, log.fileno())
                process = _fork.Process(target=_rank, args=args)
                process.start()
                writer.close()
                processes.append(process)
                pipes.append(reader)
            return _collect(pipes, needed=pipes if rows[0].whole_job else pipes[1:], timeout=settings.timeout)
        except JobError as error:
            log.seek(0)
            raise JobError(f"{error}\n{log.read()[-3000:]}") from None
        finally:
            # A graceful shutdown is not measured, and takes long after the rows that leave work behind.
            for process in processes:
                process.kill()
            for process in processes:
                process.join()


def _collect(pipes: list[Connection], needed: list[Connection], timeout: float) -> list[Series]:
    """Wait for the reports, adding up what several callers report under one title."""
    merged: dict[tuple[str, str], Series] = {}
    waiting = set(needed)
    deadline = time.monotonic() + timeout
    while waiting:
        ready = multiprocessing.connection.wait(pipes, max(0, deadline - time.monotonic()))
        if not ready:
            raise JobError(f"no result after {timeout:g} s")
        for rank, pipe in enumerate(pipes):
            if pipe not in ready:
                continue
            try:
                report = pipe.recv()
            except EOFError:
                raise JobError(f"rank {rank} died") from None
            if isinstance(report, str):
                raise JobError(f"rank {rank} failed:\n{report}")
            waiting.discard(pipe)
            for series in report:
                earlier = merged.setdefault((series.title, series.unit), series)
                if earlier is not series:
                    earlier.samples[0] += series.samples[0]
    return list(merged.values())


def _rank(context: Context, rows: Sequence[Row], settings: Settings, results: Connection, log: int) -> None:
    os.dup2(log, 1)
    os.dup2(log, 2)
    place = context.place
    try:
        if settings.namespaces:
            netns.enter(settings.namespaces[place.rank > 0])
        if place.rank == 0 and not rows[0].whole_job:
            connect(place)
        else:
            report = [replace(series, row=row.name) for row in rows for series in row.measure(context)]
            if place.across_hosts and place.impl != "floor" and place.device == "cpu" and not rows[0].whole_job:
                _check_tensors_use_the_network(context)
            results.send(report)
    except Exception:
        results.send(traceback.format_exc())
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()  # Keep serving until killed, and do not outlive a parent that was killed itself.
    os._exit(1)


def _check_tensors_use_the_network(context: Context) -> None:
    """The namespaces share a kernel, so an implementation could find a way round the veth pair."""
    tensor = torch.rand(1 << 20)
    before = netns.bytes_sent()
    context.link.call(remote.echo, (context.link.convert(tensor),))
    if netns.bytes_sent() - before < tensor.nbytes:
        raise AssertionError("a tensor reached the other namespace without crossing the network")
