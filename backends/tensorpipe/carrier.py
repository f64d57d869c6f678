"""Carries frames over TensorPipe.

A request is one of its messages, and the reply that message's response. A failed allocation on its receiving thread
would abort the process, so room for a frame is agreed before the frame leaves. With each agreement comes *credit* for
the frames that follow, so that few need that round trip.

A message costs far more than a small frame. So those of a burst travel as one *batch*, and their replies in batches
of their own, so that none waits for a slower one.

TensorPipe gives a message the sender's device map, and a response the reverse of the receiver's. So a frame that needs
the reverse map, and has no response to travel in, is *offered*, and the receiver sends a message to collect it.
"""

from __future__ import annotations

import contextlib
import logging
import mmap
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from urllib.parse import urlparse

import torch

from farcall.backends import timing
from farcall.backends.base import DeviceMap, Identity, Part, Receiver, Settings
from farcall.backends.datapath.buffers import BufferPool, NoMemoryError, has_room_for
from farcall.backends.interrupts import CriticalSection
from farcall.backends.locks import critical
from farcall.backends.net import network
from farcall.backends.net.interfaces import interfaces
from farcall.backends.net.mesh import Mesh
from farcall.backends.net.poller import Poller
from farcall.backends.routing import gpu_of

from . import packing
from .bindings import Endpoint, PipeError, Response
from .choice import Choice
from .packing import CarriedFrame

log = logging.getLogger("farcall")

_CREDIT_BYTES = 8 << 20
_SPARE_BYTES = 16 << 20  # For heads, which come unannounced, and for the copies of small parts.
# The kinds of message. A one-way message is a reply or a batch, and its response is empty.
_REQUEST, _ONE_WAY, _ASK_FOR_ROOM, _OFFER, _COLLECT = range(5)
_MOST_IN_A_BATCH = 256
_BATCHED_BELOW = 8 << 10
BATCHED = object()  # The route of a request that came in a batch.

Packed = CarriedFrame | list[bytes]  # One frame with parts, or the heads of frames with none.
OnResponse = Callable[[Any], object]


class _Pipe:
    def __init__(self, peer: int) -> None:
        self.peer = peer
        self.lock = threading.RLock()  # Guards the fields from here to `credit`.
        # The pipe can open once both are known. They come from the peer's record and its handshake, in either order.
        self.name = ""
        self.address = ""
        self.member: Any = None  # torch's handle for the peer, once the pipe is open.
        self.unsent: list[Callable[[], None]] = []  # The sends that wait for that.
        self.credit = 0  # The bytes that this worker may send without asking.
        self.promised = 0  # The bytes that the peer may send without asking. The carrier's lock guards it.
        self.forward_map: DeviceMap = {}
        self.reverse_map: DeviceMap = {}
        self.unanswered: dict[Response, bool] = {}  # Whichever thread pops one answers it.
        self.batch: deque[bytes] = deque()  # Any thread adds heads, and the polling thread sends them.
        self.is_batch_due = False
        self.offered: deque[Packed] = deque()

    def needs_reverse_map(self, gpu: torch.device | None, is_reply: bool) -> bool:
        """A frame takes the map of its own direction, unless only the other has its GPU."""
        return gpu is not None and (gpu in self.reverse_map if is_reply else gpu not in self.forward_map)

    @critical
    def take_credit(self, size: int) -> bool:
        if self.credit < size:
            return False
        self.credit -= size
        return True

    @critical
    def add_credit(self, size: int) -> None:
        self.credit += size

    @critical
    def postpone_unless_open(self, send: Callable[[], None]) -> bool:
        if self.member is None:
            self.unsent.append(send)
        return self.member is None

    def answer(self, response: Response, message: object) -> None:
        if self.unanswered.pop(response, False):
            response.send(message)

    def answer_all(self) -> None:
        for response in list(self.unanswered):
            self.answer(response, None)


def _interface_of(host: str | None) -> str | None:
    for name, addresses in interfaces().items():
        if host in addresses:
            return name
    return "lo" if host is None or network.is_loopback(host) else None


