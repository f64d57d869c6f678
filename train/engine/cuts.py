"""Tensors that arrived without a context that was open at the time. Its backward pass would stop at them in silence."""

from __future__ import annotations

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from farcall import rpc


class Cuts:
    """One for each worker, since such a tensor may arrive before the context does."""

    def __init__(self) -> None:
        self._tensors = WeakTensorKeyDictionary()

    def add(self, leaf: Tensor, contexts: frozenset[int], sender: str) -> None:
        self._tensors[leaf] = (contexts, sender)

    def check(self, leaf: Tensor, context_id: int) -> None:
        if not self._tensors or leaf not in self._tensors:  # The first test is much quicker.
            return
        contexts, sender = self._tensors[leaf]
        if context_id in contexts:
            raise rpc.RpcError(
                f"The backward pass in autograd context {context_id} cannot go on through a tensor from {sender!r}. "
                "It came with a function that was called without the context, as from another thread. Use rpc_async, "
                "or run that thread's work in contextvars.copy_context(). If it needs no gradient, detach() it."
            )
