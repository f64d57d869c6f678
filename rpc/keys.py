"""Finds the job's key: the one that the user gave, or else a random one in a file of this user's."""

from __future__ import annotations

import contextlib
import logging
import os
import secrets
import shlex
import stat
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from farcall._local_jobs import configuration_folder

from .errors import RpcError

log = logging.getLogger("farcall")

_OTHERS = stat.S_IRWXG | stat.S_IRWXO


@dataclass(frozen=True)
class Key:
    secret: bytes = field(repr=False)  # Empty in a job that has no key.
    source: str  # For messages.
    is_given: bool = False

    @property
    def origin(self) -> str:
        return f"The key here is from {self.source}." if self.secret else "There is none here, under trust_network."


def find_key(secret: str | bytes | None, trusts_network: bool) -> Key:
    """White space around a key is no part of it, so one that was saved with a line ending is the same key."""
    if not isinstance(secret, str | bytes | None):
        raise TypeError(f"`secret` is a string or bytes, not {type(secret).__name__}.")
    for source, value in (("`secret`", secret), ("FARCALL_SECRET", os.environ.get("FARCALL_SECRET"))):
        given = os.fsencode(value or "").strip()
        if given:
            return Key(given, source, is_given=True)
    if trusts_network:
        return Key(b"", "")
    path = _key_file()
    return Key(_read(path), str(path))


def trusts_network(option: bool | None = None) -> bool:
    if option is not None:
        return option
    value = os.environ.get("FARCALL_TRUST_NETWORK", "")
    if value.strip().lower() not in ("", "0", "false", "1", "true"):
        raise ValueError(f"FARCALL_TRUST_NETWORK is {value!r}, but it takes 1 or 0.")
    return value.strip().lower() in ("1", "true")


def _key_file() -> Path:
    try:
        return _made_in(configuration_folder())
    except (OSError, RuntimeError) as error:
        log.info("No key file can be made in the home (%s), so the key is for this host only.", error)
    try:
        return _made_in(_private_temporary_folder())
    except OSError as error:
        raise RpcError(
            f"No key file can be made, in the home or in a temporary folder ({error}). Set FARCALL_SECRET."
        ) from None


def _private_temporary_folder() -> Path:
    """Its name can be guessed, so another user may have made it first."""
    folder = Path(tempfile.gettempdir(), f"farcall-{os.geteuid()}")
    with contextlib.suppress(FileExistsError):
        folder.mkdir(0o700)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & _OTHERS:
        raise RpcError(
            f"The home cannot be written, and {folder} is not a private folder of this user's, so there is no place "
            "for a key file. Point TMPDIR to another folder, or set FARCALL_SECRET."
        )
    return folder


def _made_in(folder: Path) -> Path:
    """A finished file is linked into place. That is atomic on NFS too, so all who race here get the winner's key."""
    path = folder / "key"
    if not os.path.lexists(path):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=folder, prefix=".key-") as draft:
            print(secrets.token_hex(32), file=draft, flush=True)
            os.fsync(draft.fileno())
            with contextlib.suppress(FileExistsError):
                os.link(draft.name, path)
    return path


def _read(path: Path) -> bytes:
    quoted = shlex.quote(str(path))
    remake = f"If other hosts have the key, copy it again. Otherwise run `rm -r {quoted} && farcall key`"
    protect = f"Run `chmod 600 {quoted}`"

    def refusal(fault: str, advice: str) -> RpcError:
        return RpcError(f"The key file {path} {fault}. {advice}, or set FARCALL_SECRET.")

    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise refusal("is not a plain file", remake)
        if status.st_uid != os.geteuid():
            raise refusal("belongs to another user", f"If you trust them, run `chown {os.geteuid()} {quoted}` as root")
        secret = path.read_text(encoding="utf-8").removeprefix("\N{BYTE ORDER MARK}").encode().strip()
    except UnicodeDecodeError:
        raise refusal("is not UTF-8 text", remake) from None
    except PermissionError:
        raise refusal("cannot be read", protect) from None
    except OSError as error:
        raise refusal(f"cannot be read ({error.strerror})", remake) from None
    if not secret:
        raise refusal("is empty", remake)
    if status.st_mode & _OTHERS:
        raise refusal("can be read or written by other users", protect)
    return secret
