"""The registry's log, one signed JSON line an entry, and what every worker concludes from it. No I/O.

A user's jobs share a key, and anyone can copy a line from one store to another. So a job is identified by the random
incarnation of its first record, and every later entry counts only if it names that job.
"""

from __future__ import annotations

import base64
import functools
import itertools
import json
import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from farcall.backends.base import PROTOCOL_VERSION, Contact, DeviceMap
from farcall.rpc.devices import Declared, to_device
from farcall.rpc.errors import RpcError
from farcall.rpc.worker_info import check_name

from . import signing
from .strangers import TRUST_ADVICE, Stranger, StrangerLeft, host_text

MAX_RANK = 1 << 19
_MAX_MAPS_BYTES = 16 << 20


class RecordError(ValueError):
    """The line is not an entry of this registry."""


def pack_maps(maps: Mapping[str, DeviceMap]) -> str:
    """Each distinct map once, with the workers that it is for, compressed. Every worker reads every record."""
    names_by_map: dict[tuple[tuple[str, str], ...], list[str]] = {}
    for name, device_map in maps.items():
        pairs = tuple((str(source), str(target)) for source, target in device_map.items())
        names_by_map.setdefault(pairs, []).append(name)
    text = json.dumps(list(names_by_map.items()))
    return base64.b64encode(zlib.compress(text.encode())).decode() if maps else ""


def _unpack_maps(text: str) -> list[tuple[DeviceMap, list[str]]]:
    groups = json.loads(zlib.decompressobj().decompress(base64.b64decode(text), _MAX_MAPS_BYTES)) if text else []
    return [({to_device(source): to_device(target) for source, target in pairs}, names) for pairs, names in groups]


@dataclass(frozen=True)
class Record:
    name: str
    rank: int
    incarnation: str
    world_size: int  # 0 in an elastic job.
    backend: str
    host: str
    port: int
    local: str = ""
    carrier: str = ""
    max_message_bytes: int = 64 << 30
    max_tensors: int = 1_000_000
    repeats: bool = False
    gpu_count: int = 0
    devices: list[str] = field(default_factory=list)
    device_maps: str = ""  # As `pack_maps` writes them.
    replaces: list[str] = field(default_factory=list)  # Incarnations with this name or rank, found dead.
    clock_origin: float = 0.0  # The time of day at which its monotonic clock read 0.
    takes_any_rank: bool = False  # The roster gives it a free one, from `rank` up.
    unresponsive_timeout: float = 0.0
    launcher: str = ""  # A token for the part of farcall that started it, if one did.
    restarts: int = 0  # How often the launcher has restarted it.
    restarts_left: int = -1  # Negative if farcall cannot know whether it will return.
    is_launcher: bool = False  # It has started the others, and nothing would start it again.
    hostname: str = ""
    trusts_network: bool = False
    store_port: int = 0  # A log that is copied to another store of the same host must not lead joiners to this job.
    job: str = ""  # Empty in the record that begins one.
    version: int = PROTOCOL_VERSION

    @property
    def contact(self) -> Contact:
        return Contact(self.host, self.port, self.local, self.carrier, self.incarnation)

    def device_map_to(self, name: str) -> DeviceMap:
        return next((device_map for device_map, names in _unpack_maps(self.device_maps) if name in names), {})

    def declared(self) -> Declared:
        maps: dict[str, DeviceMap] = {}
        for device_map, names in _unpack_maps(self.device_maps):
            maps |= dict.fromkeys(names, device_map)
        return Declared(self.gpu_count, list(map(to_device, self.devices)), maps)

    @property
    def title(self) -> str:
        return f"{self.name!r} on {host_text(self.hostname, self.host)}"

    def __str__(self) -> str:
        return f"{self.name!r} (rank {self.rank} at {self.host!r})"


@dataclass(frozen=True)
class Departure:
    """A worker is gone for certain. It writes this itself as it closes, or a joiner does on the whole job's word."""

    left: str
    job: str = ""


@dataclass(frozen=True)
class Death:
    """A coordinator has lost a worker. It may be the one that is cut off, so this only stops others from dialling."""

    lost: str  # Both are incarnations.
    witness: str
    job: str = ""


LogEntry = Record | Departure | Death
Parse = Callable[[bytes], LogEntry | Stranger | StrangerLeft]


