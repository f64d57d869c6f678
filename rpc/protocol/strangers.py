"""What the store says of workers with another key or version. It cannot be trusted, so it only explains a failure."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from farcall.backends.base import PROTOCOL_VERSION
from farcall.rpc.errors import RpcError

_MOST_LISTED = 8
_LONGEST_TEXT = 130
TRUST_ADVICE = "Give trust_network=True, or FARCALL_TRUST_NETWORK=1, to all or to none."


class KeyMismatchError(RpcError):
    pass


@dataclass(frozen=True)
class Stranger:
    incarnation: str
    name: str
    host: str
    has_other_version: bool
    trusts_network: bool

    @classmethod
    def claimed_in(cls, fields: Mapping[str, Any]) -> Self:
        def text(name: str) -> str:
            value = fields.get(name)
            return value[:_LONGEST_TEXT] if isinstance(value, str) else ""

        return cls(
            incarnation=text("incarnation"),
            name=text("name"),
            host=host_text(text("hostname"), text("host")),
            has_other_version=fields.get("version") != PROTOCOL_VERSION,
            trusts_network=fields.get("trusts_network") is True,
        )


@dataclass(frozen=True)
class StrangerLeft:
    incarnation: str


def host_text(hostname: str, address: str) -> str:
    return f"{hostname!r} ({address!r})" if hostname and address else repr(hostname or address)


def _listed(strangers: Sequence[Stranger]) -> str:
    """One worker stands for each host."""
    by_host = {each.host: each for each in reversed(strangers)}
    named = [f"{by_host[host].name!r} on {host}" for host in sorted(by_host)]
    more = f" and {len(named) - _MOST_LISTED} more hosts" if len(named) > _MOST_LISTED else ""
    return ", ".join(named[:_MOST_LISTED]) + more


def mismatch(me: str, trusts_network: bool, strangers: Sequence[Stranger]) -> RpcError:
    """Why `me` and the strangers cannot be in one job."""
    others = [each for each in strangers if each.has_other_version]
    if others:
        return RpcError(
            f"The protocol version of {me} differs from that of {_listed(others)}. Install the same farcall everywhere."
        )
    others = [each for each in strangers if each.trusts_network != trusts_network]
    if others:
        verb = "has" if trusts_network else "lacks"
        return RpcError(f"{me} {verb} trust_network, unlike {_listed(others)}. {TRUST_ADVICE}")
    return KeyMismatchError(
        f"The keys differ: {me} has another key than {_listed(strangers)}. FARCALL_SECRET, or else the key file, must "
        "match on every host. `farcall key` prints the key, and docs/security.md shows how to copy it."
    )
