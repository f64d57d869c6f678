"""RPC with remote references for PyTorch. Start at `farcall.rpc`."""

from . import _compiled

_why_interpreted = _compiled.install()
