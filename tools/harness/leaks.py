"""Finds leaked references in an elastic job, where no common shutdown does."""

from __future__ import annotations

import gc
import time

from farcall import rpc

from . import timing


def check_own_values() -> None:
    """Raise if others go on holding this worker's values. News of a dropped reference takes a moment to arrive."""
    if not rpc._is_current_rpc_agent_set():
        return
    deadline = time.monotonic() + timing.LEAK
    while True:
        gc.collect()  # Until the whole job is clean, since this worker may be the holder.
        held = [each for each in rpc.rref_report() if each.holders]
        if not held or time.monotonic() > deadline:
            break
        time.sleep(timing.LEAK_POLL)
    leaks = [f"Leaking RRef: {each}" for each in held if each.owner == rpc.get_worker_info().name]
    if leaks:
        raise rpc.RRefLeakError("\n".join([*leaks, "Drop these references, or mark the test with check_leaks=False."]))
