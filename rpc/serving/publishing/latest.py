"""`Latest`."""

from __future__ import annotations

import contextlib
from functools import partial
from typing import Any, Generic, TypeVar, overload

from farcall.rpc import hooks
from farcall.rpc.codec.parcels import Parcel
from farcall.rpc.codec.versions import definitions
from farcall.rpc.core import current
from farcall.rpc.errors import WorkerLostError
from farcall.rpc.generics import T
from farcall.rpc.options import Seconds
from farcall.rpc.runtime.futures import Future
from farcall.rpc.runtime.waits import check_may_wait
from farcall.rpc.serving.owned_state import StateHandle, call, check_in_job
from farcall.rpc.serving.steps import deadline_after, run_here, run_in_background, to_count

from .assembler import Found
from .filling import check_target
from .latest_state import LatestState
from .publisher import Publisher, allocate, encode
from .reading import WHAT, Reading
from .roles import PUBLISHER, Roles
from .shards import LocalShards, PublishedShards

M = TypeVar("M")


class Latest(StateHandle, Generic[T]):
    """The newest of the values that are published to it. It lives on the worker that made it, and can be sent."""

    def __init__(self, publishers: int = 1) -> None:
        """With several `publishers`, each version is a `state_dict` of which each of them has some shards."""
        self._publishers = to_count(publishers, "`publishers` is a number of workers from 1, not {!r}.", least=1)
        state = LatestState(self._publishers)
        self._id = state.id
        super().__init__(state)

    def __reduce__(self) -> tuple[Any, ...]:
        return *super().__reduce__(), {"_publishers": self._publishers, "_id": self._id}

    def publish(self, value: T, step: int | None = None) -> int:
        """Take a copy of the value, and return its version, which counts from 1. No reader holds this up.

        With a `step`, the value is this worker's shards of a `state_dict`. The version appears when all publishers
        have given that step. The last of them gets its number, and the others get 0 without waiting.
        """
        check_in_job(self._ref)
        if step is not None:
            return self._publish_shards(LocalShards(value), to_count(step, "`step` is a whole number, not {!r}."))
        if self._publishers > 1:
            raise TypeError(f"This Latest has {self._publishers} publishers, so each calls publish(shards, step=n).")
        if self._ref.is_owner():
            return int(self._ref._slot.value.publish(value))
        return int(self._ask("publish", value))

    def _ask(self, method: str, *args: object) -> Any:
        return call(self._ref, method, *args, timeout=-1).wait()

    def _publish_shards(self, shards: LocalShards, step: int) -> int:
        mark = definitions.mark
        others = Parcel.of(encode(shards.others))
        named = definitions.named_since(mark)
        publisher = hooks.state(Roles).holder(self._id, PUBLISHER, Publisher)
        me = current.agent().me
        publisher.keep_only(partial(self._ask, "make_room", me.uid))
        stored = allocate(shards.part_sizes())
        stored.definitions = named
        hooks.update_tensors(partial(shards.copy_to, stored))  # No distributed optimizer steps them meanwhile.
        with publisher.adding(stored) as contribution:
            version = self._ask("add_shards", step, PublishedShards(me.name, contribution, shards.tensors, others))
        with contextlib.suppress(WorkerLostError):  # The owner may leave as soon as it has the last version.
            publisher.keep_only(partial(self._ask, "needed_tokens", me.uid))
        return int(version)

    def version(self) -> int:
        """The number of the newest version, or 0. No data moves."""
        return int(self._ask("version"))

    @overload
    def get(self, newer_than: int = 0, timeout: Seconds | None = None, *, into: None = None) -> tuple[int, T]: ...
    @overload
    def get(self, newer_than: int = 0, timeout: Seconds | None = None, *, into: M) -> tuple[int, M]: ...
    def get(self, newer_than: int = 0, timeout: Seconds | None = None, *, into: object = None) -> Found:
        """The newest version and its value, which is the reader's own, once that version is above `newer_than`.

        A `timeout` of None is no limit, and 0 does not wait. When it passes, `RpcTimeoutError` is raised.
        With `into`, the tensors of that module or dict are filled in place, and it is returned as the value.
        """
        check_may_wait(WHAT)
        return run_here(self._reading(newer_than, timeout, into).steps())

    @overload
    def get_async(
        self, newer_than: int = 0, timeout: Seconds | None = None, *, into: None = None
    ) -> Future[tuple[int, T]]: ...
    @overload
    def get_async(self, newer_than: int = 0, timeout: Seconds | None = None, *, into: M) -> Future[tuple[int, M]]: ...
    def get_async(self, newer_than: int = 0, timeout: Seconds | None = None, *, into: object = None) -> Future[Found]:
        """Like `get`, but returns a future. Another thread fills `into`, so leave that alone until it is done."""
        reading = self._reading(newer_than, timeout, into)
        return run_in_background(WHAT, reading.steps(), may_give_up=reading.may_give_up)

    def _reading(self, newer_than: int, timeout: Seconds | None, into: object) -> Reading:
        deadline = deadline_after(timeout)
        complaint = "`newer_than` is a version, not {0.__class__}. Pass seconds as `timeout=`, and a target as `into=`."
        newer_than = max(to_count(newer_than, complaint), 0)
        if into is not None:
            check_target(into)
        return Reading(self._ref, newer_than, deadline, into, self._publishers)
