"""Joins the codec to the references and the baggage: everything of a frame that follows its fixed head."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from functools import partial
from typing import Any, Final, NamedTuple

from farcall.backends.base import Part
from farcall.backends.datapath.buffers import private_copies
from farcall.backends.interrupts import is_interruption
from farcall.rpc.codec import encoder, plain, portable
from farcall.rpc.codec.decoder import Incoming
from farcall.rpc.codec.encoder import Encoder, Terms
from farcall.rpc.codec.message import Encoded, only_pickle
from farcall.rpc.core.cluster.peer import Peer
from farcall.rpc.core.values.references import References
from farcall.rpc.protocol import frames
from farcall.rpc.runtime.context import Adopt, Baggage
from farcall.rpc.timing import NEVER
from farcall.rref.handle import RRef

from .guarded_encoder import GuardedEncoder
from .updates import GuardedRead, Updates

_PICKLE_APART_FROM: Final = 36 << 10  # A head below this fits a reply slot of the mailbox.


class _Piece(NamedTuple):
    """One object of a failure, with its share of the message's parts and references."""

    data: bytes
    parts: slice
    handles: slice


class Packer:
    def __init__(self, backend_copies: bool, references: References) -> None:
        self._backend_copies = backend_copies
        self._references = references
        self._spare: list[Encoder] = []  # Several may be in use, on many threads or by a nested call.
        self._spare_guarded: list[GuardedEncoder] = []
        self.updates = Updates()

    def encode(self, value: object, terms: Terms, in_context: bool = False, deadline: float = NEVER) -> Encoded:
        """`in_context` says that gradients are to flow back. `deadline` limits the wait for an optimizer's step."""
        if not self.updates.is_guarding():
            return self.encode_in_place(value, terms, in_context, None)
        encoded: Encoded = self.updates.read(partial(self._encode_and_copy_guarded, value, terms, in_context), deadline)
        return encoded

    def encode_or_explain(self, value: object, terms: Terms, what: str) -> Encoded:
        """If the value cannot be sent, the error names it as `what`."""
        try:
            return self.encode(value, terms)
        except Exception as error:
            if is_interruption(error):
                raise
            raise encoder.encoding_error(error, what, terms.sender) from error

    def encode_if_plain(self, value: object, terms: Terms) -> Encoded | None:
        """It runs no user code and never waits. Only the pickle may be used, since a step may change the parts."""
        if not self.updates.is_guarding():
            return plain.encode(value, terms)
        encoded: Encoded | None = self.updates.read(
            lambda reading: plain.encode(value, terms) if reading.try_begin() else None, NEVER
        )
        return encoded

    def encode_in_place(self, value: object, terms: Terms, in_context: bool, reading: GuardedRead | None) -> Encoded:
        """The parts may be memory that an optimizer changes, so they must be sent before the reading ends."""
        # The fast pickler does not say which tensors it copies. It never waits, so it can hold off steps in any case.
        encoded = plain.encode(value, terms) if reading is None or reading.try_begin() else None
        if encoded is None:
            encoded = self._encode_slowly(value, terms, in_context, reading)
        if encoded.handles:
            self._references.check_sendable(encoded.handles)
        return encoded if self._backend_copies else encoded.copied()

    def _encode_slowly(self, value: object, terms: Terms, in_context: bool, reading: GuardedRead | None) -> Encoded:
        spare: list[Any] = self._spare if reading is None else self._spare_guarded
        try:
            pickler = spare.pop()
        except IndexError:
            pickler = Encoder() if reading is None else GuardedEncoder()
        if reading is not None:
            reading.end()  # The encoder begins it again if it meets a guarded tensor.
            pickler.reading = reading
        encoded: Encoded = pickler.encode(value, terms, in_context)
        spare.append(pickler)
        return encoded

    def _encode_and_copy_guarded(self, value: object, terms: Terms, in_context: bool, reading: GuardedRead) -> Encoded:
        """A call may wait for room, or for its reply, with its parts in hand. Steps must go on meanwhile."""
        encoded = self.encode_in_place(value, terms, in_context, reading)
        if not (encoded.parts and reading.has_begun and self._backend_copies):
            return encoded
        parts = list(encoded.parts)
        guarded = [index for index, part in enumerate(parts) if type(part) is memoryview and reading.is_guarded(part)]
        copies = private_copies([parts[index] for index in guarded])
        for index, copy in zip(guarded, copies, strict=True):
            parts[index] = copy
        return encoded.with_parts(parts)

    def encode_failure(self, error: BaseException, terms: Terms) -> Encoded:
        """An exception that would take the message over its limits goes as text."""
        parts: list[Part] = []
        handles: list[RRef[Any]] = []
        size = 0

        def dump(value: object) -> _Piece | None:
            nonlocal size
            own = self.encode(value, terms)
            if size + own.size > terms.max_message_bytes or len(parts) + len(own.parts) > terms.max_tensors:
                return None
            size += own.size
            own_parts = slice(len(parts), len(parts) + len(own.parts))
            own_handles = slice(len(handles), len(handles) + len(own.handles))
            parts.extend(own.parts)
            handles.extend(own.handles)
            return _Piece(own.data, own_parts, own_handles)

        links = portable.pack(error, dump, lambda value: self.encode(value, terms))
        data = pickle.dumps(links)
        total = len(data) + sum(part.nbytes for part in parts)
        if total <= terms.max_message_bytes:
            return Encoded(data, parts, total, handles, ())
        return only_pickle(pickle.dumps([portable.ChainLink(links[0].summary, None, None, None, None, False)]))


def decode_failure(incoming: Incoming, data: bytes | memoryview, worker: str, name: str) -> BaseException:
    def load(piece: _Piece) -> object:
        own = Incoming(incoming.sender, incoming.parts[piece.parts], incoming.handles[piece.handles], None)
        return own.decode(piece.data)

    return portable.unpack(pickle.loads(data), load, worker, name)


def pack_baggage(baggage: Baggage, to: Peer, encoded: Encoded) -> bytes | None:
    arrival = baggage.pack(to.info, list(encoded.differentiable))
    return None if arrival is None else pickle.dumps(arrival)


def unpack_baggage(packed: bytes, sender: Peer) -> tuple[Baggage | None, Adopt | None]:
    baggage, adopt = pickle.loads(packed).unpack(sender.info)
    return baggage, adopt


def lay_out(encoded: Encoded) -> tuple[bytes, Sequence[Part], int]:
    """What goes at the end of the frame's head, its parts, and the flags that this needs."""
    if len(encoded.data) < _PICKLE_APART_FROM:
        return encoded.data, encoded.parts, 0
    return b"", [*encoded.parts, encoder.apart(encoded.data)], frames.PICKLE_APART


def split_pickle(parts: Sequence[Part]) -> tuple[memoryview, Sequence[Part]]:
    """The pickle and the other parts, of a frame with `PICKLE_APART`."""
    data = parts[-1]
    assert isinstance(data, memoryview)
    return data, parts[:-1]
