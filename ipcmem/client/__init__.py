"""A worker's side: the client, its pools and their buffers."""

from ipcmem.client import arrays as _arrays
from ipcmem.client import fork as _fork  # noqa: F401  (registers the fork hooks)
from ipcmem.client import session as _session
from ipcmem.client.buffer import Buffer, buffer_of
from ipcmem.client.client import Client, connect
from ipcmem.client.fences import capturing, synchronize
from ipcmem.client.handle import AllocationHandle
from ipcmem.client.pool import Pool
from ipcmem.client.queues import Queue
from ipcmem.client.sharing import Shared
from ipcmem.client.store import Store
from ipcmem.client.topics import Subscription, Topic
from ipcmem.interop import dtypes as _dtypes
from ipcmem.ledger import core as _core
from ipcmem.protocol import PoolStats

__all__ = [
    "AllocationHandle",
    "Buffer",
    "Client",
    "Pool",
    "PoolStats",
    "Queue",
    "Shared",
    "Store",
    "Subscription",
    "Topic",
    "buffer_of",
    "capturing",
    "connect",
    "synchronize",
]

_core.install(Buffer, _dtypes.resolve, _session.find)
_core.install_arrays(_arrays)

# Pickle imports a function's module by name, on both sides of every hop, and a short name is quicker.
_load = _core.load_ticket
_load.__module__, _load.__qualname__, _load.__name__ = "ipcmem", "_load", "_load"
