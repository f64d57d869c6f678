"""The backends by name."""

from .startup.backend_registry import (
    BackendType,
    backend_registered,
    construct_rpc_backend_options,
    register_backend,
)

__all__ = ["BackendType", "backend_registered", "construct_rpc_backend_options", "register_backend"]
