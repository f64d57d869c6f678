"""Tracebacks as values, such as the third argument of `__exit__`. The places travel, and the variables do not."""

from __future__ import annotations

import traceback
from types import FrameType, FunctionType, TracebackType

from .reducing import Reduced


def reduce(first: TracebackType) -> Reduced:
    places = [(frame.f_code.co_filename, frame.f_code.co_name, line) for frame, line in traceback.walk_tb(first)]
    return _rebuild, (places,)


def _rebuild(places: list[tuple[str, str, int]]) -> TracebackType | None:
    rebuilt = None
    for filename, function, line in reversed(places):
        # With no instruction to point at, Python prints the given line and underlines nothing.
        rebuilt = TracebackType(rebuilt, _frame_in(filename, function), -1, line or 0)
    return rebuilt


def _template():  # type: ignore[no-untyped-def]
    yield


def _frame_in(filename: str, function: str) -> FrameType:
    """The frame of a generator that never runs. Any other would keep its callers' frames, and so the message, alive."""
    code = _template.__code__.replace(co_filename=filename, co_name=function, co_qualname=function)
    frame: FrameType = FunctionType(code, {})().gi_frame
    return frame
