"""Starts test workers in milliseconds, by forking a process that has only imported torch and farcall.

That process never runs an agent, an OpenMP region or CUDA, which makes it safe to fork. pytest's own may have run all
three. It ends, and takes its workers with it, when pytest's end of the socket closes.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import importlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from . import timing

_LONGEST_MESSAGE = 4096
_MOST_DESCRIPTORS = 8
_PR_SET_PDEATHSIG = 1


class ForkServer:
    """pytest's end."""

    def __init__(self, preload: Sequence[str]) -> None:
        self._socket, theirs = socket.socketpair()
        self._output = tempfile.TemporaryFile()
        self._lock = threading.Lock()
        self.usable = True
        start = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import serve; serve({theirs.fileno()})"
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-c", start, *preload],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def _ask(self, verb: str, pid: int = 0, descriptors: Sequence[int] = ()) -> Any:
        with self._lock:
            answer = b""
            try:
                with contextlib.suppress(OSError):
                    socket.send_fds(self._socket, [pickle.dumps((verb, pid))], descriptors)
                    answer = self._socket.recv(_LONGEST_MESSAGE)
            finally:
                if not answer:  # After an interruption, the next question would get this one's answer.
                    self.usable = False
                    self._socket.close()
        if not answer:
            self._output.seek(0)
            output = self._output.read().decode(errors="replace")
            raise ChildProcessError(f"farcall's fork server has stopped. Check `farcall_preload`. It wrote:\n{output}")
        return pickle.loads(answer)

    def fork(self, descriptors: Sequence[int]) -> int:
        """Start `worker_process.main(*descriptors)`, and return its pid."""
        return int(self._ask("fork", descriptors=descriptors))

    def has_exited(self, pid: int) -> bool:
        return bool(self._ask("poll", pid))

    def end(self, pid: int) -> int:
        """Kill the worker and its children. Returns its exit code, once it is dead."""
        return int(self._ask("end", pid))

    def close(self) -> None:
        self._socket.close()
        try:
            self.process.wait(timing.SERVER_EXIT)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self._output.close()


def _end(pid: int) -> int:
    os.kill(pid, signal.SIGKILL)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _die_with(server: int) -> None:
    """A server that is killed cannot end its workers, and each is in a session of its own."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    if os.getppid() != server:
        os._exit(1)


def _fork(client: socket.socket, descriptors: Sequence[int], main: Callable[..., None]) -> int:
    server = os.getpid()
    pid = os.fork()
    if pid:
        return pid
    try:
        client.close()
        os.setsid()
        _die_with(server)
        main(*descriptors)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def serve(descriptor: int) -> NoReturn:
    from . import worker_process

    for name in sys.argv[1:]:
        importlib.import_module(name)
    gc.freeze()  # Or each collection in a worker would walk, and so copy, all of torch.
    children: set[int] = set()
    with socket.socket(fileno=descriptor) as client, contextlib.suppress(ConnectionError):
        while True:
            message, descriptors, _, _ = socket.recv_fds(client, _LONGEST_MESSAGE, _MOST_DESCRIPTORS)
            if not message:
                break
            verb, pid = pickle.loads(message)
            if verb == "poll":  # It stays a zombie until "end", so that its pid cannot be reused.
                answer = int(os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None)
            elif verb == "end":
                children.remove(pid)
                answer = _end(pid)
            else:
                answer = _fork(client, descriptors, worker_process.main)
                children.add(answer)
            for each in descriptors:
                os.close(each)
            client.sendall(pickle.dumps(answer))
    for pid in children:
        _end(pid)
    os._exit(0)
