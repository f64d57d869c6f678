"""What one worker has published to one `Latest`, from which it serves the relays."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import threading
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from random import Random
from typing import NamedTuple

from farcall.backends.datapath.buffers import NoMemoryError
from farcall.rpc import hooks
from farcall.rpc.codec import encoder
from farcall.rpc.codec.message import Encoded
from farcall.rpc.core import current
from farcall.rpc.protocol.download import Seeder
from farcall.rpc.serving.steps import ServingContext

from .messages import Contribution, Region
from .pieces import JoinedBytes, PackedPiece
from .versions import StoredVersion, VersionMemory

_WHAT = "the published value"


def encode(value: object) -> Encoded:
    """Each tensor keeps its device, since it is the reader that applies a device map."""
    terms = current.agent().me.request_terms
    return hooks.state(ServingContext).encode(
        value, _WHAT, dataclasses.replace(terms, device_map={}) if terms.device_map else terms
    )


def allocate(sizes: list[int], is_shared: bool = True) -> StoredVersion:
    try:
        return hooks.state(VersionMemory).allocate(sizes, is_shared)
    except (NoMemoryError, MemoryError) as error:
        raise encoder.encoding_error(error, _WHAT, current.agent().me.name) from error


class WantedBytes(NamedTuple):
    """Which of a publisher's bytes a relay is fetching."""

    token: int
    base: int  # The token of a version that the relay has, or 0.
    digest: bytes  # Of its regions. It is empty if the relay wants everything.


class OfferRequest(NamedTuple):
    regions: list[Region] | None  # Those of this publisher. They come only with a relay's first request.
    piece_count: int  # Of this publisher's, in all.
    pieces: int
    most: int
    is_starved: bool


@dataclass
class _Publication:
    stored: StoredVersion
    regions: dict[bytes, list[Region]] = field(default_factory=dict)  # By their digest.
    joined: dict[bytes, JoinedBytes] = field(default_factory=dict)  # Likewise.
    seeders: dict[tuple[bytes, int], Seeder] = field(default_factory=dict)  # By that digest and the token of a base.

    def join(self, digest: bytes, regions: list[Region]) -> JoinedBytes:
        if digest not in self.joined:
            parts = self.stored.parts
            self.joined[digest] = JoinedBytes(
                [each.bytes_in(parts[each.part]) for each in regions] if digest else parts
            )
        return self.joined[digest]


class Publisher:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._worker = current.agent().me.uid
        self._tokens = itertools.count(1)
        self._by_token: dict[int, _Publication] = {}
        self._unannounced: set[int] = set()  # The owner may not have heard of these yet, and must not judge them.
        self._random = Random()

    @contextlib.contextmanager
    def adding(self, stored: StoredVersion) -> Iterator[Contribution]:
        """Tell the owner of the contribution in this block. If that fails, it goes with the next surplus."""
        token = next(self._tokens)
        try:
            self._unannounced.add(token)
            self._by_token[token] = _Publication(stored)
            yield Contribution(self._worker, token, stored.sizes, stored.location)
        finally:
            self._unannounced.discard(token)

    def stored(self, token: int) -> StoredVersion:
        return self._by_token[token].stored

    def keep_only(self, ask_what_is_needed: Callable[[], Collection[int]]) -> None:
        """The tokens are listed before the question, so that none which another thread adds meanwhile is dropped."""
        announced = set(self._by_token) - self._unannounced
        for token in announced.difference(ask_what_is_needed()):
            dropped = self._by_token.pop(token, None)
            if dropped is not None:
                hooks.state(VersionMemory).note_dropped(dropped.stored)

    def close(self) -> None:
        self._by_token = {}

    @hooks.locked
    def offer(self, wanted: WantedBytes, request: OfferRequest) -> int:
        publication = self._by_token.get(wanted.token)
        if publication is None:
            return 0
        if request.regions is not None:
            publication.regions.setdefault(wanted.digest, request.regions)
        # Relays that get changes do not use those that lack their base, so each group needs every piece.
        group = (wanted.digest, wanted.base if wanted.base in self._by_token else 0)
        if group not in publication.seeders:
            publication.seeders[group] = Seeder(request.piece_count, self._random)
        return publication.seeders[group].offer(request.pieces, request.most, request.is_starved)

    def piece(self, wanted: WantedBytes, start: int, stop: int) -> PackedPiece | None:
        publication = self._by_token.get(wanted.token)
        if publication is None:
            return None
        regions = publication.regions[wanted.digest]
        former = self._by_token.get(wanted.base)
        base = None if former is None else former.join(wanted.digest, regions)
        return publication.join(wanted.digest, regions).pack(start, stop, base)
