"""Joins the codec to the references and the baggage: everything of a frame that follows its fixed head."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from farcall.backends.base import Part
from farcall.backends.datapath.buffers import private_copies
from farcall.rpc.codec import encoder, plain, portable
from farcall.rpc.codec.decoder import Incoming
from farcall.rpc.codec.encoder import Encoded, Encoder, Terms
from farcall.rpc.runtime.context import Adopt, Baggage
from farcall.rpc.timing import NEVER
from farcall.rref.handle import RRef

from .footprint import HOLDERS
from .peer import Peer
from .updates import Reading, Updates

_Pickled = tuple[bytes, slice, slice]  # With its share of the message's parts and references.


class _GuardedEncoder(Encoder):
    """Begins a reading at the first guarded tensor. A message that has none neither waits for a step nor delays one."""

    reading: Reading

    def reducer_override(self, value: Any) -> Any:
        reading = self.reading
        if not reading.has_begun and issubclass(type(value), HOLDERS) and reading.is_guarded(value):
            reading.begin()
        return super().reducer_override(value)


class Packer:
    def __init__(self, backend_copies: bool, check_sendable: Callable[[Sequence[RRef[Any]]], None]) -> None:
        self._backend_copies, self._check_sendable = backend_copies, check_sendable
        self._spare: list[Encoder] = []  # A stack, since pickling can run code that makes a call.
        self._spare_guarded: list[_GuardedEncoder] = []
        self.updates = Updates()

    def encode(self, value: object, terms: Terms, in_context: bool = False, deadline: float = NEVER) -> Encoded:
        """`deadline` limits the wait for an optimizer step whose parameters are in the value."""
        if self.updates.sources:
            return self.updates.read(partial(self._encode_and_copy_guarded, value, terms, in_context), deadline)
        if (encoded := plain.encode(value, terms)) is None:
            try:
                taken = self._spare.pop()
            except IndexError:
                taken = Encoder()
            encoded = taken.encode(value, terms, in_context)
            self._spare.append(taken)
        if encoded[3]:
            self._check_sendable(encoded[3])
        return encoded if self._backend_copies else encoder.copied(encoded)

    def encode_guarded(self, value: object, terms: Terms, in_context: bool, reading: Reading) -> Encoded:
        """Like `encode`, but the parts may be guarded memory, so they must be sent before the reading ends."""
        # The walker does not say which tensors it copies. It never waits, so it can hold off steps whatever they are.
        encoded = plain.encode(value, terms) if reading.try_begin() else None
        if encoded is None:
            reading.end()
            try:
                taken = self._spare_guarded.pop()
            except IndexError:
                taken = _GuardedEncoder()
            taken.reading = reading
            encoded = taken.encode(value, terms, in_context)
            self._spare_guarded.append(taken)
        if encoded[3]:
            self._check_sendable(encoded[3])
        return encoded if self._backend_copies else encoder.copied(encoded)

    def _encode_and_copy_guarded(self, value: object, terms: Terms, in_context: bool, reading: Reading) -> Encoded:
        """A call may wait for room, or for its reply, with its parts in hand. Steps must go on meanwhile."""
        encoded = self.encode_guarded(value, terms, in_context, reading)
        if not (encoded[1] and reading.has_begun and self._backend_copies):
            return encoded
        data, parts, size, handles, differentiable = encoded
        parts = list(parts)
        guarded = [index for index, part in enumerate(parts) if type(part) is memoryview and reading.is_guarded(part)]
        if guarded:
            for index, copy in zip(guarded, private_copies([parts[index] for index in guarded]), strict=True):
                parts[index] = copy
        return data, parts, size, handles, differentiable

    def encode_failure(self, error: BaseException, terms: Terms) -> Encoded:
        """An exception that would take the message over its limits goes as text."""
        parts: list[Part] = []
        handles: list[RRef[Any]] = []
        size = 0

        def dump(value: object) -> _Pickled | None:
            nonlocal size
            data, own_parts, own_size, own_handles, _ = self.encode(value, terms)
            if size + own_size > terms.max_message_bytes or len(parts) + len(own_parts) > terms.max_tensors:
                return None
            size += own_size
            starts = len(parts), len(handles)
            parts.extend(own_parts)
            handles.extend(own_handles)
            return data, slice(starts[0], len(parts)), slice(starts[1], len(handles))

        links = portable.pack(error, dump, lambda value: self.encode(value, terms))
        data = pickle.dumps(links)
        if (size := len(data) + sum(part.nbytes for part in parts)) <= terms.max_message_bytes:
            return data, parts, size, handles, ()
        data = pickle.dumps([portable.Link(links[0].summary, None, None, None, None, False)])
        return data, (), len(data), (), ()


def decode_failure(incoming: Incoming, data: bytes | memoryview, worker: str, name: str) -> BaseException:
    def load(pickled: _Pickled) -> object:
        data, parts, handles = pickled
        return Incoming(incoming.sender, incoming.parts[parts], incoming.handles[handles], None).decode(data)

    return portable.unpack(pickle.loads(data), load, worker, name)


def pack_baggage(baggage: Baggage, to: Peer, encoded: Encoded) -> bytes | None:
    arrival = baggage.pack(to.info, list(encoded[4]))
    return None if arrival is None else pickle.dumps(arrival)


def unpack_baggage(arrival: bytes, sender: Peer) -> tuple[Baggage | None, Adopt | None]:
    unpacked: tuple[Baggage | None, Adopt | None] = pickle.loads(arrival).unpack(sender.info)
    return unpacked


def split_pickle(parts: Sequence[Part]) -> tuple[memoryview, Sequence[Part]]:
    data = parts[-1]
    assert isinstance(data, memoryview)
    return data, parts[:-1]
