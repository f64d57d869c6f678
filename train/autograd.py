"""Gradients through calls. `from farcall.train import autograd` replaces `import torch.distributed.autograd`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from farcall import rpc
from farcall.rpc import hooks

from .engine import contexts, descent
from .engine.blocks import Carrying, UndoneOnExit

__all__ = ["backward", "context", "get_gradients", "is_available"]


class context(UndoneOnExit):
    """A block whose calls record a graph across workers. It yields the context's id, and its end frees the graph."""

    def __enter__(self) -> int:
        if contexts.current() is not None:
            raise rpc.RpcError(
                "Already have an autograd context id for this thread. Contexts do not nest, and a function that is "
                "called inside one is part of it. Use that context, or make the call outside it."
            )
        table = hooks.state(contexts.Contexts)
        with hooks.Deferred():
            opened = table.open()
            self._undo = partial(_end, table, opened, hooks.baggage.get())
            hooks.baggage.set(opened)
        return opened.id


def _end(table: contexts.Contexts, opened: contexts.Context, outer: hooks.Baggage | None) -> None:
    table.end(opened)
    if hooks.baggage.get() is opened:  # A block in a generator may end on another thread than it began on.
        hooks.baggage.set(outer)


def backward(context_id: int, roots: Sequence[Tensor], retain_graph: bool = False) -> None:
    """Add the gradients of the scalar `roots` to the context, on every worker. `.grad` is left alone."""
    if isinstance(context_id, Tensor | list | tuple):
        raise TypeError("The context's id comes first, and then the roots. Write backward(context_id, [loss]).")
    found = contexts.find(context_id)
    if not isinstance(roots, Sequence) or not all(isinstance(root, Tensor) for root in roots):
        raise TypeError("`roots` is a list of tensors. Write backward(context_id, [loss]).")
    if not roots:
        raise RuntimeError("No tensors provided for gradient computation. Write backward(context_id, [loss]).")
    for root in roots:
        if not root.requires_grad:
            raise RuntimeError("requires_grad not set on root. Compute it from a tensor that requires grad.")
        if root.numel() != 1 or root.is_complex():
            raise RuntimeError(
                f"A root of shape {tuple(root.shape)} and type {root.dtype} is not a scalar, all roots need to be "
                "scalar and real. Reduce it first, with sum() for instance."
            )
    descent.backward(found, roots, retain_graph)


@hooks.on_default_streams
def get_gradients(context_id: int) -> dict[Tensor, Tensor]:
    """The context's gradients for this worker's leaf tensors."""
    return contexts.find(context_id).copy_of_gradients()


is_available = rpc.is_available
_retrieve_context = contexts.find  # torch's tests use this name.


def _backward_from(rref: rpc.RRef[Any], context_id: int, retain_graph: bool) -> None:
    found = contexts.find(context_id)
    with Carrying(found):
        if not rref.is_owner():
            try:
                rpc.rpc_sync(rref.owner(), _backward_from, (rref, context_id, retain_graph))
            except BaseException as error:  # After a timeout or a loss, the owner cannot say so itself.
                found.fail("backward", error)
                raise
            return
        root = rref.local_value()
        if not isinstance(root, Tensor):
            raise rpc.RpcError(f"RRef should contain a tensor for .backward(), not a {type(root).__name__}.")
        backward(context_id, [root], retain_graph)


hooks.on_rref_backward(_backward_from)
