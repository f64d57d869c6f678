"""How a call, a future or the making of a value has ended."""

from __future__ import annotations

from typing import Any, Final

from farcall.rpc.streams import Marks


class Outcome:
    def __init__(self, result: Any, error: BaseException | None = None, marks: Marks | None = None) -> None:
        self.result = result
        self.error = error
        self.marks = marks  # What a reader's CUDA streams must wait for, before they touch the result.

    def take_error(self) -> BaseException:
        """For raising it. Its traceback then leads to frames that hold this outcome, which must not lead back."""
        error = self.error
        assert error is not None
        self.error = None
        return error


NO_RESULT: Final = Outcome(None)
