"""The agent that the module-level API uses."""

from __future__ import annotations

from farcall.rpc.errors import RpcError

from .agent import Agent, this_thread
from .status import NOT_INITIALIZED

installed: Agent | None = None
absence = NOT_INITIALIZED  # The error's text while there is none.


def agent_or_none() -> Agent | None:
    """Where many agents share a process, none is installed, and a handler gets the one that runs it."""
    if installed is not None:
        return installed
    serving = this_thread.agent
    return None if serving is None or serving.status.closed else serving


def agent() -> Agent:
    found = agent_or_none()
    if found is None:
        raise RpcError(absence)
    return found
