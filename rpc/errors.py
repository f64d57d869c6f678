"""The errors that farcall raises. An exception from a called function arrives as itself."""

import concurrent.futures


class RpcError(RuntimeError):
    """A call, or the job, could not go on. The text says why and what to do."""


class RpcTimeoutError(RpcError, TimeoutError):
    """The time ran out. The function may still be running."""


class WorkerLostError(RpcError):
    """The worker died, left or cannot be reached. The function ran at most once."""


class SerializationError(RpcError):
    """An argument or a result could not be pickled or unpickled."""


class RRefLeakError(RpcError):
    """Other workers still held this worker's values at shutdown."""


class RpcCancelledError(RpcError, concurrent.futures.CancelledError):
    """The caller cancelled the call."""
