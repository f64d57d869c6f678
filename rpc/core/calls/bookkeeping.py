"""The functions that workers call on each other for the core's own purposes."""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic
from typing import Any, TypeVar

from farcall.rpc.codec import definitions, fetching, names
from farcall.rpc.protocol import frames

from .request import this_request

F = TypeVar("F", bound=Callable[..., Any])


def bookkeeping(function: F) -> F:
    """Mark a quick, importable function: calls of it skip the window and the queue, and carry no baggage.

    Its exceptions reach the caller but are not logged.
    """
    vars(function)[names.FLAGS] = frames.BOOKKEEPING
    return function


def prompt(function: F) -> F:
    """Like `bookkeeping`, but calls carry their baggage. The caller must bound the memory that they take."""
    vars(function)[names.FLAGS] = frames.PROMPT
    return function


def internal(function: F) -> F:
    """Like `bookkeeping`, for a function that runs the program's code, and so waits for a thread like any other."""
    vars(function)[names.FLAGS] = frames.INTERNAL
    return function


@bookkeeping
def read_clock() -> float:
    return monotonic()


@bookkeeping
def names_in_main() -> list[str]:
    return fetching.present_names()


@bookkeeping
def serve_definition(wanted: fetching.Wanted) -> fetching.PackedDefinition:
    return definitions.pack(wanted, this_request().peer.reply_terms)
