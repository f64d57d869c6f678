"""What can be wrong with the other end of a connection."""


class ProtocolError(Exception):
    """The other end sent something that farcall never sends."""


class RefusedError(Exception):
    """One end will not talk to the other, and trying again will not help."""


class DeniedError(RefusedError):
    """The worker that was dialled is alive and has the key, and will not have this one."""


def unreadable(error: Exception) -> str:
    """The reason for which a peer is lost after that error."""
    return f"a frame from it could not be read ({error!r})"