class Carrier:
    def __init__(
        self,
        settings: Settings,
        choice: Choice,
        me: Identity,
        receiver: Receiver,
        mesh: Mesh,
        poller: Poller,
        pool: BufferPool,
    ) -> None:
        choice.check_secret(settings)
        self._uid = me.uid
        self._receiver = receiver
        self._mesh = mesh
        self._poller = poller
        self._pool = pool
        self._pipes: dict[int, _Pipe] = {}
        self._outstanding: set[object] = set()  # A token for each message that awaits its response.
        self._drained: threading.Event | None = None
        self.lock = threading.RLock()  # Guards the two counts, and each pipe's `promised`.
        self.frames_received = 0
        self.bytes_received = 0
        host = settings.bind_host or network.outward_address()
        self.endpoint = Endpoint(me, _interface_of(host), choice.transports(), choice.channels(me), self._on_message)
        address = self.endpoint.address
        if host and not network.is_loopback(host) and network.is_loopback(urlparse(address).hostname or ""):
            self.endpoint.close()
            raise RuntimeError(
                f"TensorPipe listens on loopback, where other hosts cannot reach it, and not on {host}. It picks "
                'its interface once a process, and only one that is up. Set TP_SOCKET_IFNAME or pass backend="direct".'
            )
        log.warning("%s", choice.exposure(me.name, address))

    def _pipe_of(self, peer: int) -> _Pipe | None:
        """None if the peer is lost."""
        pipe = self._pipes.get(peer)
        if pipe is None and self._mesh.link_of(peer) is not None:
            return self._pipes.setdefault(peer, _Pipe(peer))
        return pipe

    def add_peer(self, peer: int, name: str, forward_map: DeviceMap, reverse_map: DeviceMap, is_used: bool) -> None:
        pipe = self._pipe_of(peer)
        if pipe is not None:
            with CriticalSection(pipe.lock):
                pipe.forward_map = forward_map
                pipe.reverse_map = reverse_map
                pipe.name = name
                if is_used:  # TensorPipe connects at the first message, and this one has no other effect.
                    pipe.unsent.append(partial(self._post, pipe, _ONE_WAY, None))
                self._open_if_ready(pipe)

    def met(self, peer: int, address: str) -> None:
        pipe = self._pipe_of(peer)
        if pipe is not None:
            with CriticalSection(pipe.lock):
                pipe.address = address
                self._open_if_ready(pipe)

    def _open_if_ready(self, pipe: _Pipe) -> None:
        if pipe.member is not None or not (pipe.name and pipe.address):
            return
        try:
            pipe.member = self.endpoint.add(pipe.name, pipe.address, pipe.reverse_map)
        except RuntimeError as error:
            self._fail(pipe, error)
            return
        for send in pipe.unsent:
            self._poller.soon(send)
        pipe.unsent.clear()

    def _fail(self, pipe: _Pipe, error: Exception) -> None:
        self._mesh.report(pipe.peer, f"its TensorPipe connection failed ({str(error).splitlines()[0]})")

    def send(self, peer: int, head: bytes, parts: Sequence[Part], is_reply: bool = False, more: bool = False) -> None:
        """A reply is sent this way if its request came by another route, or in a batch."""
        pipe = self._pipes.get(peer)
        if pipe is None:
            return
        if not parts and (more or pipe.batch) and len(head) < _BATCHED_BELOW:
            pipe.batch.append(head)
            if not pipe.is_batch_due:
                pipe.is_batch_due = True
                self._poller.soon(partial(self._send_batches, pipe))
        elif parts and pipe.needs_reverse_map(gpu_of(parts), is_reply):
            self._with_room(pipe, head, parts, partial(self._offer, pipe))
        else:
            self._with_room(pipe, head, parts, partial(self._post, pipe, _ONE_WAY if is_reply else _REQUEST))

    def _offer(self, pipe: _Pipe, packed: Packed) -> None:
        pipe.offered.append(packed)
        self._post(pipe, _OFFER, None)

    def _send_batches(self, pipe: _Pipe) -> None:
        pipe.is_batch_due = False  # First, so that a head that is added from here on schedules another run.
        try:
            while pipe.batch:
                count = min(len(pipe.batch), _MOST_IN_A_BATCH)
                self._post(pipe, _ONE_WAY, [pipe.batch.popleft() for _ in range(count)])
        except MemoryError:  # The batch may have left, so it cannot be sent again.
            self._mesh.report(pipe.peer, "there was no memory to send it a batch of small calls")

    def respond(self, peer: int, response: Response, head: bytes, parts: Sequence[Part]) -> None:
        pipe = self._pipes.get(peer)
        if pipe is None or response not in pipe.unanswered:
            return
        gpu = gpu_of(parts) if parts else None
        if gpu is not None and not pipe.needs_reverse_map(gpu, is_reply=True):
            self.send(peer, head, parts, is_reply=True)
            pipe.answer(response, None)
        else:
            self._with_room(pipe, head, parts, partial(pipe.answer, response))

    def _with_room(self, pipe: _Pipe, head: bytes, parts: Sequence[Part], send: Callable[[Packed], None]) -> None:
        def on_answer(granted: int | None) -> None:
            if granted:
                pipe.add_credit(granted - packed.size)
            send(packed if granted else CarriedFrame(head, size=packed.size, is_refused=True))

        if not parts:
            send([head])
            return
        packed = packing.pack(head, parts, self._pool)
        if pipe.take_credit(packed.size):
            send(packed)
        else:
            self._post(pipe, _ASK_FOR_ROOM, packed.size, on_answer)

    def _post(self, pipe: _Pipe, kind: int, payload: object, on_response: OnResponse | None = None) -> None:
        """Unless there is an `on_response`, a frame that comes as the response is delivered."""
        if self._pipes.get(pipe.peer) is not pipe:
            return
        self._mesh.watch(pipe.peer)
        if pipe.member is None and pipe.postpone_unless_open(partial(self._post, pipe, kind, payload, on_response)):
            return
        token = object()
        on_done = partial(self._finish, pipe, token, on_response or partial(self._deliver, pipe, None))
        self._outstanding.add(token)
        try:
            self.endpoint.send(pipe.member, (self._uid, kind, payload), type(payload) is CarriedFrame, on_done)
        except Exception as error:
            self._outstanding.discard(token)
            if not isinstance(error, PipeError):
                raise
            self._fail(pipe, error)

    def _finish(self, pipe: _Pipe, token: object, on_response: OnResponse, done: Any) -> None:
        try:
            response = done.wait()  # Unlike `value`, it has the current streams follow the transfer.
        except RuntimeError as error:
            self._fail(pipe, error)
        else:
            on_response(response)
        finally:
            self._outstanding.discard(token)
            if self._drained is not None and not self._outstanding:
                self._drained.set()

    def _on_message(self, message: Any, response: Response) -> None:
        peer, kind, payload = message
        pipe = self._pipe_of(peer)
        if pipe is None:
            response.send(None)
        elif kind == _ASK_FOR_ROOM:
            response.send(self._promise(pipe, payload))
        elif kind == _REQUEST:
            pipe.unanswered[response] = True
            self._deliver(pipe, response, payload)
        elif kind == _ONE_WAY:
            response.send(None)
            self._deliver(pipe, BATCHED, payload)
        elif kind == _OFFER:
            self._post(pipe, _COLLECT, None)
            response.send(None)
        else:
            response.send(pipe.offered.popleft())

    @critical
    def _promise(self, pipe: _Pipe, size: int) -> int:
        """The bytes that the peer may send: those that it asked for and some credit, or else none."""
        granted = size + max(_CREDIT_BYTES - pipe.promised, 0)
        needed = granted + sum([each.promised for each in list(self._pipes.values())]) + _SPARE_BYTES
        try:  # TensorPipe aborts if it cannot allocate, and only a trial finds every kind of limit.
            mmap.mmap(-1, needed, flags=mmap.MAP_PRIVATE).close()
        except (OSError, MemoryError):
            return 0
        if not has_room_for(needed):
            return 0
        pipe.promised += granted
        return granted

    def _deliver(self, pipe: _Pipe, route: object, packed: Packed | None) -> None:
        if isinstance(packed, list):
            with CriticalSection(self.lock):
                self.frames_received += len(packed)
            for head in packed:
                self._receiver.on_frame(pipe.peer, head, (), route)
        elif packed is not None:
            self._deliver_with_parts(pipe, route, packed)

    def _deliver_with_parts(self, pipe: _Pipe, route: object, packed: CarriedFrame) -> None:
        parts = None
        if not packed.is_refused:
            with CriticalSection(self.lock):
                pipe.promised -= packed.size
                self.frames_received += 1
                self.bytes_received += packed.size
            with contextlib.suppress(NoMemoryError):
                parts = packing.unpack(packed, self._pool)
        if parts is None:
            self._receiver.on_no_memory(pipe.peer, packed.head, packed.size, route)
        else:
            self._receiver.on_frame(pipe.peer, packed.head, parts, route)

    def release(self, peer: int) -> None:
        pipe = self._pipes.pop(peer, None)
        if pipe is not None:
            pipe.answer_all()
            with CriticalSection(pipe.lock):
                if pipe.member is not None:
                    self.endpoint.remove(pipe.member)

    def quiesce(self) -> None:
        for pipe in list(self._pipes.values()):
            pipe.answer_all()
        self._drained = threading.Event()
        if not self._outstanding or self._drained.wait(timing.LAST_RESPONSES):
            self.endpoint.expect_closing()

    def close(self) -> None:
        while self._pipes:
            _, pipe = self._pipes.popitem()
            pipe.answer_all()
        self.endpoint.close()