def _types_in(fields: dict[str, Any]) -> dict[str, type]:
    return {name: type(value) for name, value in fields.items()}


_RECORD_TYPES = _types_in(vars(Record("", 0, "", 0, "", "", 0)))


def to_line(entry: LogEntry, secret: bytes) -> bytes:
    return signing.sign(secret, "record", vars(entry))


def from_line(text: bytes, secret: bytes) -> LogEntry | Stranger | StrangerLeft:
    line = signing.read(secret, "record", text)
    if line is None:
        raise RecordError("not a signed JSON object")
    fields = line.fields
    if "name" in fields:
        is_ours = line.is_authentic and fields.get("version") == PROTOCOL_VERSION
        return _checked(fields) if is_ours else Stranger.claimed_in(fields)
    for kind in (Departure, Death):
        if line.is_authentic and _types_in(fields) == dict.fromkeys(kind.__match_args__, str):
            return kind(**fields)
    if isinstance(fields.get("left"), str):
        return StrangerLeft(fields["left"])
    raise RecordError("not an entry, or signed with another key")


def parser(secret: bytes) -> Parse:
    """`from_line` with a cache, for a worker that reads the same log again as it grows."""
    return functools.cache(functools.partial(from_line, secret=secret))


def _checked(fields: dict[str, Any]) -> Record:
    if _types_in(fields) != _RECORD_TYPES:
        raise RecordError("missing, unknown or mistyped fields")
    record = Record(**fields)
    if not (0 <= record.rank < (record.world_size or MAX_RANK) <= MAX_RANK and 0 < record.port < 65536):
        raise RecordError("a number is out of range")
    if not (math.isfinite(record.clock_origin) and 0 <= record.unresponsive_timeout < math.inf):
        raise RecordError("a time is out of range")
    if not all(isinstance(each, str) for each in record.replaces):
        raise RecordError("`replaces` holds something other than text")
    try:
        check_name(record.name)
        "".join(record.declared().maps)  # The names must be text.
    except (RpcError, ValueError, TypeError, RecursionError, zlib.error) as error:
        raise RecordError("a bad name or device") from error
    return record


