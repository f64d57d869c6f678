"""Lines of signed JSON, for a store that anyone may read and write. No I/O."""

from __future__ import annotations

import hmac
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

MAX_LINE_BYTES = 1 << 20
_SIGNATURE_BYTES = 64


class SignedLine(NamedTuple):
    fields: dict[str, Any]
    is_authentic: bool


def signature(secret: bytes, purpose: str, body: bytes) -> bytes:
    """The purpose keeps a line that was signed for one use from serving another."""
    return hmac.new(secret, purpose.encode() + b" " + body, "sha256").hexdigest().encode()


def sign(secret: bytes, purpose: str, fields: Mapping[str, Any]) -> bytes:
    """It has a line ending on both sides, so that it stands alone whatever others append."""
    body = json.dumps(fields).encode()
    return b"\n" + signature(secret, purpose, body) + b" " + body + b"\n"


def read(secret: bytes, purpose: str, line: bytes) -> SignedLine | None:
    """None if it does not have the form of a signed line."""
    claimed, _, body = line.strip().partition(b" ")
    if len(claimed) != _SIGNATURE_BYTES or len(body) > MAX_LINE_BYTES:
        return None
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        return None
    if not isinstance(fields, dict):
        return None
    return SignedLine(fields, hmac.compare_digest(claimed, signature(secret, purpose, body)))
