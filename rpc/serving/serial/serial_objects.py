"""`@serial`: an object's methods run one at a time, and a copy of it is taken between two of them.

A call through a reference waits for its turn without a thread; see `turnstile`. A direct call waits on its own thread.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import pickle
from collections.abc import Callable, Coroutine
from time import monotonic
from types import FunctionType
from typing import Any, TypeVar, overload

from farcall.rpc import hooks
from farcall.rpc.codec import encoder
from farcall.rpc.codec.cached import Cached
from farcall.rpc.core import current
from farcall.rpc.core.values.slot import ADMITTER
from farcall.rpc.errors import RpcError
from farcall.rpc.protocol.notes import Notify
from farcall.rpc.protocol.states import LET_PAST
from farcall.rpc.runtime import activities, fifo_lock
from farcall.rpc.runtime.fifo_lock import FifoLock, LockTicket
from farcall.rpc.runtime.futures import Future
from farcall.rpc.runtime.waits import this_thread

from . import own_threads
from .cycles import CycleBreaker, Search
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


def _new_cycle_breaker() -> CycleBreaker:
    agent = current.agent()
    control_plane, me = agent.control_plane, agent.me

    def pass_on(uid: int, search: Search, call_ids: list[int]) -> None:
        control_plane.post(uid, Notify(pickle.dumps((_resume_search, (search, me.uid, call_ids)))))

    return CycleBreaker(me, agent.membership.live, agent.timer, pass_on)


def _resume_search(search: Search, caller: int, call_ids: list[int]) -> None:
    if (agent := current.agent_or_none()) is not None:
        agent.extensions.get(_new_cycle_breaker).resume(search, caller, call_ids)


def _new_turnstile() -> CallSequencer:
    agent = current.agent()
    turnstile = CallSequencer(agent.callee.enqueue, agent.replier.fail, hooks.state(_new_cycle_breaker).watch)
    agent.callee.on_withdrawal.append(turnstile.review)
    return turnstile


class _DirectTurn(LockTicket):
    """A turn for code that is running already, and waits for it."""

    def __init__(self, at: FifoLock, name: str, is_copy: bool = False) -> None:
        self.granted: Future[None] = Future()
        finish = functools.partial(self.granted._finish, None)
        super().__init__(at, name, is_copy, lambda: finish(None, None), lambda error: finish(error, None))

    def queue_up(self) -> bool:
        """Returns whether the turn came at once."""
        if self.lock.enter(self):
            return True
        self.granted._notifier.causes = (self,)
        if (agent := current.agent_or_none()) is not None:
            agent.extensions.get(_new_cycle_breaker).watch(self)
        return False

    def take(self) -> None:
        strand = this_thread()
        if not self.queue_up():
            if strand.runs_event_loop:
                raise RpcError(
                    f"{self.name} would block the event loop while it waits for its turn on a @rpc.serial object. "
                    "In an `async def`, write `await ref.rpc_async().method()`, or `await ref` on another worker."
                )
            if not strand.may_wait():
                raise RpcError(
                    f"{self.name} cannot wait for its turn on a @rpc.serial object here: a __del__ method or a signal "
                    "handler has interrupted farcall's own work. Use ref.rpc_async() there, and do not wait for it."
                )
            self.granted.wait()
        self.user = activities.OnThread(strand, monotonic())


def _has_own_thread(instance: object) -> bool:
    return getattr(type(instance), _ON_OWN_THREAD, False)


def _on_own_thread(method: Callable[..., Any], instance: object, /, *args: Any, **kwargs: Any) -> Any:
    return own_threads.run(instance, functools.partial(method, instance, *args, **kwargs))


async def _await_on_own_thread(method: Callable[..., Any], instance: object, /, *args: Any, **kwargs: Any) -> Any:
    return await own_threads.thread_of(instance).run_async(functools.partial(method, instance, *args, **kwargs))


def when_turn_comes(value: object, then: Callable[[LockTicket | None], object]) -> None:
    """`then` is quick, is called once, and must see to it that `in_turn` is."""
    if not hasattr(type(value), ADMITTER):
        then(None)
        return
    uncalled = [turn := _DirectTurn(lock_of(value), _STEP)]
    turn.queue_up()

    def once() -> None:
        with contextlib.suppress(IndexError):
            then(uncalled.pop())

    turn.granted._listen(once)


def in_turn(value: object, turn: LockTicket | None, step: Callable[[], Any]) -> Any:
    """Run it as a method of the value would run."""
    if not isinstance(turn, _DirectTurn):
        return step()
    token = fifo_lock.held.set((turn,))
    try:
        turn.granted.value()
        turn.user = activities.OnThread(this_thread(), monotonic())
        return _run_alone(value, _named(step), (), {})
    finally:
        fifo_lock.held.reset(token)
        turn.end()


async def in_turn_async(value: object, step: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
    return await (_await_alone(value, _named(step), (), {}) if hasattr(type(value), ADMITTER) else step())


def _named(step: Callable[[], Any]) -> Callable[[object], Any]:
    def method(_: object) -> Any:
        return step()

    method.__qualname__ = _STEP
    return method


def _run_alone(instance: object, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = method.__qualname__
    if _has_own_thread(instance):
        method = functools.partial(_on_own_thread, method)
    if (at := lock_of(instance)).is_entered():
        return method(instance, *args, **kwargs)
    turn = _DirectTurn(at, name)
    outer = fifo_lock.held.get()
    try:
        try:
            fifo_lock.held.set((*outer, turn))
            turn.take()
            result = method(instance, *args, **kwargs)
        finally:
            fifo_lock.held.set(outer)
        turn.end()
    except BaseException:  # Unlike a `finally`, this also sees a Ctrl-C that strikes in the first `end`.
        turn.end()
        raise
    return result


async def _await_alone(
    instance: object, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    name = method.__qualname__
    if _has_own_thread(instance):
        method = functools.partial(_await_on_own_thread, method)
    if (at := lock_of(instance)).is_entered():
        return await method(instance, *args, **kwargs)
    turn, task = _DirectTurn(at, name), activities.InTask()
    held, enclosing = fifo_lock.held.get(), activities.enclosing.get()
    try:
        fifo_lock.held.set((*held, turn))
        if not turn.queue_up():
            await turn.granted
        task.begin()
        turn.user = task
        activities.enclosing.set((*enclosing, task))
        return await method(instance, *args, **kwargs)
    finally:
        turn.end()
        fifo_lock.held.set(held)
        activities.enclosing.set(enclosing)


def _reduce_on_own_thread(instance: object, reduce: Callable[[], Any]) -> Any:
    """Unless the copy was let past a method, for then that thread is waiting for it."""
    is_let_past = any(turn.lock is lock_of(instance) and turn.state is LET_PAST for turn in fifo_lock.held.get())
    return reduce() if is_let_past else own_threads.run(instance, reduce)


def _reduce_between_methods(instance: object, reduce: Callable[[], Any]) -> Any:
    """The state is pickled after this returns, so the turn lasts until the message is complete."""
    if _has_own_thread(instance) and type(instance).__getstate__ is not object.__getstate__:
        reduce = functools.partial(_reduce_on_own_thread, instance, reduce)
    if (message := encoder.this_thread.encoder) is None or (at := lock_of(instance)).is_entered():
        return reduce()
    turn = _DirectTurn(at, f"a copy of {type(instance).__qualname__}", is_copy=True)
    outer = fifo_lock.held.get()
    message.releases[:0] = turn.end, functools.partial(fifo_lock.held.set, outer)
    fifo_lock.held.set((*outer, turn))
    turn.take()
    return reduce()


def _destruct(instance: object, destructor: Callable[[], object] | None) -> None:
    if destructor is None:
        forget_when_freed(instance)
        return
    if hasattr(destructor, REPORTS_END):  # That of a base class, which sees to everything.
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


# A local class goes by value, and these wrappers with it, so they do no more than call the functions above.


def _exclusive(method: Callable[..., Any]) -> Callable[..., Any]:
    if (rebatch := getattr(method, REBATCH, None)) is not None:
        batched: Callable[..., Any] = rebatch(_exclusive)  # A partial batch is run by a timer, which needs a turn too.
        return batched

    @functools.wraps(method)
    def exclusive(self: object, /, *args: Any, **kwargs: Any) -> Any:
        return _run_alone(self, method, args, kwargs)

    @functools.wraps(method)
    async def exclusive_async(self: object, /, *args: Any, **kwargs: Any) -> Any:
        return await _await_alone(self, method, args, kwargs)

    if type(method) is Cached:
        vars(exclusive).update({name: getattr(method, name) for name in ("cache_info", "cache_clear")})
    vars(wrapper := exclusive_async if inspect.iscoroutinefunction(method) else exclusive)[_WRAPPED] = True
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
        return _reduce_between_methods(self, functools.partial(reduce, protocol))

    return __reduce_ex__


def called_in_order(cls: C) -> C:
    """Have calls through references start one at a time and in order. Direct calls are left alone."""
    setattr(cls, ADMITTER, _new_turnstile)
    return cls


def _members_to_wrap(cls: type, own_thread: bool) -> dict[str, Any]:
    """On its own thread that must include what the class inherits, and what sets an instance up."""
    bases = reversed(cls.__mro__) if own_thread else [cls]
    special = _SPECIAL_ON_OWN_THREAD if own_thread else ("__call__",)
    return {
        name: member
        for name, member in {name: each for base in bases for name, each in vars(base).items()}.items()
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
    """
    if cls is ...:
        return functools.partial(serial, own_thread=own_thread)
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
