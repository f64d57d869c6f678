"""State that travels with calls. It is a context variable, so that it follows `async def` handlers too."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Protocol

import torch

from farcall.rpc.worker_info import WorkerInfo

Adopt = Callable[[int, torch.Tensor], torch.Tensor]


class Arrival(Protocol):
    def unpack(self, sender: WorkerInfo) -> tuple[Baggage | None, Adopt | None]:
        """Runs on the receiver before the message is unpickled. Must not wait for other workers.

        For a request, the baggage is current in the handler and packs its reply. `adopt(index, tensor)` is given each
        of the tensors that `pack` saw, rebuilt as a leaf, and returns what the program gets in its place.
        """


class Baggage(Protocol):
    """Travels with every call that is made while it is current."""

    def pack(self, to: WorkerInfo, tensors: list[torch.Tensor]) -> Arrival | None:
        """`tensors` are those in the message that require grad. The result is pickled with plain `pickle`.

        It runs in the caller's grad mode for a request, and with gradients on for a reply.
        """


class Unlinked(Baggage, Protocol):
    """Stands in for the baggage of one call that has none."""

    def adopt_result(self, call: str, index: int, tensor: torch.Tensor) -> torch.Tensor:
        """An `Adopt` for the call's result. `call` describes the call."""


baggage: ContextVar[Baggage | None] = ContextVar("farcall_baggage", default=None)
is_in_callback = ContextVar("farcall_in_callback", default=False)  # See `served_request`.
