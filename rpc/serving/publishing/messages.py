"""What the owner of a `Latest` tells readers and relays about a version."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from farcall.backends.datapath.segments import SegmentLocation
from farcall.rpc.codec.parcels import Parcel
from farcall.rpc.protocol.tracker import SwarmKey
from farcall.rref.handle import RRef

from .boxes import Box
from .versions import Bytes


class Contribution(NamedTuple):
    """One publisher's bytes of a version."""

    worker: int
    token: int  # The publisher's own number for them, since it stores them before the version has a number.
    part_sizes: list[int]
    location: SegmentLocation | None


class ShardIndex(NamedTuple):
    """What is in a version that was published in shards."""

    tensors: bytes  # A pickle, which says where each tensor's chunks are. It is seldom different from the last.
    layout: bytes  # Its digest.
    others: list[Parcel]  # Each publisher's entries that are not dense tensors.


class Announcement(NamedTuple):
    """Without `shards` there is one contribution: an encoded value, whose last part is the pickle."""

    version: int = 0
    contributions: Sequence[Contribution] = ()
    handles: Sequence[RRef[Any]] = ()
    shards: ShardIndex | None = None
    parts: list[Bytes] | None = None  # The contribution itself, if it is small or the reader cannot map it.

    def size(self) -> int:
        return sum(sum(each.part_sizes) for each in self.contributions)

    def layout(self) -> bytes:
        return b"" if self.shards is None else self.shards.layout


class LocateRequest(NamedTuple):
    swarm: SwarmKey
    regions: bytes  # A pickle of those that the reader wants, or empty for everything.
    least: int  # The reader takes this version or a later one.
    announced: int  # The version whose announcement it has.
    is_alone: bool  # Whether it fetches for itself, since it cannot map what others on its host have.


class Located(NamedTuple):
    """Where a reader finds a version that a relay on its host has fetched."""

    announcement: Announcement | None  # None if the reader has it.
    worker: int
    relay: tuple[tuple[int, int], int]  # Its address: the `Latest` and a number.
    location: SegmentLocation | None


class Region(NamedTuple):
    """A box in a part that holds a dense tensor. A reader of shards wants a list of these, in rising order."""

    publisher: int  # The index of its contribution.
    part: int
    shape: tuple[int, ...]
    item_size: int
    box: Box

    def size(self) -> int:
        return math.prod(self.box.sizes) * self.item_size

    def bytes_in(self, part: Bytes) -> Bytes:
        return part.reshape(*self.shape, self.item_size)[self.box.slices()]
