"""Takes a backward pass across workers.

First the gradients go down by plain calls, one round trip a hop, for as long as each worker can run its part at once.
A worker that cannot is *stuck*: another of its sends may or may not get a gradient for the same nodes. Then the caller
of `backward` finds out which sends the pass reaches, and every worker runs what is left.

A gradient takes the way back, for which there may be no device map. So it travels along whichever the two workers have.
Each worker runs its part on the default streams, where the gradients that wait and those that are kept belong.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from farcall import rpc
from farcall.rpc import hooks

from . import contexts, ddp
from .blocks import OutsideContexts
from .contexts import Context, PassId
from .graph import Node, Origin, Starts, supply
from .incarnations import Incarnation, info_of, is_alive, name_of, try_notify
from .passes import Gradients, Pass

Frontier = dict[Incarnation, Gradients]

_counts = itertools.count()


@hooks.on_default_streams
def backward(context: Context, roots: Sequence[Tensor], retain_graph: bool) -> None:
    pass_id = (context.me, next(_counts))
    seeds = _add_roots(context, roots)
    try:
        with OutsideContexts():
            _, stuck = _descend_here(context.id, pass_id, dict(seeds), (), retain_graph)
            if stuck:
                _run_everywhere(context, pass_id, _explore_everywhere(context, pass_id, stuck), retain_graph)
    except BaseException as error:
        context.fail("backward", error)
        raise
    finally:
        _remove_roots(context, pass_id, seeds)


@hooks.locked
def _add_roots(context: Context, roots: Sequence[Tensor]) -> Gradients:
    return {context.graph.add_root(root): torch.ones_like(root) for root in roots}


@hooks.locked
def _remove_roots(context: Context, pass_id: PassId, seeds: Gradients) -> None:
    context.passes.pop(pass_id, None)
    for number in seeds:
        context.graph.remove_root(number)


def _name_if_alive(worker: Incarnation) -> str:
    name = name_of(worker)
    if not is_alive(worker):
        raise rpc.WorkerLostError(
            f"Worker {name!r} was lost, and its part of the graph with it. Run the forward pass again, "
            "in a new autograd context.",
            worker=info_of(name),
        )
    return name


def _call_each(function: Callable[..., Any], arguments: dict[Incarnation, tuple[Any, ...]]) -> list[Any]:
    if len(arguments) == 1:
        return [rpc.rpc_sync(_name_if_alive(worker), function, args) for worker, args in arguments.items()]
    return rpc.wait_all([rpc.rpc_async(_name_if_alive(worker), function, args) for worker, args in arguments.items()])


def _writable(gradient: torch.Tensor | None) -> torch.Tensor | None:
    """The gradient of a sum is expanded. It would arrive so, and a hook could not change it in place."""
    if gradient is None or gradient.layout is not torch.strided or 0 not in gradient.stride():
        return gradient
    return gradient.contiguous()


def _sendable(gradients: Gradients) -> Any:
    """Those on the CPU need no wrapper, which is quicker."""
    gradients = {number: _writable(each) for number, each in gradients.items()}
    is_on_gpu = torch.cuda.is_initialized() and any(each is not None and each.is_cuda for each in gradients.values())
    return hooks.AlongAnyMap(gradients) if is_on_gpu else gradients


@hooks.on_default_streams
def _descend(*args: Any) -> tuple[Frontier, list[Incarnation]]:
    """`_descend_here` for another worker. It returns a list, which is quicker to send than a set."""
    with OutsideContexts():
        frontier, stuck = _descend_here(*args)
    return {worker: _sendable(gradients) for worker, gradients in frontier.items()}, list(stuck)


def _descend_here(
    context_id: int, pass_id: PassId, gradients: Gradients, callers: tuple[Incarnation, ...], retain_graph: bool
) -> tuple[Frontier, set[Incarnation]]:
    """Returns the gradients for `callers`, so that calls nest no deeper than there are workers, and who is stuck."""
    context = contexts.find(context_id)
    me = context.me
    frontier = {me: gradients}
    stuck: set[Incarnation] = set()
    while True:
        if me in frontier:
            results = _run_if_apart(context, pass_id, frontier.pop(me), retain_graph)
            if results is None:
                stuck.add(me)
            else:
                stuck.discard(me)
                for origin, gradient in results:
                    frontier.setdefault(origin.sender, {})[origin.number] = gradient
            continue
        below = [worker for worker in frontier if worker not in callers]
        if not below:
            return frontier, stuck
        path = (*callers, me)
        calls = {worker: (context_id, pass_id, _sendable(frontier.pop(worker)), path, retain_graph) for worker in below}
        for returned, stuck_below in _call_each(_descend, calls):
            stuck.update(stuck_below)
            for worker, each in returned.items():
                frontier.setdefault(worker, {}).update(each)


class _Subgraph(NamedTuple):
    """Sends whose graphs meet no other send's."""

    gradients: Gradients
    leaves: list[Node]
    starts: Starts