class Roster:
    """The job as the entries so far make it.

    A fixed-size job starts once every rank is there; until then a conflict fails all. An elastic job starts with its
    first worker. After the start a conflict fails only the newcomer. Founders' uids follow their ranks and later ones
    the order of joining, so the lowest live uid never changes through a join.
    """

    def __init__(self, parse: Parse) -> None:
        self._parse = parse
        self.first: Record | None = None
        self.started = False
        self.members: dict[int, Record] = {}  # By rank.
        self._ranks: dict[str, int] = {}  # By name.
        self._by_incarnation: dict[str, Record] = {}
        self._reports: dict[str, set[str]] = {}  # Whom each witness has lost.
        self.uids: dict[str, int] = {}  # By incarnation, of former members too.
        self.former: dict[str, Record] = {}
        self.refused: dict[str, str] = {}  # The reason, by incarnation.
        self.seen: set[str] = set()  # The incarnations whose records have been applied.
        self.failure = ""  # The conflict that has failed the start, if any.
        self.strangers: dict[str, Stranger] = {}  # Empty unless one came before the start, and so failed it.
        self._strangers_left: set[str] = set()

    @classmethod
    def replay(cls, log: bytes, parse: Parse, until: str = "") -> Roster:
        """Stops once the job has started and the record of incarnation `until` has been applied."""
        roster = cls(parse)
        for line in filter(None, log.split(b"\n")):
            roster._apply(line)
            if roster.started and until in roster.seen:
                break
        return roster

    @property
    def job(self) -> str:
        return "" if self.first is None else self.first.incarnation

    @property
    def has_failed(self) -> bool:
        return bool(self.failure or self.strangers)

    @property
    def have_strangers_left(self) -> bool:
        return self.strangers.keys() <= self._strangers_left

    def possibly_alive(self) -> list[Record]:
        dead = self.presumed_dead()
        return [each for each in self.members.values() if each.incarnation not in dead]

    def _placed(self, record: Record) -> Record:
        """A name that returns gets its former rank, if that is free."""
        if not record.takes_any_rank:
            return record
        former = [each.rank for each in reversed(self.former.values()) if each.name == record.name]
        free = (rank for rank in itertools.chain(former[:1], itertools.count(record.rank)) if rank not in self.members)
        return replace(record, rank=self._ranks.get(record.name, next(free)), takes_any_rank=False)

    def rivals(self, record: Record) -> list[Record]:
        """The members that have the record's name or rank."""
        record = self._placed(record)
        ranks = {record.rank, self._ranks.get(record.name, record.rank)}
        return [self.members[rank] for rank in sorted(ranks) if rank in self.members]

    def objection(self, record: Record) -> str:
        """Why the record cannot enter this job, or else nothing."""
        first = self.first or record
        if bool(record.world_size) != bool(first.world_size):
            return (
                "RPC group mixes statically and dynamically initialized members which is not supported. "
                f"Only one of {first} and {record} gave a world_size; give it on all or on none."
            )
        if record.world_size != first.world_size:
            return (
                f"The world sizes disagree: {first} has {first.world_size} and {record} has {record.world_size}. "
                "Give every worker the same world_size."
            )
        if record.backend != first.backend:
            return (
                f"The backends disagree: {first} uses {first.backend!r} and {record} uses {record.backend!r}. "
                "Give every worker the same backend or FARCALL_BACKEND."
            )
        if record.trusts_network != first.trusts_network:
            return f"Only one of {first} and {record} has trust_network. {TRUST_ADVICE}"
        if record.store_port != first.store_port:
            return (
                f"The stores disagree: {first} uses port {first.store_port} and {record} uses {record.store_port}. "
                "Give every worker the same MASTER_PORT. If all have it, another job's records were put in this store."
            )
        for rival in self.rivals(record):
            if rival.incarnation not in record.replaces:
                what = f"name {record.name!r}" if rival.name == record.name else f"rank {record.rank}"
                return f"RPC worker {what} is not unique: {rival} and {record} both have it. Give each worker its own."
        return ""

    def _apply(self, line: bytes) -> None:
        try:
            entry = self._parse(line)
        except RecordError:
            return
        match entry:
            case Stranger():
                if self.strangers or not self.started:
                    self.strangers[entry.incarnation] = entry
            case StrangerLeft():
                self._strangers_left.add(entry.incarnation)
            case _ if entry.job != self.job:
                pass
            case Record():
                self._admit(entry)
            case Death() if entry.witness not in self.former:
                self._reports.setdefault(entry.witness, set()).add(entry.lost)
            case Departure() if entry.left in self._by_incarnation:
                self._remove(self._by_incarnation[entry.left])

    def _is_disputed(self, witness: str) -> bool:
        """Two that report each other are both alive, and cut off. Neither is believed until one is gone for certain."""
        return any(witness in self._reports.get(other, ()) for other in self._reports.get(witness, ()))

    def is_doubted(self, incarnation: str) -> bool:
        """Whether anyone has reported it lost, believed or not."""
        return incarnation in self.former or any(incarnation in lost for lost in self._reports.values())

    def presumed_dead(self) -> set[str]:
        believed = [lost for witness, lost in self._reports.items() if not self._is_disputed(witness)]
        return set[str]().union(*believed) & self._by_incarnation.keys() & self.uids.keys()

    def _remove(self, record: Record) -> None:
        del self.members[record.rank]
        del self._ranks[record.name]
        del self._by_incarnation[record.incarnation]
        self.former[record.incarnation] = record
        if self._is_disputed(record.incarnation):
            del self._reports[record.incarnation]

    def _admit(self, record: Record) -> None:
        if record.incarnation in self.seen:  # Anyone can copy a signed line.
            return
        self.seen.add(record.incarnation)
        record = self._placed(record)
        if self.first is None:
            self.first = record
        objection = self.objection(record)
        if objection:
            self.refused[record.incarnation] = objection
            if not (self.started or self.failure):
                self.failure = objection
            return
        for rival in self.rivals(record):
            self._remove(rival)
        self.members[record.rank] = record
        self._ranks[record.name] = record.rank
        self._by_incarnation[record.incarnation] = record
        if self.started or not record.world_size:
            self.started = True
            self.uids[record.incarnation] = len(self.uids) + 1
        elif len(self.members) == record.world_size and not self.has_failed:
            self.started = True
            self.uids = {member.incarnation: rank + 1 for rank, member in self.members.items()}
