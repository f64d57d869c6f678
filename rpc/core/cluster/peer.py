"""What a worker keeps about one incarnation of one worker, itself included."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Final

from farcall.backends.base import Part
from farcall.rpc import devices
from farcall.rpc.codec.device_buffers import Reservation
from farcall.rpc.codec.encoder import Terms
from farcall.rpc.codec.fetching import Fetched, PackedDefinition, Wanted
from farcall.rpc.errors import WorkerLostError
from farcall.rpc.protocol import frames
from farcall.rpc.protocol.records import Record
from farcall.rpc.protocol.window import Window
from farcall.rpc.runtime import waits
from farcall.rpc.runtime.call_stats import StatsByFunction
from farcall.rpc.worker_info import WorkerInfo

_REMEMBERED_FRAMES: Final = 1 << 17
_REMEMBERED_CLASSES: Final = 4096


class Peer:
    def __init__(
        self,
        uid: int,
        record: Record,
        mine: Record,
        latest: Mapping[str | int, Peer],
        ask_for_definition: Callable[[Peer, Wanted], PackedDefinition],
    ) -> None:
        """`mine` is this worker's own record, and `latest` the latest incarnation under each name."""
        self.uid = uid
        self.record = record
        self.name = record.name
        self.info = WorkerInfo(record.name, record.rank)
        self.is_self = record is mine
        self._latest = latest
        self.gone = ""  # Why calls to it fail: it is lost, or leaving.
        self.lost = False
        # Added to a time on its clock, this gives about that time on ours. See `deadline_check.py`.
        self.clock_offset = record.clock_origin - mine.clock_origin

        # What messages to it may hold.
        most_bytes = min(record.max_message_bytes, mine.max_message_bytes)
        most_tensors = min(record.max_tensors, mine.max_tensors)
        request_map = mine.device_map_to(record.name)
        reply_map = devices.reverse(record.device_map_to(mine.name))
        names = (mine.name, record.name)
        self.request_terms = Terms(*names, False, self.is_self, request_map, most_bytes, most_tensors, reply_map)
        self.reply_terms = Terms(*names, True, self.is_self, reply_map, most_bytes, most_tensors, request_map)
        self.may_carry_devices = False
        self.ipc_routes: dict[Any, Any] = {}  # To it, by the pair of GPUs. See `cuda_ipc.py`.
        self.ipc_buffers: dict[int, Any] = {}  # Its own, which this worker has opened, by the number of its route.

        # Calls to it.
        self.called = StatsByFunction()
        self.class_names: dict[int, str] = {}  # Of its values whose methods were called lately, by the reference's id.
        self.windows: dict[int, Window[Any]] = {}  # By the depth of nesting.
        self.burst = 0  # How many calls have followed each other closely.
        self.last_called = 0.0

        # Calls from it.
        self.served = StatsByFunction()
        self.serving: dict[int, Any] = {}  # The unanswered requests, by call id.
        self.withdrawn: dict[int, int] = {}  # Calls that it gave up, each with the call before it to the same value.
        self.reservations: dict[int, Reservation] = {}  # By the number of the frame.
        self.definitions = Fetched(partial(ask_for_definition, self), waits.blocked_on)
        self._seen: dict[int, Any] | None = {} if record.repeats else None

    def remember_class(self, ref: int, name: str) -> None:
        self.class_names[ref] = name
        forget_oldest(self.class_names, _REMEMBERED_CLASSES)

    def has_sent_before(self, head: bytes) -> bool:
        """Only under fault injection can a frame arrive twice."""
        if self._seen is None:
            return False
        token = object()
        is_first = self._seen.setdefault(frames.number_of(head), token) is token
        forget_oldest(self._seen, _REMEMBERED_FRAMES)
        return not is_first

    def with_reserved_parts(self, head: bytes, parts: Sequence[Part]) -> Sequence[Part]:
        """The parts of a frame that has come, with the device buffers that went ahead of it in their places."""
        reservation = self.reservations.pop(frames.number_of(head), None)
        if reservation is None:
            return parts
        return [reservation.buffers.get(place, part) for place, part in enumerate(parts)]

    def lost_error(self, what: str) -> WorkerLostError:
        successor = self._latest.get(self.name)
        if successor is not None and not successor.gone:
            verb = "was"
            advice = "It has returned since, without the values of its former life. Make them again."
        else:
            verb = "is"
            advice = f"Carry on without it, or wait for a replacement with rpc.wait_for_worker({self.name!r})."
        return WorkerLostError(f"Worker {self.name!r} {verb} lost: {self.gone}. {what} {advice}", worker=self.info)


def forget_oldest(table: dict[int, Any], most: int) -> None:
    if len(table) > most:
        for oldest in list(table)[: most // 4]:
            table.pop(oldest, None)
