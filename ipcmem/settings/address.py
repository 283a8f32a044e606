"""Where a daemon listens: a ZeroMQ socket at a path, and a plain Unix socket beside it."""

import os
import re
import stat
from dataclasses import dataclass
from typing import Self, TypeAlias

from ipcmem.errors import AccessDenied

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
        address = cls.parse(os.path.join(base, f"ipcmem-{os.geteuid()}", _socket_name()))
        _make_private(os.path.dirname(address.path))
        return address

    @classmethod
    def given(cls, address: "AddressLike | None") -> Self | None:
        """The argument, else the environment's address, else None."""
        if address is None:
            address = os.environ.get(ENVIRONMENT_VARIABLE) or None
        return None if address is None else cls.parse(address)

    @property
    def descriptor_path(self) -> str:
        return self.path + _SUFFIX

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
