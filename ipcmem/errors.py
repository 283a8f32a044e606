"""The errors that ipcmem raises. Each keeps its type on its way from the daemon to a client."""

import queue


class IpcMemError(Exception):
    """The base of every error below."""


class PoolExhausted(IpcMemError, MemoryError):
    """The pool, or the machine, has no room for the request."""


class PoolNotFound(IpcMemError, LookupError):
    """No pool has that name or UUID."""


class PoolInUse(IpcMemError):
    """The pool still has buffers."""


class SettingsConflict(IpcMemError, ValueError):
    """Something is already registered under that name or UUID, with other settings."""


class CudaUnavailable(IpcMemError, RuntimeError):
    """This machine, or this process, cannot share that kind of memory."""


class DaemonUnavailable(IpcMemError, ConnectionError):
    """No daemon answers at the address, or the daemon has stopped."""


class AccessDenied(IpcMemError, PermissionError):
    """The daemon does not admit this user, or its socket directory is not safe."""


class StaleBuffer(IpcMemError):
    """The buffer that a pickle named no longer exists."""


class IncompleteBuffer(IpcMemError):
    """The sender's GPU work on the buffer never finished."""


class ProtocolError(IpcMemError):
    """The other side speaks another version of the protocol, or sent nonsense."""


class ShutDown(IpcMemError, getattr(queue, "ShutDown", Exception)):  # type: ignore[misc]  # from Python 3.13
    """The queue, topic or service takes no more items, or has none left to give."""


class WorkerDied(IpcMemError):
    """Each process that took a service's request ended before it had answered."""


class NeverFits(PoolExhausted):
    """No amount of waiting would make room."""


class BufferLost(StaleBuffer, DaemonUnavailable):
    """The buffer went with its daemon before this process had mapped it. Callers catch either base."""


class PoolLost(StaleBuffer, PoolNotFound):
    """The pool's memory belonged to a server that has ended. Callers catch either base."""


class Unreachable(DaemonUnavailable):
    """The daemon lives, so the same call may succeed later."""


class Overdue(Unreachable):
    """The daemon is silent, and the call's time is up. The call that set the time raises its own error instead."""
