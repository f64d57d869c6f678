"""A worker's rank and its job's size: from the program, or else from whatever started the process."""

from __future__ import annotations

import contextlib
import os
from urllib.parse import parse_qsl, urlparse

from farcall.rpc.protocol.records import MAX_RANK

# MPI's come first, since `mpirun` in a Slurm job passes on the variables of the batch script.
_LAUNCHERS = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
_WAYS = "Pass rank= to init_rpc, or start the job with torchrun, srun or mpirun."


def integer(text: object, what: str, low: int, high: int) -> int:
    with contextlib.suppress(ValueError):
        number = int(str(text))
        if low <= number < high:
            return number
    raise ValueError(f"{what} must be an integer from {low} to {high - 1}, not {text!r}.")


def required_variable(name: str, advice: str) -> str:
    value = os.environ.get(name, "").strip()
    if not value:
        raise ValueError(f"env:// rendezvous: environment variable {name} expected, but not set. {advice}")
    return value


def _from_slurm_or_mpi(given: dict[str, object], rank_name: str, size_name: str) -> tuple[int, int]:
    text = given.get("world_size", os.environ.get(size_name))
    if not text:
        raise ValueError(f"{rank_name} is set, but {size_name} is not. Pass world_size= to init_rpc.")
    size = integer(text, "world_size" if "world_size" in given else size_name, 1, MAX_RANK)
    return integer(os.environ[rank_name], rank_name, 0, size), size


def rank_and_size(init_method: str, rank: int | str | None, world_size: int | None) -> tuple[int, int]:
    """The size is 0 for an elastic job."""
    url = urlparse(str(init_method))
    given: dict[str, object] = dict(parse_qsl(url.query))
    if rank not in (None, -1):
        given["rank"] = rank
    if world_size not in (None, -1):
        given["world_size"] = world_size
    reads_torchs_variables = url.scheme == "env" or "TORCHELASTIC_RUN_ID" in os.environ
    if reads_torchs_variables and os.environ.get("WORLD_SIZE"):
        given.setdefault("world_size", os.environ["WORLD_SIZE"])
    if "rank" not in given:
        for rank_name, size_name in _LAUNCHERS:
            if os.environ.get(rank_name) and not os.environ.get("RANK", "").strip():
                return _from_slurm_or_mpi(given, rank_name, size_name)
        if not reads_torchs_variables:
            raise ValueError(f"{url.scheme}:// rendezvous: rank parameter missing. {_WAYS}")
        given["rank"] = required_variable("RANK", _WAYS)
    size = integer(given["world_size"], "world_size", 1, MAX_RANK) if "world_size" in given else 0
    return integer(given["rank"], "rank", 0, size or MAX_RANK), size
