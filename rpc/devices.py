"""Checks a job's device maps and works out what each worker needs. It never touches CUDA."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import torch

from farcall.backends.base import DeviceMap

DeviceLike = int | str | torch.device
CPU = torch.device("cpu")


def to_device(device: DeviceLike) -> torch.device:
    try:
        parsed = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"{device!r} is not a device; write 0, 'cuda:0' or 'cpu'.") from error
    if parsed.type not in ("cpu", "cuda"):
        raise ValueError(f"Device maps take CPU and CUDA devices, not {device!r}.")
    return CPU if parsed.type == "cpu" else torch.device("cuda", parsed.index or 0)


def extended(to: str, existing: DeviceMap, added: Mapping[DeviceLike, DeviceLike]) -> DeviceMap:
    result = dict(existing)
    for key, value in added.items():
        source = to_device(key)
        target = to_device(value)
        if result.setdefault(source, target) != target:
            raise ValueError(
                f"`set_device_map` only supports 1-to-1 mapping, trying to map {source} to {target} "
                f"and {result[source]} on {to!r}."
            )
    if len(set(result.values())) < len(result):
        raise ValueError(f"`set_device_map` only supports 1-to-1 mapping, but two devices share a target on {to!r}.")
    return result


def reverse(device_map: DeviceMap) -> DeviceMap:
    return {target: source for source, target in device_map.items()}


def between_gpus(device_map: DeviceMap) -> DeviceMap:
    """The entries that a carrier may apply. Those with `cpu` would move its packed buffers too."""
    return {source: target for source, target in device_map.items() if CPU not in (source, target)}


def names_gpu(devices: Iterable[torch.device], maps: Iterable[DeviceMap]) -> bool:
    return any(each != CPU for each in chain(devices, *(chain(*pairs.items()) for pairs in maps)))


class Declared(NamedTuple):
    """What one worker says about its devices."""

    gpu_count: int  # Negative if it has not counted them.
    devices: list[torch.device]
    maps: dict[str, DeviceMap]


@dataclass
class DevicePlan:
    devices: list[torch.device] = field(default_factory=list)
    request_maps: dict[str, DeviceMap] = field(default_factory=dict)
    reply_maps: dict[str, DeviceMap] = field(default_factory=dict)


def _check_usable(name: str, worker: Declared, used: Iterable[torch.device], where: str) -> None:
    for device in used:
        if device != CPU and 0 <= worker.gpu_count <= device.index:
            raise ValueError(f"{where} names {device}, but {name!r} has {worker.gpu_count} GPUs. Correct the map.")
        if device != CPU and worker.devices and device not in worker.devices:
            raise ValueError(f"{where} names {device}, which {name!r} left out of `set_devices`. Add it there.")


def check(workers: Mapping[str, Declared], complete: bool) -> None:
    """`complete` is False if more workers may join, so that a map may name one that is not there yet."""
    kinds: dict[object, int] = {}  # Workers with the same devices are of one kind.
    kind_of = {name: kinds.setdefault((each.gpu_count, *each.devices), len(kinds)) for name, each in workers.items()}
    for name, worker in workers.items():
        _check_usable(name, worker, worker.devices, f"`set_devices` on {name!r}")
        # In a large job, most of a worker's maps are one object, so it is checked once for each kind of receiver.
        samples = {(id(each), kind_of.get(to)): to for to, each in worker.maps.items()}
        for to in samples.values():
            device_map = worker.maps[to]
            where = f"The device map from {name!r} to {to!r}"
            _check_usable(name, worker, device_map, where)
            if to in workers:
                _check_usable(to, workers[to], device_map.values(), where)
            elif complete:
                raise ValueError(f"{where} has an invalid target node name. The workers are {sorted(workers)}.")


def check_ready_for(name: str, joiner: Declared, running: Mapping[str, Declared]) -> None:
    """TensorPipe fixes a worker's devices when it starts, so a latecomer's map cannot add one."""
    sources: dict[str, set[torch.device]] = defaultdict(set)
    targets: dict[str, set[torch.device]] = defaultdict(set)
    for sender, worker in running.items():
        for to, device_map in worker.maps.items():
            sources[sender].update(device_map)
            targets[to].update(device_map.values())
    for to in joiner.maps.keys() & (running.keys() - {name}):
        ready = {*running[to].devices, *sources[to], *targets[to]}
        unready = set(between_gpus(joiner.maps[to]).values()) - ready
        if unready:
            raise ValueError(
                f"The device map from {name!r} to {to!r} names {unready.pop()}, which that worker did not set up. "
                "Name it there with `set_devices` before init_rpc."
            )


def plan(mine: Declared, maps_to_me: Mapping[str, DeviceMap]) -> DevicePlan:
    replies = {name: reverse(device_map) for name, device_map in maps_to_me.items()}
    used = {device for device_map in (*mine.maps.values(), *replies.values()) for device in device_map}
    return DevicePlan(sorted({*mine.devices, *used} - {CPU}, key=lambda device: device.index), mine.maps, replies)
