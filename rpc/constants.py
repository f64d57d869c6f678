"""Defaults, under the names that torch gives them, and limits."""

DEFAULT_RPC_TIMEOUT_SEC = 60.0
DEFAULT_INIT_METHOD = "env://"
DEFAULT_SHUTDOWN_TIMEOUT = 0.0
DEFAULT_NUM_WORKER_THREADS = 16
UNSET_RPC_TIMEOUT = -1.0

# What one worker's unanswered puts to one queue may hold before its next put waits.
MAX_BLOCKED_PUT_BYTES = 4 << 30
