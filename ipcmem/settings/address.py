"""Where a daemon listens: a ZeroMQ socket at a path, and a plain Unix socket beside it."""

import contextlib
import errno
import hashlib
import os
import re
import socket
import stat
from dataclasses import dataclass
from typing import Self, TypeAlias

from ipcmem.errors import AccessDenied
from ipcmem.system import linux

AddressLike: TypeAlias = "str | os.PathLike[str]"

ENVIRONMENT_VARIABLE = "IPCMEM_ADDRESS"
BASE_VARIABLE = "IPCMEM_TMPDIR"
_JOB_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")
_SCHEME = "ipc://"
_SUFFIX = ".fd"
_LONGEST_PATH = 107 - len(_SUFFIX)


@dataclass(frozen=True)
class Address:
    path: str

    @classmethod
    def parse(cls, address: AddressLike) -> Self:
        text = os.fspath(address) if isinstance(address, os.PathLike) else address
        if not isinstance(text, str):
            raise TypeError(f'address must be a string like "ipc:///run/ipcmem/ctl", not {address!r}')
        path = text.removeprefix(_SCHEME)
        if "://" in path or not os.path.basename(path) or path[0] in "@*" or "\0" in path:
            raise ValueError(f'address {text!r} does not name a socket file: write it like "ipc:///run/ipcmem/ctl"')
        path = os.path.abspath(os.path.expanduser(path))
        if len(os.fsencode(path)) > _LONGEST_PATH:
            raise ValueError(f"address {text!r} is too long: its path can have {_LONGEST_PATH} bytes")
        return cls(path)

    @classmethod
    def per_user(cls) -> Self:
        """It does not depend on the login: cron has no $XDG_RUNTIME_DIR, and the last logout removes that folder."""
        base = os.environ.get(BASE_VARIABLE) or "/tmp"
        if not os.path.isabs(base := os.path.expanduser(base)) or not os.path.isdir(base):
            raise ValueError(f"{BASE_VARIABLE} must be the absolute path of a directory that exists, not {base!r}")
        address = cls._in_login() or cls.parse(os.path.join(base, f"ipcmem-{os.geteuid()}", _socket_name()))
        _make_private(os.path.dirname(address.path))
        return address

    @classmethod
    def _in_login(cls) -> Self | None:
        """Release 0.1 started the user's own daemon there, and it stays theirs for as long as it lives."""
        runtime = os.environ.get("XDG_RUNTIME_DIR", "")
        with contextlib.suppress(OSError, ValueError):
            if os.path.isabs(runtime) and os.stat(runtime).st_uid == os.geteuid():  # su passes the variable on
                address = cls.parse(os.path.join(runtime, "ipcmem", _socket_name()))
                if address.is_listening() or address.claimant() is not None:
                    return address
        return None

    @classmethod
    def given(cls, address: "AddressLike | None") -> Self | None:
        """The argument, else the environment's address, else None."""
        if address is None:
            address = os.environ.get(ENVIRONMENT_VARIABLE) or None
        return None if address is None else cls.parse(address)

    @property
    def descriptor_path(self) -> str:
        return self.path + _SUFFIX

    def is_listening(self) -> bool:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as probe:
            probe.setblocking(False)
            return probe.connect_ex(self.descriptor_path) not in (errno.ENOENT, errno.ECONNREFUSED)

    @property
    def claim(self) -> str:
        """The name of a socket that the daemon binds too, and that no cleaner or logout can remove."""
        place = f"{os.stat('/proc/self/ns/mnt').st_ino}:{os.path.realpath(self.path)}"
        return f"\0ipcmem-{os.geteuid()}-{hashlib.sha256(os.fsencode(place)).hexdigest()}"

    def claimant(self) -> int | None:
        """The pid of the daemon that has the claim. Anyone could take it first, so only our own user's counts."""
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            if probe.connect_ex(self.claim):
                return None
            pid, uid, _ = linux.peer_of(probe)
        return pid if uid == os.geteuid() else None

    def __str__(self) -> str:
        return _SCHEME + self.path


def _socket_name() -> str:
    """A batch job has GPUs and a cgroup of its own, and its processes end with it. So it has its own daemon too."""
    job = next(filter(None, map(os.environ.get, _JOB_VARIABLES)), None)
    return "ctl" if job is None else "job-" + re.sub(r"[^\w.]", "_", job, flags=re.ASCII)[:32]


def _make_private(directory: str) -> None:
    """Anyone can create a name under /tmp, and whoever owns this one decides whom we talk to."""
    try:
        os.mkdir(directory, 0o700)
    except FileExistsError:
        found = os.lstat(directory)
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
            raise AccessDenied(
                f"{directory} is not a directory of this user's (its owner is uid {found.st_uid}): "
                f"remove it, or set {ENVIRONMENT_VARIABLE}"
            ) from None
        if found.st_mode & 0o077:
            os.chmod(directory, 0o700)
