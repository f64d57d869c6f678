"""What one worker has published to one `Latest`, from which it serves the relays."""

from __future__ import annotations

import dataclasses
import itertools
import pickle
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from random import Random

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

# Which bytes a relay wants: the digest of its regions and the index of this publisher. The digest is empty for all.
Wanted = tuple[bytes, int]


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


@dataclass
class _Publication:
    stored: StoredVersion
    joined: dict[Wanted, JoinedBytes] = field(default_factory=dict)
    seeders: dict[tuple[Wanted, int], Seeder] = field(default_factory=dict)  # The second is the token of a base.


class Publisher:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._worker = current.agent().me.uid
        self._tokens = itertools.count(1)
        self._by_token: dict[int, _Publication] = {}
        self._regions: dict[bytes, list[Region]] = {}  # By their digest.
        self._random = Random()

    @hooks.locked
    def add(self, stored: StoredVersion) -> Contribution:
        token = next(self._tokens)
        self._by_token[token] = _Publication(stored)
        return Contribution(self._worker, token, stored.sizes, stored.location)

    def stored(self, token: int) -> StoredVersion:
        return self._by_token[token].stored

    @hooks.locked
    def tokens(self) -> list[int]:
        return list(self._by_token)

    @hooks.locked
    def drop(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            self._by_token.pop(token, None)

    def close(self) -> None:
        self._by_token = {}

    @hooks.locked
    def offer(
        self,
        token: int,
        base: int,
        wanted: Wanted,
        regions: bytes,
        count: int,
        pieces: int,
        most: int,
        is_starved: bool,
    ) -> int:
        """Offer some of `pieces`. It has `count` in all. A relay sends `regions` with its first question."""
        if regions and wanted[0] not in self._regions:
            self._regions[wanted[0]] = pickle.loads(regions)
        publication = self._by_token.get(token)
        if publication is None:
            return 0
        # Relays that get changes do not use those that lack their base, so each group needs every piece.
        group = (wanted, base if base in self._by_token else 0)
        if group not in publication.seeders:
            publication.seeders[group] = Seeder(count, self._random)
        return publication.seeders[group].offer(pieces, most, is_starved)

    def piece(self, token: int, base: int, wanted: Wanted, start: int, stop: int) -> PackedPiece | None:
        joined = self._joined(token, wanted)
        return None if joined is None else joined.pack(start, stop, self._joined(base, wanted))

    @hooks.locked
    def _joined(self, token: int, wanted: Wanted) -> JoinedBytes | None:
        publication = self._by_token.get(token)
        if publication is None:
            return None
        if wanted not in publication.joined:
            digest, index = wanted
            parts = publication.stored.parts
            if digest:
                parts = [each.bytes_in(parts[each.part]) for each in self._regions[digest] if each.publisher == index]
            publication.joined[wanted] = JoinedBytes(parts)
        return publication.joined[wanted]