@hooks.locked
def _take_if_apart(context: Context, pass_id: PassId, gradients: Gradients) -> _Subgraph | None:
    context.check_live()
    if pass_id in context.passes:
        gradients = context.passes[pass_id].held | gradients
    graph = context.graph
    leaves = graph.leaves_if_apart(gradients)
    if leaves is None or ddp.parameters_beside(leaves):
        context.pass_for(pass_id).give(gradients)
        return None
    context.passes.pop(pass_id, None)
    return _Subgraph(gradients, leaves, [graph.start(number, gradient) for number, gradient in gradients.items()])


def _run_if_apart(
    context: Context, pass_id: PassId, gradients: Gradients, retain_graph: bool
) -> list[tuple[Origin, Tensor]] | None:
    """The gradients of the received tensors. On None, nothing ran, and the pass holds `gradients`."""
    graph = context.graph
    subgraph = _take_if_apart(context, pass_id, gradients)
    if subgraph is None:
        return None
    variables = [leaf.variable for leaf in subgraph.leaves]
    tensors = [each for each in variables if each.requires_grad]
    if not tensors:
        return []
    origins = [graph.origin_of(tensor) for tensor in tensors]
    token = supply.set(subgraph.gradients.pop)
    try:
        results = graph.differentiate(subgraph.starts, tensors, retain_graph)
    finally:
        supply.reset(token)
    return [(origin, each) for origin, each in zip(origins, results, strict=True) if origin and each is not None]


def _explore(context_id: int, pass_id: PassId, numbers: list[int]) -> list[Origin]:
    return contexts.find(context_id).pass_for(pass_id).explore(numbers)


def _explore_everywhere(context: Context, pass_id: PassId, stuck: set[Incarnation]) -> set[Incarnation]:
    """Returns the workers that have something to run."""
    frontier: dict[Incarnation, list[int]] = {worker: [] for worker in stuck}
    members: set[Incarnation] = set()
    while frontier:
        members.update(frontier)
        if context.me in frontier:
            found = [_explore(context.id, pass_id, frontier.pop(context.me))]
        else:
            found = _call_each(_explore, {worker: (context.id, pass_id, each) for worker, each in frontier.items()})
            frontier = {}
        for origin in itertools.chain(*found):
            frontier.setdefault(origin.sender, []).append(origin.number)
    return members


def _run_everywhere(context: Context, pass_id: PassId, members: set[Incarnation], retain_graph: bool) -> None:
    own = context.pass_for(pass_id)
    others = members - {context.me}
    try:
        runs = [rpc.rpc_async(_name_if_alive(each), _run_share, (context.id, pass_id, retain_graph)) for each in others]
        for run in runs:
            run.add_done_callback(partial(_abort_on_failure, own))
        _run(context, pass_id, own, retain_graph)
        rpc.wait_all(runs)
    except BaseException:
        for worker in filter(is_alive, others):
            try_notify(name_of(worker), _abort, context.id, pass_id)
        raise


class _FailedElsewhereError(Exception):
    """The caller of `backward` has the cause already."""


@hooks.on_default_streams
def _run_share(context_id: int, pass_id: PassId, retain_graph: bool) -> None:
    context = contexts.find(context_id)
    share = context.passes.get(pass_id)
    try:
        if share is not None:
            with OutsideContexts():
                _run(context, pass_id, share, retain_graph)
    except _FailedElsewhereError:
        return
    finally:
        context.passes.pop(pass_id, None)


def _run(context: Context, pass_id: PassId, share: Pass, retain_graph: bool) -> None:
    deliveries: list[rpc.Future[None]] = []

    def emit(origin: Origin, gradient: Tensor | None) -> None:
        if origin.sender == context.me:
            share.give({origin.number: gradient})
            return
        gradients = _sendable({origin.number: gradient})
        deliveries.append(rpc.rpc_async(_name_if_alive(origin.sender), _deliver, (context.id, pass_id, gradients)))
        deliveries[-1].add_done_callback(partial(_abort_on_failure, share))

    share.run(retain_graph, emit)
    rpc.wait_all(deliveries)


def _abort_on_failure(share: Pass, future: torch.futures.Future[Any]) -> None:
    try:
        future.wait()
    except Exception as error:
        share.abort(error)


def _share_of(context_id: int, pass_id: PassId) -> Pass | None:
    context = hooks.state(contexts.Contexts).live.get(context_id)
    return None if context is None else context.passes.get(pass_id)


@hooks.bookkeeping
def _deliver(context_id: int, pass_id: PassId, gradients: Gradients) -> None:
    share = _share_of(context_id, pass_id)
    if share is not None:
        share.give(gradients)


def _abort(context_id: int, pass_id: PassId) -> None:
    share = _share_of(context_id, pass_id)
    if share is not None:
        share.abort(_FailedElsewhereError())
