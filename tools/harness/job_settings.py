"""What a test's markers ask for, and how a process joins such a job."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any


@dataclass(frozen=True)
class JobSettings:
    world_size: int = 2
    backend: Any = None
    elastic: bool = False
    check_leaks: bool = True
    faults: Mapping[str, Any] | None = None
    may_die: Collection[str] = ()
    timeout: float = 60.0
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)  # `secret` may be among them.

    def __post_init__(self) -> None:
        if not isinstance(self.world_size, int) or self.world_size < 1:
            raise ValueError(f"`world_size` must be a positive integer, not {self.world_size!r}.")
        if isinstance(self.may_die, str) or not all(isinstance(name, str) for name in self.may_die):
            raise TypeError(f"`may_die` is a list of names, such as ['worker1'], not {self.may_die!r}.")
        if not self.timeout >= 0:
            raise ValueError(f"`timeout` is seconds, or 0 for no limit, not {self.timeout!r}.")

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> JobSettings:
        """Keywords that are not the plugin's own are options of `init_rpc`."""
        own = {each.name for each in fields(cls)} - {"options"}
        options = {name: value for name, value in keywords.items() if name not in own}
        return cls(**{name: value for name, value in keywords.items() if name in own}, options=options)

    def join(self, name: str, rank: int, init_method: str) -> None:
        from farcall import rpc

        backend = self.backend
        options = {**self.options, "init_method": init_method}
        if self.faults is not None:
            base = str(getattr(backend, "name", backend) or os.environ.get("FARCALL_BACKEND") or "tensorpipe")
            base = base.upper().removeprefix("FAULTY_")
            backend = "FAULTY_PROCESS_GROUP" if base == "DIRECT" else f"FAULTY_{base}"
            options["rpc_backend_options"] = rpc.FaultyRpcBackendOptions(**self.faults)
        rpc.init_rpc(name, backend, rank, None if self.elastic else self.world_size, **options)
