"""Values shared across the job, by key."""

from .serving.key_value.kv import get, pop, set

__all__ = ["get", "pop", "set"]
