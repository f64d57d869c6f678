"""Makes a reader's value from the bytes of a version: new objects, or the contents of its target."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from farcall.rpc import devices, hooks
from farcall.rpc.codec import failures
from farcall.rpc.codec.decoder import Incoming, decoding_error
from farcall.rpc.codec.encoder import Terms
from farcall.rpc.core import current
from farcall.rpc.core.cluster.peer import Peer
from farcall.rpc.errors import RpcError
from farcall.rpc.protocol.tracker import SwarmKey
from farcall.rpc.runtime import modes
from farcall.rref.handle import RRef

from . import shards
from .boxes import Box
from .filling import Filling
from .messages import Announcement, Region
from .shards import ChunkedTensor, Path

Found = tuple[int, Any]  # A version and its value.
Parts = Sequence[memoryview]
ReadRegion = Callable[[Region, torch.dtype], torch.Tensor]


class _UnmappedDeviceError(Exception):
    pass


class ValueAssembler:
    """A version's bytes are either where its publishers wrote them, or in a relay's copy of what `swarm` wants."""

    def __init__(self, announcement: Announcement, target: object) -> None:
        self._agent = current.agent()
        self._announcement = announcement
        self._target = target
        self._publishers = [self._agent.membership.peer_of(each.worker) for each in announcement.contributions]
        self._what = f"version {announcement.version} from {self._publishers[0].name!r}"
        self.version = announcement.version

    def is_on_this_host(self) -> bool:
        return all(each.record.host == self._agent.record.host and not each.gone for each in self._publishers)

    def swarm(self) -> tuple[SwarmKey, bytes]:
        """With the pickle of the regions that it wants."""
        return SwarmKey(), b""

    def needs_bytes(self) -> bool:
        return True

    def from_publishers(self, parts: Sequence[Parts]) -> Found:
        return self.from_relay(parts[0])

    def from_relay(self, parts: Parts) -> Found:
        sender = self._publishers[0]
        relocate = partial(self._map_device, sender) if self._target is None else _to_cpu
        value = self._decode(sender, parts[-1], parts[:-1], self._announcement.handles, relocate)
        if self._target is None:
            return self.version, value
        Filling(self._target, value, self._what).apply()
        return self.version, self._target

    def _map_device(self, sender: Peer, name: str) -> str:
        """As for the result of a call to the sender."""
        device = torch.device(name)
        device_map = devices.reverse(sender.request_terms.device_map)
        if device in device_map:
            return str(device_map[device])
        if sender.is_self or device == devices.CPU:
            return name
        terms = Terms(sender.name, self._agent.me.name, True, False, device_map, 0, 0)
        raise _UnmappedDeviceError(terms.advice_for_unmapped(device))

    def _decode(
        self,
        sender: Peer,
        data: bytes | memoryview,
        parts: Parts,
        handles: Sequence[RRef[Any]],
        relocate: Callable[[str], str],
    ) -> Any:
        incoming = Incoming(sender.definitions, parts, handles, None)
        incoming.relocate = relocate
        try:
            with modes.UsingModes():
                return incoming.decode(data)
        except _UnmappedDeviceError as advice:
            raise RpcError(f"Cannot deliver {self._what}: {advice} Or pass `into=`, which needs no map.") from None
        except Exception as cause:
            if hooks.is_interruption(cause):
                raise
            error = decoding_error(cause, self._what, self._announcement.size(), self._agent.me.name)
            raise failures.caused(error, cause) from cause


def _to_cpu(_: str) -> str:
    return "cpu"


class ShardAssembler(ValueAssembler):
    """It checks the target when it is made, so a mismatch is found before any bytes are fetched."""

    def __init__(self, announcement: Announcement, target: object) -> None:
        super().__init__(announcement, target)
        assert announcement.shards is not None
        self._entries: dict[Path, Any] = {}
        for sender, parcel in zip(self._publishers, announcement.shards.others, strict=True):
            others = self._decode(sender, parcel.data, [each.data for each in parcel.parts], parcel.handles, _to_cpu)
            for path, value in others.items():
                self._entries.setdefault(path, value)
        self._tensors: dict[Path, ChunkedTensor] = pickle.loads(announcement.shards.tensors)
        self._entries.update(self._tensors)
        self._filling = None if target is None else Filling(target, shards.nested(self._entries), self._what)
        if self._filling is None:
            whole = (each.regions(Box.whole(each.shape)) for each in self._tensors.values())
            self._regions = sorted({region for regions in whole for region, _ in regions})
        else:
            self._regions = self._filling.regions()

    def swarm(self) -> tuple[SwarmKey, bytes]:
        return SwarmKey(self._announcement.layout(), shards.digest_of(self._regions)), pickle.dumps(self._regions)

    def needs_bytes(self) -> bool:
        return bool(self._regions)

    def from_publishers(self, parts: Sequence[Parts]) -> Found:
        def read(region: Region, dtype: torch.dtype) -> torch.Tensor:
            chunk = torch.frombuffer(parts[region.publisher][region.part], dtype=dtype).view(region.shape)
            return chunk[region.box.slices()]

        return self._assemble(read)

    def from_relay(self, parts: Parts) -> Found:
        by_region = dict(zip(self._regions, parts, strict=True))
        return self._assemble(
            lambda region, dtype: torch.frombuffer(by_region[region], dtype=dtype).view(region.box.sizes)
        )

    def _assemble(self, read: ReadRegion) -> Found:
        if self._filling is not None:
            self._filling.apply(read)
            return self.version, self._target
        whole: dict[ChunkedTensor, torch.Tensor] = {}  # Those with the same chunks are tied, and stay so.
        entries = dict(self._entries)
        with modes.UsingModes():
            for path, tensor in self._tensors.items():
                if tensor not in whole or not tensor.chunks:
                    whole[tensor] = _whole_tensor(tensor, read)
                entries[path] = whole[tensor]
        return self.version, shards.nested(entries)


def _whole_tensor(tensor: ChunkedTensor, read: ReadRegion) -> torch.Tensor:
    whole = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    for region, place in tensor.regions(Box.whole(tensor.shape)):
        whole[place.slices()] = read(region, tensor.dtype)
    return whole


def assembler_for(announcement: Announcement, target: object) -> ValueAssembler:
    return (ValueAssembler if announcement.shards is None else ShardAssembler)(announcement, target)
