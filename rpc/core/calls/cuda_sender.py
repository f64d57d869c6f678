"""Sends the frames that have loads, so that no sender waits for a stream.

A frame leaves once its loads have been taken. So a slow kernel holds up only the frames that follow it on its stream,
and if one fails, the receiver gets an error and not its bytes. Loads go from GPU to GPU if the backend can do that and
both sides have room to spare. The others are *staged*: they pass through pinned memory, in the frame if they are small,
or else in pieces before it.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import pickle
import threading
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from time import monotonic
from typing import Any, TypeVar

import torch

from farcall.backends.base import Backend, Part
from farcall.backends.wakeup import Wakeup
from farcall.rpc import streams, timing
from farcall.rpc.codec import device_buffers
from farcall.rpc.codec.decoder import Stranded
from farcall.rpc.codec.device_buffers import DeviceBuffer
from farcall.rpc.core.cluster.peer import Peer
from farcall.rpc.errors import RpcError
from farcall.rpc.protocol import frames
from farcall.rpc.runtime.futures import Future
from farcall.rpc.runtime.threads import start_thread
from farcall.rpc.runtime.timer_thread import TimerThread

from . import reservations
from .outgoing import Outgoing

log = logging.getLogger("farcall")

T = TypeVar("T")
Steps = Generator[None, None, T]  # It yields whenever it has to wait.
Loads = dict[int, DeviceBuffer]  # By their place among the parts.

PIECE_BYTES = 4 << 20
_PIECES_UNANSWERED = 4


class _RemoteError(Exception):
    """It holds a `Stranded`, and not the exception, whose traceback would keep the loads alive."""


class CudaSender:
    def __init__(
        self,
        name: str,
        backend: Backend,
        timer: TimerThread,
        start_call: Callable[..., Future[Any]],
        send_on: Callable[[Outgoing], object],
    ) -> None:
        """`send_on` is given each message once it has ordinary parts in place of its device buffers."""
        self._name = name
        self._backend = backend
        self._timer = timer
        self._start_call = start_call
        self._send_on = send_on
        self._handed_in: deque[tuple[object, Steps[None]] | None] = deque()  # None closes.
        self._wakeup = Wakeup()
        self._thread: threading.Thread | None = None
        self._last_progress = 0.0

    def send(self, message: Outgoing) -> None:
        """The message leaves later, on the CUDA sender's thread, unless the worker closes first."""
        parts: Sequence[Any] = message.parts
        loads = {place: part for place, part in enumerate(parts) if type(part) is DeviceBuffer}
        line = (message.peer.uid, frozenset([load.stream for load in loads.values()]))
        if self._thread is None:
            self._timer.soon(self._start)
            self._timer.wake()
        self._hand_in((line, self._ship(message, loads)))

    def _hand_in(self, item: tuple[object, Steps[None]] | None) -> None:
        self._handed_in.append(item)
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
        """One stream's frames to one peer go in order, so only the first of each line is looked at."""
        lines: dict[object, deque[Steps[None]]] = {}
        while True:
            while self._handed_in:
                if (added := self._handed_in.popleft()) is None:
                    return
                lines.setdefault(added[0], deque()).append(added[1])
                self._last_progress = monotonic()
            for key, line in list(lines.items()):
                while line and _is_over(line[0]):
                    line.popleft()
                if not line:
                    del lines[key]
            pause = min((monotonic() - self._last_progress) / timing.GPU_LOOKS, timing.LONGEST_GPU_PAUSE)
            self._wakeup.sleep(pause if lines else timing.NEVER)

    def _until(self, condition: Callable[[], object]) -> Steps[None]:
        while not condition():
            yield
        self._last_progress = monotonic()

    def _ship(self, message: Outgoing, loads: Loads) -> Steps[None]:
        peer = message.peer
        parts = list(message.parts)
        frame = frames.number_of(message.head)
        try:
            for load in loads.values():
                if load.taken is not None:
                    yield from self._until(load.taken.query)
            carried = yield from self._agree_on_carrying(peer, frame, loads)
            staged = {place: load for place, load in loads.items() if place not in carried}
            for place, part in (yield from self._stage(peer, frame, staged)).items():
                parts[place] = part
            for place, load in carried.items():
                parts[place] = load.buffer
            # The backend's transfer follows the current streams.
            departures = [streams.for_transfers(load.buffer.device).departures for load in carried.values()]
        except Exception as error:
            stranded = error.args[0] if type(error) is _RemoteError else Stranded(error, self._name)
            message.head = frames.with_pickle(message.head, pickle.dumps(stranded))
            parts = []
            departures = []
        message.parts = parts
        with streams.Using(departures):
            self._send_on(message)
        if message.is_abandoned or not message.parts:
            with contextlib.suppress(RpcError):  # This worker is closing.
                self._start_call(peer, reservations.forget, (frame,), None, 0)

    def _agree_on_carrying(self, peer: Peer, frame: int, loads: Loads) -> Steps[Loads]:
        """Returns the loads that stay on GPUs."""
        chosen = {place: load for place, load in loads.items() if load.buffer.is_cuda and load.target.type == "cuda"}
        if peer.is_self:
            return chosen
        usual = (peer.request_terms if frame > 0 else peer.reply_terms).device_map
        along = {place: load for place, load in chosen.items() if load.buffer.device in usual}
        if along or not self._backend.carries_against_maps:
            chosen = along
        sizes: Counter[torch.device] = Counter()
        for load in chosen.values():
            sizes[load.target] += load.nbytes
        if not self._backend.carries_devices or sizes.total() < device_buffers.SMALL_LOAD:
            return {}
        if not reservations.has_room_for(
            {load.buffer.device: 0 for load in chosen.values()}
        ):  # For the carrier's own use.
            return {}
        is_granted = yield from self._answer(
            peer, self._start_call(peer, reservations.promise, (frame, dict(sizes)), None, 0)
        )
        return chosen if is_granted else {}

    def _stage(self, peer: Peer, frame: int, loads: Loads) -> Steps[dict[int, Part]]:
        """Returns what stands for each load in the frame."""
        if sum([load.nbytes for load in loads.values()]) <= PIECE_BYTES:
            downloads = {place: device_buffers.download(load.buffer) for place, load in loads.items()}
            for _, done in downloads.values():
                if done is not None:
                    yield from self._until(done.query)
            return {place: on_host.numpy().data for place, (on_host, _) in downloads.items()}
        wanted = {place: (load.nbytes, load.target) for place, load in loads.items()}
        yield from self._answer(peer, self._start_call(peer, reservations.allocate, (frame, wanted), None, 0))
        unanswered: deque[Future[None]] = deque()
        for place, start, on_host, done in _one_ahead(_downloads_in_pieces(loads)):
            if done is not None:
                yield from self._until(done.query)
            if len(unanswered) == _PIECES_UNANSWERED:
                yield from self._answer(peer, unanswered.popleft())
            unanswered.append(
                self._start_call(peer, reservations.fill, (frame, place, start, on_host.numpy()), None, 0)
            )
            yield  # The other lines get their turn.
        for future in unanswered:
            yield from self._answer(peer, future)
        return {place: memoryview(bytearray(1)) for place in loads}

    def _answer(self, peer: Peer, future: Future[T]) -> Steps[T]:
        self._backend.flush()
        future._listen(self._wakeup.wake)
        yield from self._until(future.done)
        try:
            return future.value()
        except Exception as error:
            raise _RemoteError(Stranded(error, peer.name)) from None

    def close(self) -> None:
        """The clock must have stopped."""
        if self._thread is not None:
            self._hand_in(None)
            self._thread.join(timing.CLOSING_THREADS)


def _is_over(shipment: Steps[None]) -> bool:
    try:
        return next(shipment, True) is True
    except BaseException:  # Or all later frames would stay here.
        log.exception("farcall's CUDA sender failed; please report this.")
        return True


def _downloads_in_pieces(loads: Loads) -> Iterator[tuple[int, int, torch.Tensor, torch.cuda.Event | None]]:
    for place, load in loads.items():
        for start in range(0, load.nbytes, PIECE_BYTES):
            yield place, start, *device_buffers.download(load.buffer[start : start + PIECE_BYTES])


def _one_ahead(items: Iterable[T]) -> Iterator[T]:
    """Each item comes once the next has been made. So a piece is being copied while the one before it is sent."""
    padded: Iterable[Any] = itertools.chain(items, [None])
    return (item for item, _ in itertools.pairwise(padded))
