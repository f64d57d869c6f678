"""Runs a request's function: decodes the arguments, calls it, and sees to its outcome, which may come later."""

from __future__ import annotations

import importlib
from collections.abc import AsyncIterator, Container, Coroutine, Iterator
from functools import partial
from pickle import loads
from time import monotonic
from types import BuiltinFunctionType, CoroutineType, FunctionType, MethodType
from typing import Any

import torch

from farcall.rpc.codec import failures, names, shared_globals
from farcall.rpc.codec.decoder import MEMOIZED, SELF_CONTAINED, Incoming, decoding_error
from farcall.rpc.errors import RpcCancelledError, RpcError, RpcTimeoutError
from farcall.rpc.protocol.frames import CARRIED, FETCH, METHOD, NAMED, PROMPT
from farcall.rpc.protocol.states import AWAITING, DEFERRED
from farcall.rpc.runtime import context, waits
from farcall.rpc.runtime.event_loop import EventLoop
from farcall.rpc.runtime.executor import Executor
from farcall.rpc.runtime.futures import Future
from farcall.rpc.runtime.runner import end_forked_child
from farcall.rref.proxy import not_a_method_error

from .packer import unpack_baggage
from .peer import Peer
from .replier import Replier
from .request import CANCELLED, WANTED, Request
from .status import Status

ASYNC_MARK = "_wrapped_async_rpc_function"  # torch's name, so that its decorator works too.


class _UnknownNameError(Exception):
    pass


