"""System calls, made through the C library. Pythons that were built against an old one have no names for them."""

import ctypes
import errno
import fcntl
import os
import signal
import socket
import struct

_SYS_PIDFD_OPEN = 434  # on every architecture; glibc has a function for it only from 2.36
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_PR_SET_PDEATHSIG = 1
_F_ADD_SEALS = 1033
_F_SEAL_SEAL, _F_SEAL_SHRINK, _F_SEAL_GROW = 1, 2, 4

_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.argtypes = [ctypes.c_long] * 3


def _checked(result: int, call: str) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{os.strerror(ctypes.get_errno())} ({call})")
    return result


def pidfd_open(pid: int) -> int:
    return _checked(_libc.syscall(_SYS_PIDFD_OPEN, pid, 0), "pidfd_open")


def die_with_parent() -> None:
    _checked(_libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)), "prctl")


def peer_of(connection: socket.socket) -> tuple[int, int, int]:
    """The pid, uid and gid at the other end."""
    return struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))


def is_readable(address: int) -> bool:
    """The kernel reads a path there, and says so if it cannot."""
    return not _libc.access(ctypes.c_void_p(address), os.F_OK) or ctypes.get_errno() != errno.EFAULT


def memfd(name: str) -> int:
    return _checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING), "memfd_create")


def sealed_memfd(name: str, size: int) -> int:
    """A memfd that nobody can resize under another's mapping."""
    fd = memfd(name)
    try:
        os.ftruncate(fd, size)
        fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW | _F_SEAL_SEAL)
    except OSError:
        os.close(fd)
        raise
    return fd
