"""Runs a request's function: decodes the arguments, calls it, and sees to its outcome, which may come later."""

from __future__ import annotations

import importlib
from collections.abc import AsyncIterator, Callable, Container, Coroutine, Iterator
from functools import partial
from pickle import loads
from time import monotonic
from types import BuiltinFunctionType, CoroutineType, FunctionType, MethodType
from typing import Any, Final

import torch

from farcall.backends import interrupts
from farcall.backends.interrupts import CriticalSection, Deferred
from farcall.rpc.codec import names, shared_globals
from farcall.rpc.codec.decoder import MEMOIZED, SELF_CONTAINED, Incoming, decoding_error
from farcall.rpc.codec.shared_globals import Bindings
from farcall.rpc.core.status import Status
from farcall.rpc.core.values.slot import Slot
from farcall.rpc.errors import RpcCancelledError, RpcError, RpcTimeoutError
from farcall.rpc.protocol import frames
from farcall.rpc.protocol.states import ANSWERED, AWAITING, DEFERRED
from farcall.rpc.runtime import context, waits
from farcall.rpc.runtime.event_loop import EventLoop
from farcall.rpc.runtime.executor import Executor
from farcall.rpc.runtime.exits import end_forked_child
from farcall.rpc.runtime.futures import Future
from farcall.rpc.runtime.waits import state_lock
from farcall.rref.proxy import not_a_method_error

from .packer import unpack_baggage
from .replier import Replier
from .request import CANCELLED, WANTED, Request

ASYNC_MARK: Final = "_wrapped_async_rpc_function"  # torch's name, so that its decorator works too.


class _UnknownNameError(Exception):
    pass


class _Invocation:
    """A decoded request."""

    def __init__(self) -> None:
        self.function: Any = names.MISSING  # For a method, its name.
        self.args: Any = ()
        self.kwargs: Any = None
        self.bindings: Bindings | None = None  # The notebook globals that the function and its arguments use.


