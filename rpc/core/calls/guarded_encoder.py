"""The Python encoder, on a worker that has an optimizer."""

from __future__ import annotations

from typing import Any

from farcall.rpc.codec.encoder import Encoder

from .footprint import HOLDERS
from .updates import GuardedRead


class GuardedEncoder(Encoder):
    """Begins a reading at the first guarded tensor. A message that has none neither waits for a step nor delays one."""

    reading: GuardedRead

    def reducer_override(self, value: Any) -> Any:
        reading = self.reading
        if not reading.has_begun and issubclass(type(value), HOLDERS) and reading.is_guarded(value):
            reading.begin()
        return super().reducer_override(value)
