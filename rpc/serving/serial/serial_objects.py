"""`@serial`: an object's methods run one at a time, and a copy of it is taken between two of them.

Each object has a `FifoLock`. A call through a reference waits for it without a thread; see `sequencer.py`. A direct
call waits on its caller's thread.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Coroutine
from functools import partial, wraps
from time import monotonic
from types import FunctionType
from typing import Any, TypeVar, overload

from farcall.backends.interrupts import Allowed, Deferred
from farcall.rpc.codec import encoder
from farcall.rpc.codec.cached import Cached
from farcall.rpc.core import current
from farcall.rpc.core.values.slot import ADMITTER
from farcall.rpc.errors import RpcError
from farcall.rpc.protocol.states import LET_PAST
from farcall.rpc.runtime import activities, fifo_lock
from farcall.rpc.runtime.fifo_lock import FifoLock, LockTicket
from farcall.rpc.runtime.futures import Future
from farcall.rpc.runtime.waits import this_thread

from . import own_threads
from .cycles import CycleBreaker
from .sequencer import CallSequencer
from .serial_state import REPORTS_END, forget_when_freed, lock_of

C = TypeVar("C", bound=type)
_ON_OWN_THREAD = "_farcall_own_thread"
_SPECIAL_ON_OWN_THREAD = [
    f"__{name}__" for name in "call init setstate len getitem setitem delitem contains iter next enter exit".split()
]
_STEP = "a step of a stream"
_WRAPPED = "_farcall_exclusive"
REBATCH = "_farcall_rebatch"  # Of a batched function: makes it again, with a wrapper around the running of a batch.


class _DirectTicket(LockTicket):
    """A ticket for code that is running already, and waits for it."""

    def __init__(self, lock: FifoLock, name: str, is_copy: bool = False) -> None:
        self.granted: Future[None] = Future()
        finish = partial(self.granted._finish, None, pool=None)
        super().__init__(lock, name, is_copy, begin=partial(finish, None), refuse=finish)

    def queue_up(self) -> bool:
        """Returns whether it was granted at once."""
        if self.lock.enter(self):
            return True
        self.granted._notifier.causes = (self,)
        agent = current.agent_or_none()
        if agent is not None:
            agent.extensions.get(CycleBreaker).watch(self)
        return False

    def take(self) -> None:
        thread = this_thread()
        if not self.queue_up():
            if thread.runs_event_loop:
                raise RpcError(
                    f"{self.name} would block the event loop while it waits for its turn on a @rpc.serial object. "
                    "In an `async def`, write `await ref.rpc_async().method()`, or `await ref` on another worker."
                )
            if not thread.may_wait():
                raise RpcError(
                    f"{self.name} cannot wait for its turn on a @rpc.serial object here: a __del__ method or a signal "
                    "handler has interrupted farcall's own work. Use ref.rpc_async() there, and do not wait for it."
                )
            self.granted.wait()
        self.user = activities.OnThread(thread, monotonic())


def _has_own_thread(instance: object) -> bool:
    return getattr(type(instance), _ON_OWN_THREAD, False)


def is_serial(value: object) -> bool:
    return hasattr(type(value), ADMITTER)


def when_granted(value: object, then: Callable[[LockTicket | None], object]) -> None:
    """Queue for the value's lock, if it has one. `then` is quick, and must get the ticket to `run_with_ticket`."""
    if not is_serial(value):
        then(None)
        return
    ticket = _DirectTicket(lock_of(value), _STEP)
    ticket.queue_up()
    ticket.granted._listen(partial(then, ticket))


def run_with_ticket(value: object, ticket: LockTicket | None, step: Callable[[], Any]) -> Any:
    """Run the step as a method of the value would run."""
    if not isinstance(ticket, _DirectTicket):
        return step()
    token = fifo_lock.held.set((ticket,))
    try:
        ticket.granted.value()  # This raises if the ticket was refused.
        ticket.user = activities.OnThread(this_thread(), monotonic())
        return _run_alone(value, _STEP, step)
    finally:
        fifo_lock.held.reset(token)
        ticket.end()