class Invoker:
    def __init__(self, status: Status, replier: Replier, event_loop: EventLoop, executor: Executor) -> None:
        self._status = status
        self._replier = replier
        self._event_loop = event_loop
        self._executor = executor
        self._place = replier.place

    def invoke(self, request: Request) -> None:
        """The request is answered in the end, whatever user code raises."""
        slot = request.target
        if slot is not None and slot.error is not None:
            self._replier.fail(request, slot.error)
            return
        try:
            invocation = self._decode(request)
        except _UnknownNameError as unknown:
            self._replier.raised(request, RpcError(*unknown.args))
            return
        except BaseException as cause:
            self._fail_to_decode(request, cause)
            return
        # Decoding may have waited, for an import or for a definition.
        if invocation.bindings is not None and (request.interest != WANTED or monotonic() > request.deadline):
            self.turn_down(request)
            return
        request.note_time()
        token = shared_globals.of_call.set(invocation.bindings) if invocation.bindings else None
        invocation.bindings = None  # Only the context holds them, so that the reply can let them go.
        try:
            self._call(request, slot, invocation)
        except BaseException as error:
            self._raised(request, error)
        finally:
            if token is not None:
                shared_globals.of_call.reset(token)

    def turn_down(self, request: Request) -> None:
        text = f"RPC ran for more than set timeout, or was given up, before {request.name} began."
        self._replier.fail(
            request, RpcTimeoutError(text) if monotonic() > request.deadline else RpcCancelledError(text)
        )

    # Decoding.

    def _decode(self, request: Request) -> _Invocation:
        invocation = _Invocation()
        if request.kind == frames.NAMED:
            invocation.function = names.resolve(request.label)
        elif request.kind == frames.METHOD:
            invocation.function = request.label[1:].decode()
        data = request.data
        parts = request.parts
        # The request must not keep the arguments alive.
        request.data = b""
        request.parts = ()
        is_simple = request.packed_baggage is None and not request.methods and (not data or data[-1] == SELF_CONTAINED)
        if is_simple and (invocation.function is not names.MISSING or request.kind == frames.FETCH):
            if data:
                invocation.args, invocation.kwargs = loads(data, buffers=(*MEMOIZED, *parts) if parts else MEMOIZED)
            return invocation

        invocation.bindings = {}
        incoming = Incoming(request.peer.definitions, parts, request.handles, None, invocation.bindings)
        request.handles = ()
        if request.packed_baggage is not None:
            request.baggage, incoming.adopt = unpack_baggage(request.packed_baggage, request.peer)
            context.baggage.set(request.baggage)
        for name, version in request.methods:
            request.peer.definitions.fetch(name, version, invocation.bindings)
        if request.kind == frames.CARRIED or request.kind == frames.CARRIED_METHOD:
            invocation.function, invocation.args, invocation.kwargs = incoming.decode(data)
            return invocation
        if request.kind == frames.NAMED and invocation.function is names.MISSING:
            invocation.function = self._find_missing(request, invocation.bindings)
        if data:
            invocation.args, invocation.kwargs = incoming.decode(data)
        return invocation

    def _find_missing(self, request: Request, bindings: Bindings) -> Any:
        """A function that is not among the imported modules."""
        name = names.parse(request.label)
        if name.module == names.MAIN:
            return request.peer.definitions.fetch(".".join(name.path), name.version, bindings)
        if not name.module:
            if name.path[0] not in names.registered:
                raise _UnknownNameError(
                    f"No function is registered as {name.path[0]!r} {self._place}, which has "
                    f"{sorted(names.registered)}. Call rpc.register there first."
                )
            return names.registered[name.path[0]]
        with waits.blocked_on(f"the import of {name.module}"):
            module = importlib.import_module(name.module)
        function = names.find(module, name.path)
        if function is names.MISSING:
            raise AttributeError(f"module {name.module!r} has no attribute {'.'.join(name.path)!r}")
        return function

    def _fail_to_decode(self, request: Request, cause: BaseException) -> None:
        what = f"the call of {request.name} from {request.peer.name!r} {self._place}"
        error = decoding_error(cause, what, request.size, self._replier.name)
        error.__cause__ = cause
        self._replier.raised(request, error)

    # Calling.

    def _call(self, request: Request, slot: Slot | None, invocation: _Invocation) -> None:
        function = invocation.function
        if slot is not None:
            if slot.marks is not None:
                slot.marks.follow(slot.value)
            if request.kind == frames.FETCH:
                self._replier.succeed(request, slot.value)
                return
            if request.kind == frames.CARRIED_METHOD:
                invocation.args = (slot.value, *invocation.args)
            else:
                function = _method_of(slot.value, function)
        if invocation.kwargs:
            result = function(*invocation.args, **invocation.kwargs)
        else:
            result = function(*invocation.args)
        # The arguments are freed before the reply leaves, so that the caller can count on their memory.
        invocation.args = ()
        invocation.kwargs = None
        if request.creates is not None:
            bindings = shared_globals.of_call.get()
            if bindings and issubclass(type(result), Iterator | AsyncIterator):
                request.creates.bindings = bindings
        if type(result) is CoroutineType:
            self._await(request, result)
        elif ASYNC_MARK in _attributes_of(function):
            self._defer(request, result)
        else:
            self._returned(request, result)

    def _returned(self, request: Request, result: object) -> None:
        if self._status.is_forked_child:
            end_forked_child(None)
        self._replier.succeed(request, result)

    def _raised(self, request: Request, error: BaseException) -> None:
        if self._status.is_forked_child:
            end_forked_child(error)
        self._replier.raised(request, error)

    # Outcomes that come later.

    def _defer(self, request: Request, future: Any) -> None:
        if not isinstance(future, torch.Future):
            raise RpcError(
                "Functions decorated with @rpc.async_function must return a torch.futures.Future object, "
                f"but {request.name} {self._place} returned a {type(future)}. "
                "Return one, or remove @rpc.functions.async_execution."
            )
        ticket = request.lock_ticket
        request.future = future._notifier if isinstance(future, Future) else None
        request.move(DEFERRED)
        stop_deferring = self._answer_when_done(request, future)
        with CriticalSection(state_lock):
            is_open = request.state != ANSWERED
            if is_open:
                request.stop_deferring = stop_deferring
        if not is_open:
            stop_deferring()
        if ticket is not None:  # Only now, so that the result of a finished future is copied under the object's lock.
            ticket.end()
        self.stop_if_unwanted(request)

    def _answer_when_done(self, request: Request, future: Any) -> Callable[[], object]:
        """Returns a function that makes the future let go of the request."""
        waiting = [request]
        if isinstance(future, Future) and future.done():
            self._resolved(waiting, future)
            return waiting.clear
        resolved = partial(self._resolved, waiting)
        if not isinstance(future, Future):
            future.add_done_callback(resolved)  # torch has no way to remove it.
            return waiting.clear
        if request.flags & frames.PROMPT:
            # A callback would wait for a user thread, which this reply must not.
            listener = partial(self._executor.submit, self._executor.urgent, resolved, future)
            future._listen(listener)
            return partial(future._stop_listening, listener)
        future._add_own_callback(resolved)
        return partial(future._remove_own_callback, resolved)

    def _resolved(self, waiting: list[Request], future: Any) -> None:
        """This may run on the program's own thread, which has finished the future."""
        for request in waiting.copy():
            with Deferred():
                try:
                    self._replier.succeed(request, future.wait())
                except BaseException as error:
                    interrupts.pass_on(error)
                    self._replier.raised(request, error)

    def _await(self, request: Request, coroutine: Coroutine[Any, Any, Any]) -> None:
        request.move(AWAITING)
        running = self._event_loop.run(coroutine, partial(self._returned, request), partial(self._raised, request))
        if request.state == AWAITING:
            request.running = running
        self.stop_if_unwanted(request)

    def stop_if_unwanted(self, request: Request) -> None:
        """For a request whose function has returned a future or a coroutine. Any other runs on."""
        running = request.running
        if request.interest == CANCELLED and running is not None:
            running.stop()
        elif request.interest != WANTED and request.state == DEFERRED:  # Its future may never finish.
            self._replier.dismiss(request)


def _method_of(value: Any, name: str) -> Any:
    if name == "__getattr__":  # It reads any field or property, whether or not the class defines that method.
        return partial(getattr, value)
    if name == "__getitems__":  # A proxy seems to have every method, so a `DataLoader` asks it for this one.
        return getattr(value, name, None) or partial(_items_of, value)
    # A class's `__call__` may be meant for its instances, and a function's would hide its `async_execution`.
    if name == "__call__" and issubclass(type(value), type | FunctionType | MethodType):
        return value
    method = getattr(value, name)
    if not callable(method):
        raise not_a_method_error(value, name, method)
    return method


def _items_of(value: Any, keys: Any) -> list[Any]:
    return [value[key] for key in keys]


def _attributes_of(function: Any) -> Container[str]:
    """A mock or a proxy has every attribute, so only those that the callable really holds count."""
    if type(function) is MethodType:
        function = function.__func__
    if type(function) is BuiltinFunctionType:
        return ()
    try:
        attributes: Container[str] = object.__getattribute__(function, "__dict__")
    except Exception:
        return ()
    return attributes
