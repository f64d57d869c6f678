"""Keeps `torch.compile` out of farcall, as it keeps out of torch's RPC. A call is a break in the graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from farcall.rpc import torch_private

F = TypeVar("F", bound=Callable[..., Any])


def hidden_from_dynamo(function: F) -> F:
    """Keep `torch.compile` out of the function, and out of all that it calls.

    `torch.compiler.disable` would cost seconds to import, and a wrapper on each call.
    """
    torch_private.hide_from_dynamo(function)
    return function