async def await_with_ticket(value: object, step: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
    if not is_serial(value):
        return await step()
    return await _await_alone(value, _STEP, step)


def _run_alone(instance: object, name: str, method: Callable[[], Any]) -> Any:
    if _has_own_thread(instance):
        method = partial(own_threads.thread_of(instance).run, method)
    lock = lock_of(instance)
    if lock.is_entered():
        return method()
    with Deferred():
        ticket = _DirectTicket(lock, name)
        token = fifo_lock.held.set((*fifo_lock.held.get(), ticket))
        try:
            ticket.take()
            with Allowed():
                return method()
        finally:
            fifo_lock.held.reset(token)
            ticket.end()


async def _await_alone(instance: object, name: str, method: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
    if _has_own_thread(instance):
        method = partial(own_threads.thread_of(instance).run_async, method)
    lock = lock_of(instance)
    if lock.is_entered():
        return await method()
    ticket = _DirectTicket(lock, name)
    held = fifo_lock.held.get()
    enclosing = activities.enclosing.get()
    try:
        fifo_lock.held.set((*held, ticket))
        if not ticket.queue_up():
            await ticket.granted
        activity = activities.InTask()
        activity.begin()
        ticket.user = activity
        return await method()
    finally:
        ticket.end()
        fifo_lock.held.set(held)
        activities.enclosing.set(enclosing)


def _reduce_on_own_thread(instance: object, reduce: Callable[[], Any]) -> Any:
    """A copy that was let past a method is made here, since the object's thread is waiting for it."""
    lock = lock_of(instance)
    if any(ticket.lock is lock and ticket.state == LET_PAST for ticket in fifo_lock.held.get()):
        return reduce()
    return own_threads.thread_of(instance).run(reduce)


def _reduce_between_methods(instance: object, reduce: Callable[[], Any]) -> Any:
    """The state is pickled after this returns, so the ticket is held until the message is complete."""
    if _has_own_thread(instance) and type(instance).__getstate__ is not object.__getstate__:
        reduce = partial(_reduce_on_own_thread, instance, reduce)
    message = encoder.this_thread.encoder
    if message is None or lock_of(instance).is_entered():
        return reduce()
    with Deferred():
        ticket = _DirectTicket(lock_of(instance), f"a copy of {type(instance).__qualname__}", is_copy=True)
        held = fifo_lock.held.get()
        # These go in front, so that a message with several objects releases the last one first.
        message.releases[:0] = [ticket.end, partial(fifo_lock.held.set, held)]
        fifo_lock.held.set((*held, ticket))
        ticket.take()
    return reduce()


def _destruct(instance: object, destructor: Callable[[], object] | None) -> None:
    if destructor is None:
        forget_when_freed(instance)
        return
    if hasattr(destructor, REPORTS_END):  # It is that of a @serial base class, which does all that follows.
        destructor()
        return

    def destruct_and_forget() -> None:
        try:
            destructor()
        finally:
            forget_when_freed(instance)

    if _has_own_thread(instance):
        own_threads.finalize(instance, destruct_and_forget)
    else:
        destruct_and_forget()


# A local class is pickled by value, and these wrappers with it. So they do no more than call the functions above.


def _exclusive(method: Callable[..., Any]) -> Callable[..., Any]:
    rebatch = getattr(method, REBATCH, None)
    if rebatch is not None:
        batched: Callable[..., Any] = rebatch(_exclusive)  # A partial batch runs later, and needs the lock then.
        return batched

    @wraps(method)
    def exclusive(self: object, /, *args: Any, **kwargs: Any) -> Any:
        return _run_alone(self, method.__qualname__, partial(method, self, *args, **kwargs))

    @wraps(method)
    async def exclusive_async(self: object, /, *args: Any, **kwargs: Any) -> Any:
        return await _await_alone(self, method.__qualname__, partial(method, self, *args, **kwargs))

    if type(method) is Cached:
        vars(exclusive).update({name: getattr(method, name) for name in ("cache_info", "cache_clear")})
    wrapper = exclusive_async if inspect.iscoroutinefunction(method) else exclusive
    vars(wrapper)[_WRAPPED] = True
    return wrapper


def _destructor_for(cls: Any) -> Callable[[Any], None]:
    own = vars(cls).get("__del__")

    def __del__(self: Any) -> None:
        _destruct(self, getattr(super(cls, self), "__del__", None) if own is None else own.__get__(self))

    vars(__del__)[REPORTS_END] = True
    return __del__


def _reducer_for(cls: Any) -> Callable[[Any, int], Any]:
    own = vars(cls).get("__reduce_ex__")

    def __reduce_ex__(self: Any, protocol: int) -> Any:
        reduce = super(cls, self).__reduce_ex__ if own is None else own.__get__(self)
        return _reduce_between_methods(self, partial(reduce, protocol))

    return __reduce_ex__


def called_in_order(cls: C) -> C:
    """Have calls through references start one at a time and in order. Direct calls are left alone."""
    setattr(cls, ADMITTER, CallSequencer)
    return cls


def _members_to_wrap(cls: type, own_thread: bool) -> dict[str, Any]:
    """With a thread of its own, that includes what the class inherits, and the special methods."""
    bases = reversed(cls.__mro__) if own_thread else [cls]
    special = _SPECIAL_ON_OWN_THREAD if own_thread else ("__call__",)
    members = {name: member for base in bases for name, member in vars(base).items()}
    return {
        name: member
        for name, member in members.items()
        if isinstance(member, FunctionType | Cached) and (name in special or not name.startswith("__"))
        if name in vars(cls) or _WRAPPED not in vars(member)
    }


@overload
def serial(cls: C, *, own_thread: bool = False) -> C: ...
@overload
def serial(*, own_thread: bool = False) -> Callable[[C], C]: ...
def serial(cls: Any = ..., *, own_thread: bool = False) -> Any:
    """Make a class's methods run one at a time for each instance, so that it needs no lock.

    With `own_thread`, each instance has a thread for its constructor, its methods and its destructor.

    It covers the methods that the class defines, less the special ones other than `__call__`, and every call through a
    reference. A subclass that adds methods needs `@serial` again. An `async_execution` or batched method keeps the
    object only until it returns.
    """
    if cls is ...:
        return partial(serial, own_thread=own_thread)
    if not isinstance(cls, type):
        raise TypeError(f"@rpc.serial goes on a class, not on {cls!r}.")
    own_thread = own_thread or hasattr(cls, _ON_OWN_THREAD)
    added: dict[str, object] = {name: _exclusive(each) for name, each in _members_to_wrap(cls, own_thread).items()}
    added["__reduce_ex__"] = _reducer_for(cls)
    if own_thread:
        added[_ON_OWN_THREAD] = True
    if own_thread or not cls.__weakrefoffset__:
        added["__del__"] = _destructor_for(cls)
    for name, member in added.items():
        setattr(cls, name, member)
    return called_in_order(cls)
