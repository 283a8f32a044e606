"""Zero-copy GPU, pinned and host arrays between processes.

The names in `__all__` are the public interface. The modules behind them are private.
"""

import importlib
import sys
from typing import TYPE_CHECKING

from ipcmem.errors import (
    AccessDenied,
    CudaUnavailable,
    DaemonUnavailable,
    IncompleteBuffer,
    IpcMemError,
    PoolExhausted,
    PoolInUse,
    PoolNotFound,
    ProtocolError,
    SettingsConflict,
    ShutDown,
    StaleBuffer,
    WorkerDied,
)
from ipcmem.interop.importing import after_import as _after_import

if TYPE_CHECKING:
    from ipcmem.client import (
        AllocationHandle,
        Buffer,
        Cache,
        CacheStats,
        Client,
        Packed,
        Pool,
        PoolStats,
        Queue,
        QueueStats,
        Service,
        Shared,
        Store,
        Subscription,
        Topic,
        await_any,
        buffer_of,
        capturing,
        connect,
        synchronize,
        wait,
    )
    from ipcmem.daemon.launch import Daemon
    from ipcmem.executors.executor import ProcessPoolExecutor

__version__ = "0.2.0"

__all__ = [
    "AccessDenied",
    "AllocationHandle",
    "Buffer",
    "Cache",
    "CacheStats",
    "Client",
    "CudaUnavailable",
    "Daemon",
    "DaemonUnavailable",
    "IncompleteBuffer",
    "IpcMemError",
    "Packed",
    "Pool",
    "PoolExhausted",
    "PoolInUse",
    "PoolNotFound",
    "PoolStats",
    "ProcessPoolExecutor",
    "ProtocolError",
    "Queue",
    "QueueStats",
    "Service",
    "SettingsConflict",
    "Shared",
    "ShutDown",
    "StaleBuffer",
    "Store",
    "Subscription",
    "Topic",
    "WorkerDied",
    "await_any",
    "buffer_of",
    "capturing",
    "connect",
    "synchronize",
    "wait",
]

if getattr(sys.flags, "gil", None) == 0:  # otherwise a free-threaded Python turns it on as it loads our native code
    raise ImportError("ipcmem needs the GIL, which is forced off: run Python without PYTHON_GIL=0 and -X gil=0")

importlib.import_module("ipcmem.system.forking")  # its hook must be in place before any fork

# A send must know of the streams and exports that came before the program's first call.
_after_import("torch", lambda: importlib.import_module("ipcmem.interop.torch_watch"))

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Loads the client at first use, so that the daemon and the command line run without it and numpy."""
        if name == "torch":
            return importlib.import_module("ipcmem.torch")
        if name not in __all__ and name not in ("_load", "_array"):
            raise AttributeError(f"module 'ipcmem' has no attribute {name!r}")
        homes = {"Daemon": "ipcmem.daemon.launch", "ProcessPoolExecutor": "ipcmem.executors.executor"}
        module = importlib.import_module(homes.get(name, "ipcmem.client"))
        globals()[name] = getattr(module, name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
