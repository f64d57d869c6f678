"""What a program can do with a reference. This is the `RRefRuntime` of every `RRef` that an agent makes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from farcall.rpc import streams
from farcall.rpc.codec import failures, names
from farcall.rpc.errors import RpcError, RpcTimeoutError
from farcall.rpc.protocol import frames
from farcall.rpc.runtime.compiling import hidden_from_dynamo
from farcall.rpc.runtime.executor import Executor
from farcall.rpc.runtime.futures import Future
from farcall.rpc.timing import deadline_in
from farcall.rref.handle import UNSET_TIMEOUT, RRef
from farcall.rref.ledger import make_id
from farcall.rref.proxy import How, Mode, Proxy

from .calls.bookkeeping import internal
from .calls.caller import Caller, program_line
from .cluster.control_plane import ControlPlane
from .cluster.membership import Membership
from .cluster.peer import Peer
from .status import Status
from .values.references import RELEASED, References
from .values.slot import Slot

Backward = Callable[[RRef[Any], int, bool], None]
StreamMethod = Callable[[RRef[Any], str, tuple[Any, ...], dict[str, Any], int], Any]
hidden_from_dynamo(Proxy.__getattribute__)


@dataclass(eq=False, repr=False)
class Handles:
    backward_hook: ClassVar[Backward | None] = None  # See `hooks.on_rref_backward`.

    _status: Status
    _control_plane: ControlPlane
    _membership: Membership
    _references: References
    _caller: Caller
    _new_id: Callable[[], int]
    _executor: Executor
    _stream_method: StreamMethod

    @hidden_from_dynamo
    def adopt(self, handle: RRef[Any], value: object) -> None:
        me = self._membership.me.uid
        ref = make_id(me, self._new_id())
        slot = self._references.new_slot(ref, program_line())
        slot.fill(value, None, streams.mark())
        handle._bind(self, ref, me, slot)

    def owner_peer(self, handle: RRef[Any]) -> Peer:
        """A reference to a joiner's value can arrive just before the joiner's greeting."""
        owner = handle._owner
        if not self._control_plane.changed.wait_until(
            lambda: owner in self._membership.live or owner in self._control_plane.control.lost or self._status.closed,
            deadline_in(self._caller.default_timeout),
        ):
            raise RpcTimeoutError("RPC ran for more than set timeout: this RRef's owner is still joining the job.")
        return self._membership.peer_of(owner)

    def is_confirmed(self, handle: RRef[Any]) -> bool:
        return handle._slot is not None or self._references.is_listed(handle._id)

    def creation_of(self, handle: RRef[Any]) -> Future[None]:
        if handle._creation is None:
            raise RpcError("Only the RRef that rpc.remote() returned has a future.")
        future: Future[None] = handle._creation.future()
        return future

    @hidden_from_dynamo
    def call(
        self, handle: RRef[Any], mode: Mode, kind: int, flags: int, label: bytes, body: object, timeout: float
    ) -> Any:
        owner = self._membership.live.get(handle._owner) or self.owner_peer(handle)
        if handle._slot is not None:
            self._references.enter_slot(handle._id, handle._slot)
        elif handle._claim.is_released and not (owner.lost or self._status.closed):
            raise RpcError(f"Cannot call {label[1:].decode()} on {owner.name!r}: {RELEASED}")
        return self._caller.call_value(mode, owner, handle, kind, flags, label, body, timeout)

    @hidden_from_dynamo
    def call_method(
        self, handle: RRef[Any], how: How, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], option: Any
    ) -> Any:
        if how == "stream":
            return self._stream_method(handle, name, args, kwargs, option)
        body: object = (args, kwargs) if args or kwargs else None
        return self.call(handle, how, frames.METHOD, 0, b":" + name.encode(), body, option)

    @hidden_from_dynamo
    def call_as_method(self, handle: RRef[Any], mode: Mode, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        label = names.carried_label(function)
        return self.call(handle, mode, frames.CARRIED_METHOD, 0, label, (function, args, None), UNSET_TIMEOUT)

    @hidden_from_dynamo
    def fetch(self, handle: RRef[Any], timeout: float) -> Any:
        slot = handle._slot
        if slot is None:
            return self._fetch_from_owner(handle, "rpc_sync", timeout)
        if not slot.is_filled:
            self._wait_for(slot, self._caller.seconds(timeout))
        if slot.error is not None:
            failures.throw(failures.clone(slot.error))
        if slot.marks is not None:
            slot.marks.follow(slot.value)
        return slot.value

    def _fetch_from_owner(self, handle: RRef[Any], mode: Mode, timeout: float) -> Any:
        """The value may have been made just too late, when the program has already been told that it was not."""
        creation = handle._creation
        is_refused = creation is not None and creation.has_failed_on_caller and not creation.has_been_used
        if is_refused and isinstance(creation.error, RpcTimeoutError):
            raise self._references.creation_error(handle._id, failures.describe(creation.error))
        return self.call(handle, mode, frames.FETCH, frames.PROMPT, frames.FETCH_LABEL, None, timeout)

    def _wait_for(self, slot: Slot, timeout: float) -> None:
        self._status.check_open()
        if not slot.wait_until(lambda: slot.is_filled, deadline_in(timeout)):
            raise RpcTimeoutError(
                f"RPC ran for more than set timeout ({timeout * 1000:g} ms): to_here() on "
                f"{self._membership.me.name!r} is still waiting for the value to be made. Pass a larger `timeout`."
            )

    def fetch_async(self, handle: RRef[Any]) -> Any:
        slot = handle._slot
        if slot is None:
            return self._fetch_from_owner(handle, "rpc_async", UNSET_TIMEOUT)
        future: Future[Any] = Future()
        future._notifier.causes = (slot,)
        slot.when_filled(lambda: future._finish(slot.value, slot.error, self._executor, slot.marks))
        return future

    def type_of(self, handle: RRef[Any], timeout: float) -> Future[type]:
        return self._caller.start(self.owner_peer(handle), _type_of_value, (handle,), None, timeout)

    def backward(self, handle: RRef[Any], context_id: int, retain_graph: bool) -> None:
        if context_id != -1:
            if Handles.backward_hook is None:
                raise RpcError(f"Could not find autograd context with id: {context_id}. Use farcall.train.autograd.")
            Handles.backward_hook(handle, context_id, retain_graph)
            return
        if not handle.is_owner():
            raise RpcError("User RRefs require 'dist_autograd_ctx_id' to be specified. Pass the context's id.")
        value = handle.local_value()
        if not isinstance(value, torch.Tensor):
            raise RpcError(f"RRef should contain a tensor for .backward(), not a {type(value).__name__}.")
        torch.autograd.backward(value, retain_graph=retain_graph)


@internal
def _type_of_value(handle: RRef[Any]) -> type:
    return type(handle.local_value())
