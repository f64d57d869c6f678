"""Sends exceptions to other processes. Each of a chain has its own pickle, so one that fails does not lose the rest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from farcall.rpc.errors import RpcError

from . import failures
from .reducing import PickledCall


class ChainLink(NamedTuple):
    """One exception. The numbers are places in the chain, which begins with the one that was raised."""

    summary: str
    pickled: Any  # None if it cannot be pickled, or if it travels inside its group.
    member_of: tuple[int, int] | None  # That group, and its place there.
    cause: int | None
    context: int | None
    suppress_context: bool


def _members(error: BaseException) -> Sequence[BaseException]:
    is_group = issubclass(type(error), BaseExceptionGroup)
    return vars(BaseExceptionGroup)["exceptions"].__get__(error) if is_group else ()


def _portable(error: BaseException, can_pickle: Callable[[object], bool]) -> PickledCall:
    """Pickles as the exception. What cannot be pickled is replaced by its `repr`."""
    args, state = failures.take_apart(error)
    if failures.has_own_reducer(type(error)) and can_pickle(error):
        return PickledCall(failures.with_notes, error, state.get("__notes__", []))
    members = args[1] if issubclass(type(error), BaseExceptionGroup) else ()

    def safe(value: object) -> object:
        if members and id(value) == id(members):
            return [_portable(member, can_pickle) for member in members]
        return value if can_pickle(value) else _repr(value)

    safe_args = tuple(map(safe, args))
    return PickledCall(failures.put_together, type(error), safe_args, {name: safe(state[name]) for name in state})


def _repr(value: object) -> str:
    with failures.whatever_it_raises():
        return repr(value)
    return object.__repr__(value)


def pack(error: BaseException, dump: Callable[[object], Any], try_dump: Callable[[object], object]) -> list[ChainLink]:
    """`try_dump` raises where `dump` would, and its result is dropped."""

    def can_pickle(value: object) -> bool:
        with failures.whatever_it_raises():
            try_dump(value)
            return True
        return False

    chain: list[tuple[BaseException, tuple[int, int] | None]] = [(error, None)]
    places = {id(error): 0}
    links = []
    for place, (each, member_of) in enumerate(chain):
        cause, context, suppress = failures.links_of(each)
        members = [(member, (place, index)) for index, member in enumerate(_members(each))]
        for earlier, in_group in [*members, (cause, None), (context, None)]:
            if earlier is not None and id(earlier) not in places and len(chain) < failures.LONGEST_CHAIN:
                places[id(earlier)] = len(chain)
                chain.append((earlier, in_group))
        pickled = None
        if member_of is None:
            with failures.whatever_it_raises():
                pickled = dump(_portable(each, can_pickle))
        summary = failures.summary(each)
        links.append(ChainLink(summary, pickled, member_of, places.get(id(cause)), places.get(id(context)), suppress))
    return links


def unpack(links: Sequence[ChainLink], load: Callable[[Any], object], worker: str, name: str) -> BaseException:
    """`name` is that of the function which raised the exception."""
    chain: list[BaseException] = []
    for link in links:
        error: Any = None
        with failures.whatever_it_raises():
            if link.member_of is not None:
                group, index = link.member_of
                error = _members(chain[group])[index]
            elif link.pickled is not None:
                error = load(link.pickled)
        if not failures.is_exception(error):
            error = RpcError(f"{name} on {worker!r} raised an exception that cannot be rebuilt here. {link.summary}")
        chain.append(error)
    for error, link in zip(chain, links, strict=True):
        cause = None if link.cause is None else chain[link.cause]
        context = None if link.context is None else chain[link.context]
        failures.set_links(error, cause, context, link.suppress_context)
    return chain[0]