class Invoker:
    def __init__(self, status: Status, replier: Replier, event_loop: EventLoop, executor: Executor) -> None:
        self._executor = executor
        self._status, self._replier, self._event_loop, self._place = status, replier, event_loop, replier.place

    def invoke(self, request: Request) -> None:
        slot = request.target
        if slot is not None and slot.error is not None:
            self._replier.fail(request, slot.error)
            return
        function, args, kwargs = names.MISSING, (), None
        bindings: shared_globals.Bindings | None = None
        try:
            if request.kind == NAMED:
                function = names.resolve(request.label)
            elif request.kind == METHOD:
                function = request.label[1:].decode()
            if function is names.MISSING or request.arrival or (request.data and request.data[-1] != SELF_CONTAINED):
                bindings = {}
                function, args, kwargs = self._open(request, function, bindings)
                if request.interest or monotonic() > request.deadline:  # That may have waited for an import.
                    self.turn_down(request)
                    return
            elif request.data:
                args, kwargs = loads(request.data, buffers=(*MEMOIZED, *request.parts) if request.parts else MEMOIZED)
                request.data, request.parts = b"", ()
        except _UnknownNameError as unknown:
            self._replier.raised(request, RpcError(*unknown.args))
            return
        except BaseException as cause:
            what = f"the call of {request.name} from {request.peer.name!r} {self._place}"
            name = self._replier.name  # The error gets no variable, or it and this frame would keep each other alive.
            self._replier.raised(request, failures.caused(decoding_error(cause, what, request.size, name), cause))
            return
        if request.times is not None:
            request.times.append(monotonic())
        token = shared_globals.of_call.set(bindings) if bindings else None
        try:
            if slot is not None:
                if slot.marks is not None:
                    slot.marks.follow(slot.value)
                if request.kind == FETCH:
                    self._replier.succeed(request, slot.value)
                    return
                function = _SPECIAL[function](slot.value) if function in _SPECIAL else getattr(slot.value, function)
                if not callable(function):
                    raise not_a_method_error(slot.value, request.name, function)
            result = function(*args, **kwargs) if kwargs else function(*args)
            del args, kwargs
            if bindings and request.creates is not None and issubclass(type(result), Iterator | AsyncIterator):
                request.creates.bindings = bindings
            if type(result) is CoroutineType:
                self._await(request, result)
            elif ASYNC_MARK in (function.__dict__ if type(function) is FunctionType else _attributes_of(function)):
                self._defer(request, result)
            elif self._status.is_forked_child:
                end_forked_child(None)
            else:
                self._replier.succeed(request, result)
        except BaseException as error:
            self._raised(request, error)
        finally:
            if token is not None:
                shared_globals.of_call.reset(token)

    def turn_down(self, request: Request) -> None:
        kind = RpcTimeoutError if monotonic() > request.deadline else RpcCancelledError
        text = f"RPC ran for more than set timeout, or was given up, before {request.name} began."
        self._replier.fail(request, kind(text))

    def _returned(self, request: Request, result: object) -> None:
        if self._status.is_forked_child:
            end_forked_child(None)
        self._replier.succeed(request, result)

    def _raised(self, request: Request, error: BaseException) -> None:
        if self._status.is_forked_child:
            end_forked_child(error)
        self._replier.raised(request, error)

    def _open(self, request: Request, function: Any, bindings: shared_globals.Bindings) -> tuple[Any, Any, Any]:
        """The function, or a method's name, and the arguments. The notebook globals that they use go in `bindings`."""
        kind, data, peer = request.kind, request.data, request.peer
        adopt = None
        if request.arrival is not None:
            request.baggage, adopt = unpack_baggage(request.arrival, peer)
            context.baggage.set(request.baggage)
        if kind == NAMED and function is names.MISSING:
            function = self._find_missing(peer, *names.parse(request.label), bindings)
        if not data:
            return function, (), None
        incoming = Incoming(peer.definitions, request.parts, request.handles, adopt, bindings)
        request.data, request.parts, request.handles = b"", (), ()
        body = incoming.decode(data)
        return body if kind == CARRIED else (function, *body)

    def _find_missing(
        self, peer: Peer, module: str, path: tuple[str, ...], version: int, bindings: shared_globals.Bindings
    ) -> Any:
        if module == names.MAIN:
            return peer.definitions.fetch(".".join(path), version, bindings)
        if not module:
            if (function := names.registered.get(path[0])) is None:
                raise _UnknownNameError(
                    f"No function is registered as {path[0]!r} {self._place}, which has {sorted(names.registered)}. "
                    "Call rpc.register there first."
                )
            return function
        with waits.blocked_on(f"the import of {module}"):
            imported = importlib.import_module(module)
        if (function := names.find(imported, path)) is names.MISSING:
            raise AttributeError(f"module {module!r} has no attribute {'.'.join(path)!r}")
        return function

    def _defer(self, request: Request, future: Any) -> None:
        if not isinstance(future, torch._C.Future):
            raise RpcError(
                "Functions decorated with @rpc.async_function must return a torch.futures.Future object, "
                f"but {request.name} {self._place} returned a {type(future)}. "
                "Return one, or remove @rpc.functions.async_execution."
            )
        turn = request.turn
        request.future = future._signal if isinstance(future, Future) else None
        request.move(DEFERRED)
        resolved = partial(self._resolved, request)
        if request.flags & PROMPT and isinstance(future, Future) and not future.done():
            # A callback would wait for a user thread, which this reply must not.
            future._listen(partial(self._executor.submit, self._executor.urgent, resolved, future))
        else:
            future.add_done_callback(resolved)
        if turn is not None:  # Only now, so that the result of a finished future is taken within the turn.
            turn.end()
        self.stop_if_unwanted(request)

    def _resolved(self, request: Request, future: Any) -> None:
        try:
            self._replier.succeed(request, future.wait())
        except BaseException as error:
            self._replier.raised(request, error)
            if type(error) is KeyboardInterrupt and waits.local.strand.is_interruptible:
                raise

    def _await(self, request: Request, coroutine: Coroutine[Any, Any, Any]) -> None:
        request.move(AWAITING)
        running = self._event_loop.run(coroutine, partial(self._returned, request), partial(self._raised, request))
        if request.state is AWAITING:
            request.running = running
        self.stop_if_unwanted(request)

    def stop_if_unwanted(self, request: Request) -> None:
        """For a request whose function has returned a future or a coroutine. Any other runs on."""
        if request.interest == CANCELLED and (running := request.running) is not None:
            running.cancel()
        elif request.interest != WANTED and request.state is DEFERRED and request.creates is None:
            self._replier.dismiss(request)  # Its future may never finish.


def _callable_of(value: Any) -> Any:
    """A class's `__call__` may be meant for its instances, and a function's would hide its `async_execution`."""
    return value if issubclass(type(value), type | FunctionType | MethodType) else value.__call__


def _batch_getter_of(value: Any) -> Any:
    """A proxy seems to have every method, so a `DataLoader` asks it for this one."""
    return getattr(value, "__getitems__", None) or (lambda keys: [value[key] for key in keys])


def _attribute_getter_of(value: Any) -> Any:
    """`proxy.__getattr__(name)` reads any field or property, whether or not the class defines that method."""
    return partial(getattr, value)


_SPECIAL = {"__call__": _callable_of, "__getitems__": _batch_getter_of, "__getattr__": _attribute_getter_of}


def _attributes_of(function: Any) -> Container[str]:
    """A mock or a proxy has every attribute, so only those that the callable really holds count."""
    if type(function) is BuiltinFunctionType:
        return ()
    try:
        attributes: Container[str] = object.__getattribute__(
            function.__func__ if type(function) is MethodType else function, "__dict__"
        )
    except Exception:
        return ()
    return attributes
