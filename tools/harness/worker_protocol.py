"""What pytest and a test worker say to each other.

pytest sends a `WorkerSpec`. The worker reports each stage as `(stage, text)`. After some stages it waits for pytest:

    LOADED  the test module is imported
    JOINED  init_rpc returned; waits, so that no test body runs before an elastic job is complete
    DONE    the body returned; in an elastic job waits, since there a worker that shuts down leaves alone
    CHECKED (elastic only) it found no leak; waits, since leaving would hide what it holds from the other owners
    CLOSED  shutdown returned

In place of any of them it may report an ending: FAILED, SKIPPED, XFAILED or DYING.
"""

from __future__ import annotations

import signal
from typing import NamedTuple

from .job_settings import JobSettings
from .module_copy import ModuleCopy

STARTED, LOADED, JOINED, DONE, CHECKED, CLOSED, FAILED, SKIPPED, XFAILED, DYING = range(10)
STACKS_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGUSR2) - 1  # One that tests are unlikely to use.


class WorkerSpec(NamedTuple):
    name: str
    rank: int
    init_method: str
    settings: JobSettings
    module: ModuleCopy
    body: bytes  # A pickled callable, or nothing for a worker that only serves.


class ProcessState(NamedTuple):
    """Sent before the spec, which may need this `path` to be unpickled."""

    environment: dict[str, str]
    directory: str
    path: list[str]
