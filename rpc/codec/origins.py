"""Remembers where each fetched function and class came from.

A fetched definition travels on by name. Its origin goes with the name, since the notebook that it comes from may have
given that name to a new definition meanwhile.
"""

from __future__ import annotations

import itertools
import os
import weakref
from typing import Any, NamedTuple

Process = tuple[int, bytes]  # Its pid, which tells forks apart, and a random token, which tells hosts apart.


class DefinitionId(NamedTuple):
    process: Process
    number: int


_token = os.urandom(8)
_next_numbers = itertools.count(1)
_numbers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

of_fetched: weakref.WeakKeyDictionary[Any, DefinitionId] = weakref.WeakKeyDictionary()
sent: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # This process's own, by their numbers.


def this_process() -> Process:
    return os.getpid(), _token


def of(definition: object) -> DefinitionId:
    """For a definition that is being sent."""
    if definition in of_fetched:
        return of_fetched[definition]
    number = _numbers.setdefault(definition, next(_next_numbers))
    sent[number] = definition
    return DefinitionId(this_process(), number)
