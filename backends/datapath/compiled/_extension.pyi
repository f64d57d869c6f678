"""The functions of the C extension. Decisions about routes and protocol stay in Python."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, final

from torch import Tensor
from typing_extensions import Buffer

MAILBOX_BYTES: int

def use_tensors(
    tensor_type: type,
    tensors: Mapping[str, Tensor],
    array_type: type,
    arrays: Mapping[str, Any],
    reference_dense: Callable[..., Tensor],
    /,
) -> bool:
    """Takes a sample of each dtype that counts as plain, by name. False if torch's DLPack table is not a known one."""

def store_release(memory: Buffer, index: int, value: int, /) -> None:
    """Store a byte. Whoever reads it with `load_acquire` also sees all that this thread did before."""

def load_acquire(memory: Buffer, index: int, /) -> int: ...
def dense(*args: Any) -> Tensor:
    """Makes a contiguous tensor whose shape fits its bytes. Any other is left to `reference_dense`."""

def take_apart(tensor: Tensor, /) -> tuple[int, memoryview, str, tuple[int, ...]] | None:
    """Its address, bytes, dtype and shape. None unless it is plain and contiguous, has elements and needs no grad."""

def dump(
    reduce: Callable[[Any, list[Any], list[Any]], Any],
    prologue: bytes,
    memo_size: int,
    small: int,
    inline: int,
    value: object,
    most_bytes: int,
    most_tensors: int,
    /,
) -> tuple[bytes, Sequence[memoryview], int, Sequence[Any], Sequence[Any]] | None:
    """The fast pickler. Returns None if the value is not plain, or is too big.

    Otherwise it returns a pickle, its parts, the total size of both, and the two lists that `reduce` has filled.

    `reduce` is asked about every other kind of object and about tensors that require grad, and is given two lists for
    setting things aside. It returns what `__reduce__` would, or opcodes that push the object, or None to give up, or
    a function of the object alone that answers for its whole type. A tensor goes into the pickle if it has up to
    `small` bytes, or else while all that are there have up to `inline`. If `reduce` was never asked, a zero byte
    follows the pickle.
    """

def scatter(memory: Buffer, starts: Iterable[int], parts: Iterable[Buffer], is_long: bool, /) -> None:
    """A long copy goes past the cache, and a second thread helps with it."""

def gather(memory: Buffer, starts: Iterable[int], sizes: Iterable[int], /) -> list[memoryview]:
    """Each part in memory of its own. Up to 32 MiB of that is kept for later parts, until `free_spare`."""

def free_spare() -> None: ...
def await_mail(mailboxes: Iterable[Mailbox], fd: int, spin: float, displaced: float, /) -> tuple[bool, bool]:
    """Spin until there is mail or `fd` is readable. Returns whether it is readable, and whether the spin missed."""

@final
class Mailbox:
    """A frame goes in as bytes, and comes out as its head and its rest. What is malformed raises ProtocolError.

    The methods that wait return the reply, if one came, and whether their spin missed, which means that it was wasted.
    """

    is_diverted: bool  # Earlier frames may be in the socket, and `post` must not overtake them.

    def __new__(cls, outgoing: Buffer, incoming: Buffer, /) -> Mailbox: ...
    def is_awake(self) -> bool:
        """Whether the peer's ring is open."""
    def post(self, frame: bytes, /) -> bool: ...
    def open(self) -> None: ...
    def take(self) -> list[tuple[bytes, bytes]]: ...
    def shut(self) -> bool:
        """Returns whether there is mail left to take."""
    def round_trip(
        self, request: bytes, spin: float, displaced: float, deadline: float, signals: object, /
    ) -> tuple[tuple[bytes, bytes] | None, bool] | None:
        """Post a request, even if diverted, and wait at a reply slot. None if the request could not be posted.

        It does not sleep while `signals` is true, and a signal ends its sleep.
        """
    def poll_for_reply(
        self, request: bytes, spin: float, displaced: float, is_over: bytearray, /
    ) -> tuple[tuple[bytes, bytes] | None, bool]:
        """Spin at a reply slot for a reply with no parts to an earlier request, or until `is_over[0]` is set."""
    def answer(self, reply: bytes, /) -> bool:
        """Put a reply into its slot, if there is one. If it does not fit, the waiter is turned away."""
    def turn_away(self, reply: bytes, /) -> None: ...
    def close(self) -> None:
        """Ends every wait."""
    def disown(self) -> None:
        """Close without touching the shared memory."""
