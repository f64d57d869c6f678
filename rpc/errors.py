"""The errors that farcall raises. An exception from a called function arrives as itself."""

import concurrent.futures
from typing import Any, cast

from .error_base import RpcError as RpcError
from .worker_info import WorkerInfo


class RpcTimeoutError(RpcError, TimeoutError):
    """The time ran out. The function may still be running."""


class WorkerLostError(RpcError):
    """The worker died, left or cannot be reached. The function ran at most once.

    Attributes:
        worker: The `WorkerInfo` of the lost worker.
        was_sent: False if the call never left, because the loss was already known.
    """

    worker = cast(WorkerInfo, None)  # farcall always sets it.
    was_sent = True

    def __init__(self, *args: object, worker: WorkerInfo | None = None) -> None:
        super().__init__(*args)
        if worker is not None:
            self.worker = worker


class GroupError(RpcError):
    """A method has failed on some members of a `Group`.

    Attributes:
        results: One for each member, with the exception in the place of each that failed.
        errors: The exceptions, by the member's index.
    """

    results: list[Any]
    errors: dict[int, BaseException]


class ClosedError(RpcError):
    """A queue, a `Latest`, a stream or a service was closed, or ended by a shutdown."""


class SerializationError(RpcError):
    """An argument or a result could not be pickled or unpickled."""


class RRefLeakError(RpcError):
    """Other workers still held this worker's values at shutdown."""


class RpcCancelledError(RpcError, concurrent.futures.CancelledError):
    """The caller cancelled the call."""
