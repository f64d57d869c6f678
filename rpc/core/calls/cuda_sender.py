"""Sends the frames that have device buffers, so that no sender waits for a stream.

A frame leaves once the GPU has filled its buffers. So a slow kernel holds up only the frames that follow it on its
stream, and if one fails, the receiver gets an error and not its bytes. Buffers go from GPU to GPU by CUDA IPC where
that works, or else if the backend can carry them and both sides have room to spare. The others are *staged*: they pass
through pinned memory, in the frame if they are small, or else in pieces before it.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import pickle
import socket
import threading
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any, NamedTuple, TypeVar

import torch

from farcall.backends.base import Backend, Part
from farcall.backends.wakeup import Wakeup
from farcall.rpc import streams, timing
from farcall.rpc.codec import device_buffers, failures, ipc_memory
from farcall.rpc.codec.decoder import TransferFailed
from farcall.rpc.codec.device_buffers import DeviceBuffer
from farcall.rpc.core.cluster.peer import Peer
from farcall.rpc.errors import RpcError, WorkerLostError
from farcall.rpc.protocol import frames
from farcall.rpc.runtime.futures import Future
from farcall.rpc.runtime.threads import start_thread
from farcall.rpc.runtime.timer_thread import TimerThread

from . import cuda_ipc, reservations
from .cuda_ipc import IpcRoute, IpcTrial
from .outgoing import Outgoing

log = logging.getLogger("farcall")

T = TypeVar("T")
Steps = Generator[None, None, T]  # It yields whenever it has to wait.
Buffers = dict[int, DeviceBuffer]  # By their place among the parts.

PIECE_BYTES = 4 << 20
_PIECES_UNANSWERED = 4


class _RemoteError(Exception):
    """It holds a `TransferFailed`, and not the exception, whose traceback would keep the buffers alive."""


class _StagedPiece(NamedTuple):
    place: int  # Of its buffer among the parts.
    start: int
    on_host: torch.Tensor
    downloaded: torch.cuda.Event | None


@dataclass(eq=False, repr=False)
class CudaSender:
    _name: str
    _backend: Backend
    _timer: TimerThread
    _start_call: Callable[..., Future[Any]]
    _send_on: Callable[[Outgoing], object]  # It gets each message once that has ordinary parts for its device buffers.

    def __post_init__(self) -> None:
        self._submitted: deque[tuple[object, Steps[None]]] = deque()  # Each with the key of its queue.
        self._is_closed = False
        self._wakeup = Wakeup()
        self._thread: threading.Thread | None = None
        self._last_progress = 0.0

    def send(self, message: Outgoing) -> None:
        """The message leaves later, on the CUDA sender's thread, unless the worker closes first."""
        parts: Sequence[Any] = message.parts
        buffers = {place: part for place, part in enumerate(parts) if type(part) is DeviceBuffer}
        queue_key = (message.peer.uid, frozenset([each.stream for each in buffers.values()]))
        if self._thread is None:
            self._timer.soon(self._start)
            self._timer.wake()
        self._submitted.append((queue_key, self._transfer(message, buffers)))
        self._wakeup.wake()

    def _start(self) -> None:
        """On the timer thread, so that only one thread is started."""
        if self._thread is None:
            thread = threading.Thread(target=self._run, name="farcall-cuda", daemon=True)
            try:
                start_thread(thread)
            except RuntimeError:
                self._timer.later(timing.TICK, self._start)
            else:
                self._thread = thread

    def _run(self) -> None:
        """One stream's frames to one peer go in order, so only the first of each queue is advanced."""
        queues: dict[object, deque[Steps[None]]] = {}
        while not self._is_closed:
            while self._submitted:
                key, transfer = self._submitted.popleft()
                queues.setdefault(key, deque()).append(transfer)
                self._last_progress = monotonic()
            for key, queue in list(queues.items()):
                while queue and not _advance(queue[0]):
                    queue.popleft()
                if not queue:
                    del queues[key]
            pause = min((monotonic() - self._last_progress) * timing.GPU_PAUSE_SHARE, timing.LONGEST_GPU_PAUSE)
            self._wakeup.sleep(pause if queues else timing.NEVER)

    def _until(self, condition: Callable[[], object]) -> Steps[None]:
        while not condition():
            yield
        self._last_progress = monotonic()

    def _transfer(self, message: Outgoing, buffers: Buffers) -> Steps[None]:
        peer = message.peer
        parts = list(message.parts)
        frame = frames.number_of(message.head)
        try:
            for each in buffers.values():
                if each.taken is not None:
                    yield from self._until(each.taken.query)
            shared_parts = yield from self._share(peer, frame, buffers)
            others = {place: each for place, each in buffers.items() if place not in shared_parts}
            carried = yield from self._agree_on_carrying(peer, frame, others)
            staged = {place: each for place, each in others.items() if place not in carried}
            staged_parts = yield from self._stage(peer, frame, staged)
            for place, part in (shared_parts | staged_parts).items():
                parts[place] = part
            for place, each in carried.items():
                parts[place] = each.buffer
            # The backend's transfer follows the current streams.
            departures = [streams.for_transfers(each.buffer.device).departures for each in carried.values()]
        except Exception as error:
            stranded = error.args[0] if type(error) is _RemoteError else TransferFailed(error, self._name)
            message.head = frames.with_pickle(message.head, pickle.dumps(stranded))
            parts = []
            departures = []
        message.parts = parts
        with streams.UsingStreams(departures):
            self._send_on(message)
        if message.is_abandoned or not message.parts:
            with contextlib.suppress(RpcError):  # This worker is closing.
                self._call(peer, reservations.forget, frame)

    def _share(self, peer: Peer, frame: int, buffers: Buffers) -> Steps[dict[int, Part]]:
        """Send the buffers that can go by CUDA IPC. Returns what stands for each of them in the frame."""
        chosen = _between_gpus(buffers)
        if peer.is_self or peer.lost or sum(each.nbytes for each in chosen.values()) < device_buffers.SMALL_BUFFER:
            return {}
        routes: dict[int, IpcRoute] = {}
        for place, each in chosen.items():
            route = yield from self._route_between(peer, each.buffer.device, each.target)
            if route.slots:
                routes[place] = route
        if not routes:
            return {}
        yield from self._allocate(peer, frame, {place: buffers[place] for place in routes})
        readings = []
        for place, route in routes.items():
            for start in range(0, buffers[place].nbytes, cuda_ipc.SLOT_BYTES):
                piece = buffers[place].buffer[start : start + cuda_ipc.SLOT_BYTES]
                reading = yield from self._share_piece(peer, route, piece, (frame, place, start))
                readings.append(reading)
        for reading in readings:
            yield from self._answer(peer, reading)
        return {place: memoryview(bytearray(1)) for place in routes}

    def _route_between(self, peer: Peer, source: torch.device, target: torch.device) -> Steps[IpcRoute]:
        """It is tried at its first use. If a GPU was only too full for that, it is tried again at the next."""
        route: IpcRoute = peer.ipc_routes.setdefault((source, target), IpcRoute())
        yield from self._until(lambda: not route.is_on_trial)
        if route.slots or route.refusal:
            return route
        route.is_on_trial = True
        try:
            trial = IpcTrial(source)
            yield from self._until(trial.written.query)
            opening = self._call(peer, cuda_ipc.open_buffer, route.number, trial.handle, target, trial.expected)
            yield from self._wait_for(opening)
            opening.value()
            route.slots = [] if peer.lost else trial.slots
        except (torch.OutOfMemoryError, WorkerLostError):
            pass
        except Exception as error:
            route.refusal = failures.text_of(error).partition("\n")[0] or type(error).__name__
            level = logging.WARNING if peer.record.hostname == socket.gethostname() else logging.DEBUG
            log.log(level, "%r cannot use CUDA IPC from %s to %r: %s.", self._name, source, peer.name, route.refusal)
        finally:
            route.is_on_trial = False
        return route

    def _share_piece(
        self, peer: Peer, route: IpcRoute, piece: torch.Tensor, destination: tuple[int, int, int]
    ) -> Steps[Future[None]]:
        """Returns the call in which the peer reads it."""
        yield from self._until(route.free_slot)
        slot = route.free_slot()
        assert slot is not None
        slot.is_filling = True
        try:
            yield from self._until(ipc_memory.write(slot.memory[: len(piece)], piece).query)
            slot.reading = self._call(peer, cuda_ipc.read_slot, route.number, slot.offset, len(piece), *destination)
        finally:
            slot.is_filling = False
        slot.reading._listen(self._wakeup.wake)
        self._backend.flush()
        return slot.reading

    def _allocate(self, peer: Peer, frame: int, buffers: Buffers) -> Steps[None]:
        wanted = {place: (each.nbytes, each.target) for place, each in buffers.items()}
        yield from self._answer(peer, self._call(peer, reservations.allocate, frame, wanted))

    def _agree_on_carrying(self, peer: Peer, frame: int, buffers: Buffers) -> Steps[Buffers]:
        """Returns the buffers that stay on GPUs."""
        chosen = _between_gpus(buffers)
        if peer.is_self:
            return chosen
        usual = (peer.request_terms if frame > 0 else peer.reply_terms).device_map
        along = {place: each for place, each in chosen.items() if each.buffer.device in usual}
        if along or not self._backend.carries_against_maps:
            chosen = along
        sizes: Counter[torch.device] = Counter()
        for each in chosen.values():
            sizes[each.target] += each.nbytes
        if not self._backend.carries_devices or sizes.total() < device_buffers.SMALL_BUFFER:
            return {}
        sources = {each.buffer.device: 0 for each in chosen.values()}
        if not reservations.has_room_for(sources):  # The carrier needs spare memory on this side too.
            return {}
        is_granted = yield from self._answer(peer, self._call(peer, reservations.promise, frame, dict(sizes)))
        return chosen if is_granted else {}

    def _stage(self, peer: Peer, frame: int, buffers: Buffers) -> Steps[dict[int, Part]]:
        """Returns what stands for each buffer in the frame."""
        if sum([each.nbytes for each in buffers.values()]) <= PIECE_BYTES:
            downloads = {place: device_buffers.download(each.buffer) for place, each in buffers.items()}
            for _, done in downloads.values():
                if done is not None:
                    yield from self._until(done.query)
            return {place: on_host.numpy().data for place, (on_host, _) in downloads.items()}
        yield from self._allocate(peer, frame, buffers)
        unanswered: deque[Future[None]] = deque()
        for piece in _one_ahead(_downloads_in_pieces(buffers)):
            if piece.downloaded is not None:
                yield from self._until(piece.downloaded.query)
            if len(unanswered) == _PIECES_UNANSWERED:
                yield from self._answer(peer, unanswered.popleft())
            data = piece.on_host.numpy()
            unanswered.append(self._call(peer, reservations.fill, frame, piece.place, piece.start, data))
            yield  # The other queues must not wait for the whole of a large buffer.
        for future in unanswered:
            yield from self._answer(peer, future)
        return {place: memoryview(bytearray(1)) for place in buffers}

    def _call(self, peer: Peer, function: Callable[..., T], *args: object) -> Future[T]:
        return self._start_call(peer, function, args, None, 0)

    def _wait_for(self, future: Future[Any]) -> Steps[None]:
        self._backend.flush()
        future._listen(self._wakeup.wake)
        yield from self._until(future.done)

    def _answer(self, peer: Peer, future: Future[T]) -> Steps[T]:
        yield from self._wait_for(future)
        try:
            return future.value()
        except Exception as error:
            raise _RemoteError(TransferFailed(error, peer.name)) from None

    def close(self) -> None:
        """The timer thread must have stopped."""
        if self._thread is not None:
            self._is_closed = True
            self._wakeup.wake()
            self._thread.join(timing.CLOSING_THREADS)


def _between_gpus(buffers: Buffers) -> Buffers:
    return {place: each for place, each in buffers.items() if each.buffer.is_cuda and each.target.type == "cuda"}


def _advance(transfer: Steps[None]) -> bool:
    """Run it until it has to wait. Returns False once it is over."""
    try:
        next(transfer)
        return True
    except StopIteration:
        return False
    except BaseException:  # The thread must go on, or no later frame would ever leave.
        log.exception("farcall's CUDA sender failed; please report this.")
        return False


def _downloads_in_pieces(buffers: Buffers) -> Iterator[_StagedPiece]:
    for place, each in buffers.items():
        for start in range(0, each.nbytes, PIECE_BYTES):
            yield _StagedPiece(place, start, *device_buffers.download(each.buffer[start : start + PIECE_BYTES]))


def _one_ahead(items: Iterable[T]) -> Iterator[T]:
    """Each item comes once the next has been made. So a piece is being copied while the one before it is sent."""
    padded: Iterable[Any] = itertools.chain(items, [None])
    return (item for item, _ in itertools.pairwise(padded))
