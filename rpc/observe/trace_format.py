"""Writes timelines in the Trace Event Format, which Perfetto opens."""

from __future__ import annotations

import heapq
import json
import os
from collections.abc import Iterator, Mapping, Set
from typing import Any

from .spans import CallSpan, Timeline

Event = dict[str, Any]
_CALLER_PHASES = ("encode", "wait")
_CALLEE_PHASES = ("queue", "decode", "run", "encode")


def _micros(seconds: float) -> int:
    """What began before the trace is cut off."""
    return round(max(seconds, 0) * 1e6)


def _slices(
    pid: int, spans: list[CallSpan], origin: float, titles: Mapping[int, str], paired: Set[int]
) -> Iterator[Event]:
    # Slices on one track must nest, so calls that overlap get tracks of their own. These are heaps of (end, track).
    tracks: dict[bool, list[tuple[int, int]]] = {False: [], True: []}
    for served, call_id, function, other, times, outcome in sorted(spans, key=lambda span: span.times[0]):
        micros = [_micros(each - origin) for each in times]
        busy_until = tracks[served]
        if busy_until and busy_until[0][0] < micros[0]:
            _, track = heapq.heappop(busy_until)
        else:
            track = 2 * len(busy_until) + served + 1
            label = f"{'serving' if served else 'calling'} {len(busy_until)}"
            yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": track, "args": {"name": label}}
        heapq.heappush(busy_until, (micros[-1], track))
        where = {"pid": pid, "tid": track, "cat": "rpc"}
        detail = {"caller" if served else "callee": other} | ({"outcome": outcome} if outcome else {})
        name = titles.get(call_id, function)
        yield where | {"ph": "X", "name": name, "ts": micros[0], "dur": micros[-1] - micros[0], "args": detail}
        if call_id in paired:
            yield where | {"ph": "f" if served else "s", "bp": "e", "name": "call", "id": hex(call_id), "ts": micros[0]}
        if len(micros) > 2:
            phases = _CALLEE_PHASES if served else _CALLER_PHASES
            for phase, start, end in zip(phases, micros, micros[1:], strict=False):
                yield where | {"ph": "X", "name": phase, "ts": start, "dur": end - start}


def events(timelines: Mapping[int, Timeline], origin: float) -> Iterator[Event]:
    """Each incarnation of a worker is a process. A call has the name that its callee gave it, with a method's class."""
    spans = {pid: timeline.spans() for pid, timeline in timelines.items()}
    titles = {span.call_id: span.function for each in spans.values() for span in each if span.is_served}
    paired = {span.call_id for each in spans.values() for span in each if not span.is_served} & titles.keys()
    for pid, timeline in timelines.items():
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": timeline.name}}
        for moment, text in timeline.marks:
            yield {"ph": "i", "s": "p", "name": text, "cat": "job", "pid": pid, "ts": _micros(moment - origin)}
        yield from _slices(pid, spans[pid], origin + timeline.clock_offset, titles, paired)


def write(path: str | os.PathLike[str], timelines: Mapping[int, Timeline], origin: float) -> None:
    with open(path, "w", encoding="utf-8") as file:
        file.write('{"traceEvents": [\n')
        for place, event in enumerate(events(timelines, origin)):
            file.write((",\n" if place else "") + json.dumps(event))
        file.write("\n]}\n")
