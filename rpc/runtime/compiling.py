"""Keeps `torch.compile` out of farcall, as it keeps out of torch's RPC. A call is a break in the graph."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])


def hidden_from_dynamo(function: F) -> F:
    """Keep `torch.compile` out of the function, and out of all that it calls.

    `torch.compiler.disable` would cost seconds to import, and a wrapper on each call.
    """
    vars(function)["_torchdynamo_disable"] = True
    with contextlib.suppress(AttributeError):  # These names are private to torch.
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function
