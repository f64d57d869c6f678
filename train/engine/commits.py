"""The trainer's side of a change that all owners make, or none. `participant` is the owners' side.

First every owner is asked to get ready. If all are, the change is decided, and each is told to make it.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

from farcall import rpc
from farcall.rpc import hooks

from . import participant, timing
from .blocks import OutsideContexts
from .incarnations import own_incarnation, try_notify
from .shard import Shard, shard_or_proxy
from .stepping import Stepping

_counts = itertools.count()


class TwoPhaseChange:
    """`plan` names a method of `Shard`, and `arguments` has its arguments for each owner."""

    def __init__(
        self, shards: dict[str, rpc.RRef[Shard]], plan: str, arguments: dict[str, tuple[Any, ...]], verb: str = "step"
    ) -> None:
        self._shards = shards
        self._plan = plan
        self._arguments = arguments
        self._verb = verb
        self._id = (hooks.state(own_incarnation), next(_counts))  # `state` saves looking it up for each step.
        self._is_decided = False
        self._calls: dict[str, rpc.Future[Any]] = {}
        self._results: dict[str, Any] = {}
        self._errors: dict[str, Exception] = {}

    def make(self) -> dict[str, Any]:
        """Each owner's result. An error says which owners have made the change."""
        try:
            with OutsideContexts():
                if len(self._shards) == 1:
                    self._make_alone()
                else:
                    self._make_together()
            if self._errors:
                raise next(iter(self._errors.values()))
        except BaseException as error:
            self._report_in(error)
            self._errors.clear()  # Otherwise the exception and this frame would keep each other alive.
            raise
        return self._results

    def _make_alone(self) -> None:
        [(owner, shard)] = self._shards.items()
        target = shard_or_proxy(shard)
        self._is_decided = True
        self._record(owner, partial(target.change_alone, self._plan, self._arguments[owner]))

    def _make_together(self) -> None:
        try:
            self._prepare()
            self._is_decided = True
            self._commit()
        except BaseException:
            with hooks.Deferred():
                if self._is_decided:
                    self._finish_interrupted()
                else:
                    for owner in self._shards:
                        try_notify(owner, participant.call_off, self._id)
            raise

    def _prepare(self) -> None:
        owners = list(self._shards)
        remote = [owner for owner, shard in self._shards.items() if not shard.is_owner()]
        waiting = []
        for owner, shard in self._shards.items():
            arguments = (self._id, owners, self._plan, self._arguments[owner])
            if shard.is_owner() or len(remote) == 1:
                shard_or_proxy(shard).prepare(*arguments)
            else:
                waiting.append(shard.rpc_async().prepare(*arguments))
        rpc.wait_all(waiting)

    def _commit(self) -> None:
        for owner, shard in self._shards.items():
            if not shard.is_owner():
                self._calls[owner] = rpc.rpc_async(owner, participant.commit, (self._id,))
        for own in self._shards.keys() - self._calls.keys():  # This worker, if it is an owner.
            # The outcome is recorded as part of the change, so that a deferred Ctrl-C comes after both.
            carry_out = partial(participant.carry_out, self._id)
            hooks.state(Stepping).change(partial(self._record, own, carry_out), timeout=0)
        for owner, call in self._calls.items():
            self._record(owner, call.wait)
        self._tell_again(list(self._errors))

    def _record(self, owner: str, outcome: Callable[[], Any]) -> None:
        try:
            self._results[owner] = outcome()
        except Exception as error:
            if hooks.is_interruption(error):
                raise
            self._errors[owner] = error

    def _tell_again(self, owners: list[str]) -> list[rpc.Future[Any]]:
        """A call that timed out, or was interrupted, may never start. This one waits for as long as the owner lives."""
        calls = []
        for owner in owners:
            with contextlib.suppress(rpc.RpcError):  # That owner is long gone, or this worker has shut down.
                calls.append(rpc.rpc_async(owner, participant.commit, (self._id,), timeout=0))
        return calls

    def _finish_interrupted(self) -> None:
        calls = self._tell_again([owner for owner in self._shards if owner not in self._results])
        calls += self._calls.values()
        rpc.wait(calls, count=len(calls), timeout=timing.INTERRUPTED_STEP)
        for owner, call in self._calls.items():
            if call.done():
                self._record(owner, call.wait)

    def _report_in(self, error: BaseException) -> None:
        made = [owner for owner in self._shards if owner in self._results]
        not_made = [owner for owner in self._shards if self._is_known_to_have_failed(owner)]
        unknown = [owner for owner in self._shards if owner not in made and owner not in not_made]
        if self._is_decided:
            text = f"Owners that did {self._verb}: {made}. Did not: {not_made}. Unknown: {unknown}."
            if not_made:
                text += " An optimizer that raised may have changed some of its parameters first."
            if unknown and len(self._shards) > 1:
                text += f" An unknown owner that is alive will still {self._verb}."
            if len(self._shards) > 1 and len(made) < len(self._shards):
                text += " Do not repeat the call: load a checkpoint to bring the owners together."
        else:
            text = f"Not all owners were ready to {self._verb}, so none did."
        vars(error).update(stepped=made, not_stepped=not_made, unknown=unknown)
        if isinstance(error, rpc.RpcError) and len(error.args) == 1:
            error.args = (f"{error.args[0]} {text}",)
        else:
            with contextlib.suppress(Exception):  # `add_note` raises if the exception is a frozen dataclass.
                error.add_note(text)

    def _is_known_to_have_failed(self, owner: str) -> bool:
        if not self._is_decided:
            return True
        error = self._errors.get(owner)
        # One of several owners may have refused the call before it began, and is then told again.
        unsure = rpc.RpcError if len(self._shards) > 1 else (rpc.RpcTimeoutError, rpc.WorkerLostError)
        return error is not None and not isinstance(error, unsure)
