"""What an agent keeps about one incarnation of one worker, itself included."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import torch

from farcall.backends.base import DeviceMap
from farcall.backends.spinner import Spinner

from . import codec, context, devices, frames, names
from .errors import WorkerLostError
from .records import Record
from .tally import Tallies
from .window import Window
from .worker_info import WorkerInfo

if TYPE_CHECKING:
    from .agent import Agent
    from .request import Request


class Peer:
    def __init__(self, agent: Agent, uid: int, record: Record) -> None:
        options, me = agent.options, agent.record.name
        self.agent, self.uid, self.name = agent, uid, record.name
        self.info = WorkerInfo(record.name, record.rank)
        self.is_self = uid == agent.uid
        self.max_message_bytes = min(record.max_message_bytes, options.max_message_bytes)
        self.max_tensors = min(record.max_tensors, options.max_tensors)
        self.request_map: DeviceMap = options.device_maps.get(record.name, {})
        self.reply_map: DeviceMap = devices.reverse(record.declared().maps.get(me, {}))
        self.gone = ""  # Why calls to it fail: it is lost, or leaving.
        self.lost = False
        self.spinner = Spinner()
        self.burst, self.last_called = 0, 0.0
        # One window for each depth of nesting, so that a call never waits behind the calls that wait on it.
        self.windows: dict[int, Window] = {}
        self.called, self.served = Tallies(), Tallies()
        self.serving: dict[int, Request] = {}
        self.withdrawn: dict[int, int] = {}  # Calls given up before they arrived, each with the call before it.
        self.repeats = record.repeats  # Under fault injection its frames can arrive twice.
        self.seen: dict[int, int] = {}
        self._definitions: dict[str, tuple[int, Any]] = {}

    def lost_error(self, what: str) -> WorkerLostError:
        return WorkerLostError(
            f"Worker {self.name!r} is lost: {self.gone}. {what} "
            f"Carry on without it, or wait for a replacement with rpc.wait_for_worker({self.name!r})."
        )

    def missing_map_advice(self, device: torch.device, is_reply: bool) -> str:
        me = self.agent.record.name
        where, to = (self.name, me) if is_reply else (me, self.name)
        return (
            f"it holds a tensor on {device}, and there is no device mapping for that. Send tensor.cpu(), or on "
            f"{where!r} add options.set_device_map({to!r}, {{{str(device)!r}: {str(device)!r}}}) before init_rpc."
        )

    def fetch_definition(self, name: str, version: int) -> Any:
        """A name in this peer's `__main__` that is missing from ours."""
        known = self._definitions.get(name)
        if known is None or known[0] != version:
            present = [each for each in list(vars(sys.modules[names.MAIN])) if not each.startswith("__")]
            data, parts, handles = self.agent.call_sync(self, _serve_definition, (version, present), None, -1)
            value, sent = codec.Incoming(self, parts, handles, None).decode(data)
            names.fetched.update(sent)
            # Two threads may fetch at once, and both must end up with one copy of its globals.
            known = self._definitions.get(name)
            if known is None or known[0] != version:
                known = self._definitions[name] = (version, value)
        return known[1]


def remember(calls: dict[int, int], call_id: int, value: int, most: int = 4096) -> None:
    calls[call_id] = value
    if len(calls) > most:
        for oldest in list(calls)[: most // 4]:
            calls.pop(oldest, None)


def _serve_definition(version: int, present: list[str]) -> tuple[bytes, list[bytearray], Any]:
    request = context.request.get()
    assert request is not None
    definition = names.definition_at(version)
    encoder = codec.DefinitionEncoder(set(present), definition.value)
    # `sent` fills while the value is pickled, and is pickled after it.
    data, parts, _, handles, _ = encoder.encode((definition.value, encoder.sent), request.peer, True)
    definition.uses |= encoder.uses
    return data, [bytearray(part) for part in parts if isinstance(part, memoryview)], handles


vars(_serve_definition)["_farcall_flags"] = frames.BOOKKEEPING
