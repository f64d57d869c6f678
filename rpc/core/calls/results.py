"""Turns a reply into its call's outcome."""

from __future__ import annotations

from functools import partial
from pickle import loads

from torch import is_inference_mode_enabled

from farcall.backends import interrupts
from farcall.backends.interrupts import Allowed
from farcall.rpc import streams
from farcall.rpc.codec import failures
from farcall.rpc.codec.decoder import MEMOIZED, SELF_CONTAINED, Incoming, decoding_error
from farcall.rpc.runtime import modes
from farcall.rpc.runtime.outcome import NO_RESULT, Outcome

from . import packer
from .call import Call, Reply


def decode_if_simple(reply: Reply) -> Outcome | None:
    """For a small result that needs no user code and no change of modes, so that any thread may decode it."""
    if reply.is_failure or reply.parts or reply.baggage is not None:
        return None
    data = reply.data
    if not data:
        return NO_RESULT
    if not isinstance(data, bytes) or data[-1] != SELF_CONTAINED or is_inference_mode_enabled():
        return None
    try:
        return Outcome(loads(data, buffers=MEMOIZED))
    except MemoryError:
        return None


def decode(call: Call, reply: Reply) -> Outcome:
    """The result is made in torch's default modes, whichever the thread is in."""
    if modes.make_ordinary_tensors():
        return _decode(call, reply)
    with modes.UsingModes():
        return _decode(call, reply)


def _decode(call: Call, reply: Reply) -> Outcome:
    incoming = Incoming(call.peer.definitions, reply.parts, reply.handles, None)
    try:
        return _decode_failure(call, reply, incoming) if reply.is_failure else _decode_result(call, reply, incoming)
    except BaseException as cause:
        interrupts.pass_on(cause)
        what = f"the result of {call.name} from {call.peer.name!r}"
        error = decoding_error(cause, what, call.reply_size, call.peer.reply_terms.sender)
        error.add_note(failures.summary(failures.stored(cause, "while unpickling")))
        return Outcome(None, error)


def _decode_result(call: Call, reply: Reply, incoming: Incoming) -> Outcome:
    if reply.baggage is not None:
        _, incoming.adopt = packer.unpack_baggage(reply.baggage, call.peer)
    elif call.unlinked is not None:
        incoming.adopt = partial(call.unlinked.adopt_result, call.describe())
    is_for_future = call.mode != "rpc_sync"
    incoming.is_for_any_stream = is_for_future
    with Allowed():
        result = incoming.decode(reply.data)
    marks = (incoming.marks or streams.mark()) if is_for_future and incoming.device_tensors else None
    return Outcome(result, None, marks)


def _decode_failure(call: Call, reply: Reply, incoming: Incoming) -> Outcome:
    if reply.baggage is not None:
        with failures.whatever_it_raises():  # The call's own error matters more.
            packer.unpack_baggage(reply.baggage, call.peer)
    with Allowed():
        return Outcome(None, packer.decode_failure(incoming, reply.data, call.peer.name, call.name))
