"""What tests import: `die`, and the type of the `farcall_job` fixture."""

from .live_job import Job
from .worker_process import die

__all__ = ["Job", "die"]
