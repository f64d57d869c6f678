"""Tracebacks as values, such as the third argument of `__exit__`. The places travel, and the variables do not."""

from __future__ import annotations

import traceback
from types import FrameType, FunctionType, TracebackType

from .tensors import Reduced

Place = tuple[str, str, int]  # A file, a function and a line.


def reduce(first: TracebackType) -> Reduced:
    places = [(frame.f_code.co_filename, frame.f_code.co_name, line) for frame, line in traceback.walk_tb(first)]
    return _rebuild, (places,)


def _rebuild(places: list[Place]) -> TracebackType | None:
    rebuilt = None
    for filename, function, line in reversed(places):
        # With no instruction to point at, Python prints the given line and underlines nothing.
        rebuilt = TracebackType(rebuilt, _frame_in(filename, function), -1, line or 0)
    return rebuilt


def _template():  # type: ignore[no-untyped-def]
    yield


def _frame_in(filename: str, function: str) -> FrameType:
    """That of a generator which never runs. Any other would keep the frames of its callers, and so the message."""
    code = _template.__code__.replace(co_filename=filename, co_name=function, co_qualname=function)
    frame: FrameType = FunctionType(code, {})().gi_frame
    return frame
