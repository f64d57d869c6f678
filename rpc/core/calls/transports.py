"""The one place that chooses how a frame leaves: by the backend, by the CUDA sender, or back into this worker."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from farcall.backends import interrupts
from farcall.backends.base import Backend, Frame, Part, SendError
from farcall.rpc.codec.device_buffers import DeviceBuffer
from farcall.rpc.runtime.executor import Executor
from farcall.rpc.runtime.futures import Future
from farcall.rpc.runtime.timer_thread import TimerThread

from .cuda_sender import CudaSender
from .outgoing import Outgoing


class Transports:
    def __init__(
        self,
        name: str,
        backend: Backend,
        executor: Executor,
        timer: TimerThread,
        deliver_here: Callable[[Outgoing], None],
        start_call: Callable[..., Future[Any]],
    ) -> None:
        self._backend = backend
        self._executor = executor
        self._deliver_here = deliver_here
        self.cuda_sender = CudaSender(name, backend, timer, start_call, self.send)

    def send(self, message: Outgoing) -> Frame | None:
        """The parts are not read after this returns. The result is that of `Outgoing.send_through`."""
        try:
            if message.parts and _has_device_buffer(message.parts):
                message.detach()
                self.cuda_sender.send(message)
            elif message.peer.is_self:
                message.detach()
                self._executor.submit(self._executor.urgent, self._deliver_here, message)
            elif interrupts.of_this_thread().is_critical:  # This may be a destructor, in the middle of another send.
                message.detach()
                self._executor.submit(self._executor.urgent, self.send, message)
            else:
                return message.send_through(self._backend)
        except SendError as error:
            message.on_send_error(error)
        return None


def _has_device_buffer(parts: Sequence[Part]) -> bool:
    return any(isinstance(part, DeviceBuffer) for part in parts)
