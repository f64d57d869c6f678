"""Whether a worker starts the carrier, with what, and for which frames.

TensorPipe's listeners abort the process on a stray byte and cannot authenticate, so it runs only where the user asks.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from farcall.backends.base import Contact, Identity, Settings
from farcall.backends.routing import NEVER

EVERYTHING = "everything"
LARGE_BETWEEN_HOSTS = "large frames between hosts"
INFINIBAND_FROM = 1 << 20  # Below this size, the carrier's slow round trip undoes most of the gain over TCP.
INFINIBAND_DEVICES = Path("/sys/class/infiniband")

# None of those used by default listens on a port, whereas `mpt_uv`, which torch would add, has sixteen.
# `cuda_ipc` aborts the process if a peer has a GPU that it cannot see, and farcall has its own route for one host.
_GPU_CHANNELS = ("cuda_xth",)
_REASONS = {
    EVERYTHING: ('carrier="tensorpipe", or FARCALL_CARRIER,', 'carrier="auto"'),
    LARGE_BETWEEN_HOSTS: ('"ibv" in _transports', 'backend="direct"'),
    "": ("A device map between GPUs under trust_network", "trust_network=False"),
}


@dataclass(frozen=True)
class Choice:
    traffic: str = ""  # Which frames go by the carrier, besides those with GPU tensors.
    named_transports: Sequence[str] = ()
    named_channels: Sequence[str] = ()

    @classmethod
    def of(cls, carries_all: bool, transports: Sequence[str] | None, channels: Sequence[str] | None) -> Choice:
        has_infiniband = "ibv" in (transports or ()) and any(INFINIBAND_DEVICES.glob("*"))
        traffic = EVERYTHING if carries_all else LARGE_BETWEEN_HOSTS if has_infiniband else ""
        return cls(traffic, transports or (), channels or ())

    def is_needed(self, me: Identity, trusts_network: bool) -> bool:
        return bool(self.traffic or (trusts_network and carried_devices(me)))

    def check_secret(self, settings: Settings) -> None:
        """For a worker that needs the carrier."""
        if settings.is_secret_given:
            asked, instead = _REASONS[self.traffic]
            raise ValueError(
                f"{asked} needs TensorPipe, which cannot authenticate its peers, so it takes no secret. "
                f"Pass {instead}, or leave out `secret` and FARCALL_SECRET."
            )

    def absence(self) -> str:
        """For a worker that has asked for the carrier, on a torch that has none."""
        asked, instead = _REASONS[self.traffic]
        return f"{asked} needs TensorPipe, which torch {torch.__version__} does not have. Pass {instead}."

    def exposure(self, name: str, address: str) -> str:
        """What the user is told as the carrier starts."""
        asked, instead = _REASONS[self.traffic]
        return (
            f"{asked} has started TensorPipe on {name!r}, at {address}. It takes no key and encrypts nothing, so "
            "whoever reaches that port can run code here, read what it carries, or abort this worker. To close it, "
            f"pass {instead}."
        )

    def carried_from(self, mine: Contact, theirs: Contact) -> float:
        """The size from which a frame in host memory goes to that peer by the carrier."""
        if self.traffic == EVERYTHING and theirs.carrier:
            return 0
        return INFINIBAND_FROM if self.traffic and theirs.carrier and theirs.host != mine.host else NEVER

    def transports(self) -> list[str]:
        """`uv` is always there, since TensorPipe makes first contact over it. The others poll, and fill a core."""
        return list(dict.fromkeys([*self.named_transports, "uv"]))

    def channels(self, me: Identity) -> list[str]:
        """The CUDA ones load the driver, so a worker with no GPU leaves them out. A pair with none in common would
        abort, so the two basic ones are always there.
        """
        direct = ("cuda_gdr",) if "ibv" in self.named_transports else ()
        chosen = dict.fromkeys([*(self.named_channels or (*direct, *_GPU_CHANNELS, "cma")), "cuda_basic", "basic"])
        return [each for each in chosen if me.devices or not each.startswith("cuda")]


def carried_devices(me: Identity) -> Sequence[torch.device]:
    """In an elastic job, a worker that has yet to join may bring a map to any GPU that is set up here."""
    if torch.version.hip:  # A build for ROCm has no channel for GPUs.
        return ()
    return me.devices if me.is_elastic or any(me.device_maps.values()) or any(me.reverse_maps.values()) else ()
