"""Carries calls and replies over TensorPipe. Small one-way frames and liveness use farcall's own connections.

A lone request takes one round trip, with its reply in the response. Requests that were held back travel in one message.
Their response leaves at the first flush, and replies that come later travel as messages of their own.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from . import network
from .base import OBSERVER, Contact, DeviceMap, Frame, Identity, Part, Receiver, Settings
from .buffers import private_copy
from .handshake import WATCH
from .mesh import Link, Mesh
from .tensorpipe_bindings import Carrier, Response

PACKED_BELOW = 128 << 10
_MAX_MERGED = 256
_QUIESCE_SECONDS = 1.0

# The heads; each frame's part sizes, with -1 for a part that has its own tensor; the small parts, joined; the others.
Packed = tuple[list[bytes], list[list[int]] | None, torch.Tensor | None, list[torch.Tensor]]


def _pack(frames: Sequence[Frame]) -> Packed:
    heads = [head for head, _ in frames]
    if not any(parts for _, parts in frames):
        return heads, None, None, []
    small: list[memoryview] = []
    tensors: list[torch.Tensor] = []

    def place(part: Part) -> int:
        if type(part) is memoryview and len(part) < PACKED_BELOW:
            small.append(part)
            return len(part)
        tensors.append(part if isinstance(part, torch.Tensor) else torch.frombuffer(part, dtype=torch.uint8))
        return -1

    layouts = [list(map(place, parts)) for _, parts in frames]
    joined = bytearray().join(small)
    return heads, layouts, torch.frombuffer(joined, dtype=torch.uint8) if joined else None, tensors


def _unpack(packed: Packed) -> list[Frame]:
    heads, layouts, joined, tensors = packed
    if layouts is None:
        return [(head, ()) for head in heads]
    small = memoryview(b"") if joined is None else joined.numpy().data
    own, at = iter(tensors), 0
    frames: list[Frame] = []
    for head, layout in zip(heads, layouts, strict=True):
        parts: list[Part] = []
        for size in layout:
            if size >= 0:
                # A copy, so that keeping one small tensor does not keep all that travelled with it.
                parts.append(private_copy(small[at : at + size]))
                at += size
            elif (tensor := next(own)).is_cpu:
                parts.append(tensor.numpy().data)
            else:
                # The carrier's streams are current only here, and other threads will use the tensor.
                torch.cuda.current_stream(tensor.device).synchronize()
                parts.append(tensor)
        frames.append((head, parts))
    return frames


class _Inbound:
    """A message whose response has not left."""

    __slots__ = ("replies", "response", "unanswered")

    def __init__(self, response: Response, unanswered: int) -> None:
        self.response, self.unanswered = response, unanswered
        self.replies: list[Frame] = []


class _Pipe:
    def __init__(self, peer: int) -> None:
        self.peer = peer
        self.address = ""
        self.reverse_map: DeviceMap = {}
        self.member: Any = None  # Frames wait until the handshake has told the carrier's address.
        self.merges = True
        self.requests: list[Frame] = []
        self.replies: list[Frame] = []
        self.open: set[_Inbound] = set()


class TensorPipeBackend(Mesh):
    carries_devices = True

    def __init__(self, settings: Settings, transports: list[str] | None, channels: list[str] | None) -> None:
        super().__init__(settings)
        self._transports, self._channels = transports, channels
        self._carrier: Carrier | None = None
        self._pipes: dict[int, _Pipe] = {}
        self._queue_lock = threading.Lock()  # Guards the pipes' queues and each `_Inbound`.
        self._enrol_lock = threading.Lock()
        self._waiting_pipes: set[_Pipe] = set()
        self._partly_answered: dict[_Inbound, _Pipe] = {}
        self._outstanding: set[object] = set()
        self._drained: threading.Event | None = None

    def start(self, identity: Identity, receiver: Receiver) -> None:
        self._identity, self._receiver = identity, receiver
        address = self._settings.bind_host or network.outward_address()
        owners = [name for name, addresses in network.interfaces().items() if address in addresses]
        interface = owners[0] if owners else "lo" if address is None or network.is_loopback(address) else None
        self._carrier = Carrier(identity, interface, self._transports, self._channels, self._on_message)
        super().start(identity, receiver)

    def carrier_address(self) -> str:
        assert self._carrier is not None
        return self._carrier.address

    def _pipe_of(self, peer: int) -> _Pipe | None:
        if pipe := self._pipes.get(peer):
            return pipe
        if peer == OBSERVER or self._link_of(peer) is None:
            return None
        return self._pipes.setdefault(peer, _Pipe(peer))

    def add_peer(self, peer: int, name: str, contact: Contact, reverse_map: DeviceMap) -> None:
        if pipe := self._pipe_of(peer):
            pipe.reverse_map = reverse_map
            # A CUDA reply must travel as its request's response, or it would take the wrong map.
            pipe.merges = not self._identity.device_maps.get(name)
            super().add_peer(peer, name, contact, reverse_map)
            self._enrol(pipe)

    def met(self, peer: int, info: str, fds: list[int]) -> None:
        if pipe := self._pipe_of(peer):
            pipe.address = info
            self._enrol(pipe)

    def _enrol(self, pipe: _Pipe) -> None:
        assert self._carrier is not None
        with self._enrol_lock:
            link = self._links.get(pipe.peer)
            if pipe.member is not None or link is None or not link.name or not pipe.address:
                return
            try:
                pipe.member = self._carrier.add(link.name, pipe.address, pipe.reverse_map)
            except RuntimeError as error:
                self._fail(pipe, error)
                return
        self._poller.soon(partial(self._flush_pipe, pipe))

    def _fail(self, pipe: _Pipe, error: Exception) -> None:
        if link := self._links.get(pipe.peer):
            reason = f"its TensorPipe connection failed ({str(error).splitlines()[0]})"
            self._poller.soon(partial(self._broken, link, reason))

    def request(self, peer: int, head: bytes, parts: Sequence[Part], more: bool) -> None:
        if (pipe := self._pipes.get(peer)) is None or (link := self._links.get(peer)) is None:
            return
        if WATCH not in link.by_role:
            self._connection(link, WATCH)
        if not more and not pipe.requests and pipe.member is not None:
            self._send(pipe, [(head, parts)], 1)
            return
        with self._queue_lock:
            pipe.requests.append((head, parts))
            self._waiting_pipes.add(pipe)
        if not more or len(pipe.requests) >= _MAX_MERGED or sum(part.nbytes for part in parts) >= PACKED_BELOW:
            self._flush_pipe(pipe)

    def _flush_pipe(self, pipe: _Pipe) -> None:
        with self._queue_lock:
            self._waiting_pipes.discard(pipe)
            if pipe.member is None:
                return
            requests, replies, pipe.requests, pipe.replies = pipe.requests, pipe.replies, [], []
        if replies:
            self._send(pipe, replies, 0)
        step = _MAX_MERGED if pipe.merges else 1
        for start in range(0, len(requests), step):
            merged = requests[start : start + step]
            self._send(pipe, merged, len(merged))

    def _send(self, pipe: _Pipe, frames: list[Frame], requests: int) -> None:
        assert self._carrier is not None
        packed = _pack(frames)
        on_response = partial(self._on_response, pipe, token := object())
        self._outstanding.add(token)
        try:
            self._carrier.send(pipe.member, (self._identity.uid, requests, packed), packed[1] is not None, on_response)
        except RuntimeError as error:
            self._outstanding.discard(token)
            self._fail(pipe, error)

    def _on_response(self, pipe: _Pipe, token: object, done: Any) -> None:
        try:
            packed = done.value()
        except RuntimeError as error:
            self._fail(pipe, error)
        else:
            for head, parts in _unpack(packed) if packed else ():
                self._receiver.on_frame(pipe.peer, head, parts, None)
        finally:
            self._outstanding.discard(token)
            if self._drained is not None and not self._outstanding:
                self._drained.set()

    def _on_message(self, message: Any, response: Response) -> None:
        peer, requests, packed = message
        inbound = _Inbound(response, requests)
        if (pipe := self._pipe_of(peer)) is None or not requests:
            response.send(None)
        else:
            with self._queue_lock:
                pipe.open.add(inbound)
        for head, parts in _unpack(packed) if pipe else ():
            self._receiver.on_frame(peer, head, parts, inbound)

    def reply(self, peer: int, route: Any, head: bytes, parts: Sequence[Part], more: bool) -> None:
        if peer == OBSERVER:
            self._reply_to_observer(route, head)
            return
        if (pipe := self._pipes.get(peer)) is None:
            return
        more = more and sum(part.nbytes for part in parts) < PACKED_BELOW
        with self._queue_lock:
            if late := route not in pipe.open:
                pipe.replies.append((head, parts))
                self._waiting_pipes.add(pipe)
                more = more and len(pipe.replies) < _MAX_MERGED
            else:
                route.replies.append((head, parts))
                route.unanswered -= 1
                if more := more and route.unanswered > 0:
                    self._partly_answered[route] = pipe
        if more:
            return
        if late:
            self._flush_pipe(pipe)
        else:
            self._respond(pipe, route)

    def _respond(self, pipe: _Pipe, inbound: _Inbound) -> None:
        with self._queue_lock:
            self._partly_answered.pop(inbound, None)
            if inbound not in pipe.open:
                return
            pipe.open.remove(inbound)
            replies, inbound.replies = inbound.replies, []
        response = inbound.response
        del inbound.response  # Its future holds the replies, and slower requests hold `inbound`.
        response.send(_pack(replies))

    def flush(self) -> None:
        if self._partly_answered or self._waiting_pipes:
            with self._queue_lock:
                answered, waiting = list(self._partly_answered.items()), list(self._waiting_pipes)
            for inbound, pipe in answered:
                self._respond(pipe, inbound)
            for pipe in waiting:
                self._flush_pipe(pipe)

    def _respond_to_all(self, pipe: _Pipe) -> None:
        with self._queue_lock:
            unanswered = list(pipe.open)
        for inbound in unanswered:
            self._respond(pipe, inbound)

    def _release(self, link: Link) -> None:
        super()._release(link)
        if pipe := self._pipes.pop(link.peer, None):
            self._respond_to_all(pipe)
            with self._enrol_lock:
                if pipe.member is not None and self._carrier is not None:
                    self._carrier.remove(pipe.member)

    def quiesce(self) -> None:
        for pipe in list(self._pipes.values()):
            self._respond_to_all(pipe)
        self._drained = drained = threading.Event()
        if self._carrier is not None and (not self._outstanding or drained.wait(_QUIESCE_SECONDS)):
            self._carrier.expect_closing()

    def close(self) -> None:
        for pipe in list(self._pipes.values()):
            self._respond_to_all(pipe)
        self._pipes.clear()
        if self._carrier is not None:
            self._carrier.close()
        super().close()

    def disown(self) -> None:
        super().disown()
        if self._carrier is not None:
            self._carrier.disown()
