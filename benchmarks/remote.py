"""What the server runs. Every implementation serves these same functions."""

import os
import time
from typing import Any

from torch.futures import Future

_held: list[Future[None]] = []


def noop() -> None:
    pass


def echo(value: Any) -> Any:
    return value


class Counter:
    def __init__(self) -> None:
        self.count = 0

    def increment(self) -> int:
        self.count += 1
        return self.count


def hold() -> Future[None]:
    """Never answers. The link marks it `async_execution`, since only the link knows whose decorator to use."""
    future: Future[None] = Future()
    _held.append(future)
    return future


def held() -> int:
    return len(_held)


def pid() -> int:
    return os.getpid()


def cpu_seconds() -> float:
    return time.process_time()


def threads() -> int:
    return len(os.listdir("/proc/self/task"))  # Counts C++ threads too.
