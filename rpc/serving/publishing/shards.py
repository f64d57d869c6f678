"""A `state_dict` in shards: what each publisher sends, how the owner joins that, and what a reader makes of it."""

from __future__ import annotations

import hashlib
import itertools
import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from farcall.rpc.codec import tensors
from farcall.rpc.codec.parcels import Parcel

from .boxes import Box, is_distributed, local_boxes
from .messages import Contribution, Region, ShardIndex
from .versions import StoredVersion

Path = tuple[Any, ...]  # The keys that lead to an entry of nested dicts.


def name_of(path: Path) -> str:
    return repr(".".join(map(str, path))) if path else "The value"


def is_extra_state(key: object) -> bool:
    """Whether a module has what `get_extra_state` returns under this key. That is passed whole, whatever it holds."""
    return str(key).rpartition(".")[2] == "_extra_state"


class StoredChunk(NamedTuple):
    box: Box
    part: int
    publisher: int = 0


class ChunkedTensor(NamedTuple):
    """Stands for a tensor whose elements are in the parts of one or more publishers."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    chunks: tuple[StoredChunk, ...]

    @property
    def layout(self) -> torch.layout:
        return torch.strided

    def regions(self, box: Box) -> list[tuple[Region, Box]]:
        """Where the elements of a box are, each with its place in that box."""
        overlaps = [(chunk, chunk.box.overlap(box)) for chunk in self.chunks]
        return [
            (
                Region(chunk.publisher, chunk.part, chunk.box.sizes, self.dtype.itemsize, each.within(chunk.box)),
                each.within(box),
            )
            for chunk, each in overlaps
            if each.volume()
        ]


class LocalShards:
    """One publisher's `state_dict`, taken apart."""

    def __init__(self, state: object) -> None:
        if not isinstance(state, Mapping):
            raise TypeError(f"Shards are published as a state_dict, not as a {type(state).__name__}.")
        self.tensors: dict[Path, ChunkedTensor] = {}
        self.others: dict[Path, object] = {}  # It has None for each tensor, so that the order of the keys is kept.
        self._locals: list[torch.Tensor] = []
        self._parts: dict[object, int] = {}  # Tied tensors share a part.
        for path, value in _entries((), state):
            self._add(path, value)
        if not self._locals:
            self._locals.append(torch.zeros(1, device="cpu"))  # Nothing can be stored without a part.

    def _add(self, path: Path, value: Any) -> None:
        if is_extra_state(path[-1]) or not (is_ordinary(value) or is_distributed(value)):
            _check_undistributed(path, value)
            self.others[path] = value
            return
        chunks = [StoredChunk(box, self._part_for(local.detach())) for box, local in local_boxes(name_of(path), value)]
        self.tensors[path] = ChunkedTensor(tuple(value.shape), value.dtype, tuple(chunks))
        self.others[path] = None

    def _part_for(self, local: torch.Tensor) -> int:
        tensors.check_storage(local)
        part = self._parts.setdefault(elements_of(local), len(self._locals))
        if part == len(self._locals):
            self._locals.append(local)
        return part

    def part_sizes(self) -> list[int]:
        return [each.nbytes for each in self._locals]

    def copy_to(self, stored: StoredVersion) -> None:
        for local, part in zip(self._locals, stored.parts, strict=True):
            torch.frombuffer(part.data, dtype=local.dtype).view(local.shape).copy_(local)


def is_ordinary(value: object) -> bool:
    """Whether it is a tensor that is no more than its elements in memory."""
    return isinstance(value, torch.Tensor) and tensors.has_own_memory(value) and not value.is_quantized


def elements_of(tensor: torch.Tensor) -> object:
    """Equal for two strided tensors that are the same elements in the same order, as tied weights are."""
    return (
        tensor.device,
        tensor.data_ptr(),
        tensor.dtype,
        tensor.shape,
        tensor.stride(),
        tensor.is_conj(),
        tensor.is_neg(),
    )


def _entries(path: Path, state: Mapping[Any, Any]) -> Iterator[tuple[Path, object]]:
    """Only a dict that holds tensors is taken apart. Any other keeps its type."""
    for key, value in state.items():
        is_nested = isinstance(value, Mapping) and not is_extra_state(key)
        if is_nested and any(isinstance(each, torch.Tensor) for each in leaves(value)):
            yield from _entries((*path, key), value)
        else:
            yield (*path, key), value


def leaves(value: object) -> Iterator[object]:
    if isinstance(value, Mapping | list | tuple) and not isinstance(value, ChunkedTensor):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(each)
    else:
        yield value


def _check_undistributed(path: Path, value: object) -> None:
    """Readers would get one publisher's shard in place of the whole."""
    for each in leaves(value):
        if any(map(is_distributed, each.parameters() if isinstance(each, torch.nn.Module) else [each])):
            raise TypeError(f"{name_of(path)} is a {type(value).__name__} of DTensors. Publish those in a dict.")


class PublishedShards(NamedTuple):
    """What the owner hears from one publisher for one step."""

    name: str
    contribution: Contribution
    tensors: dict[Path, ChunkedTensor]
    others: Parcel


def join(shards: Sequence[PublishedShards]) -> ShardIndex:
    """Raises ValueError unless they add up to whole tensors."""
    paths = dict.fromkeys(path for each in shards for path in each.tensors)
    joined = {path: _join_tensor(path, shards) for path in paths}
    return ShardIndex(pickle.dumps(joined), digest_of(joined), [each.others for each in shards])


def digest_of(value: object) -> bytes:
    """A pickle would not do, since it also shows which of the equal objects in a value are one."""
    return hashlib.sha256(repr(value).encode()).digest()


def _join_tensor(path: Path, shards: Sequence[PublishedShards]) -> ChunkedTensor:
    own = {index: each.tensors[path] for index, each in enumerate(shards) if path in each.tensors}
    kinds = {f"{each.dtype} of shape {each.shape}": shards[index].name for index, each in own.items()}
    if len(kinds) > 1:
        listed = " and ".join(f"{kind} on {name!r}" for kind, name in kinds.items())
        raise ValueError(f"{name_of(path)} is {listed}. Publish shards of one tensor as DTensors.")
    chunks: dict[Box, StoredChunk] = {}
    for index, tensor in own.items():
        for chunk in tensor.chunks:
            chunks.setdefault(chunk.box, chunk._replace(publisher=index))  # Of replicas, the first counts.
    joined = next(iter(own.values()))._replace(chunks=tuple(chunks.values()))
    if not _fill_exactly(list(chunks), joined.shape):
        names = ", ".join(repr(each.name) for each in shards)
        raise ValueError(
            f"The shards of {name_of(path)} from {names} do not make one tensor of shape {joined.shape}. "
            "Have each rank of its mesh publish, and give their number as `publishers`."
        )
    return joined


def _fill_exactly(boxes: list[Box], shape: tuple[int, ...]) -> bool:
    if sum(each.volume() for each in boxes) != Box.whole(shape).volume():
        return False
    in_order = sorted(boxes)
    for index, box in enumerate(in_order):
        for later in itertools.islice(in_order, index + 1, None):
            if later.offsets[0] >= box.offsets[0] + box.sizes[0]:
                break
            if box.overlap(later).volume():
                return False
    return True


def nested(entries: Mapping[Path, object]) -> dict[Any, Any]:
    state: dict[Any, Any] = {}
    for path, value in entries.items():
        inner = state
        for key in path[:-1]:
            inner = inner.setdefault(key, {})
        inner[path[-1]] = value
    return state
