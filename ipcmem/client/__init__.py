"""A worker's side: the client, its pools and their buffers."""

from ipcmem.client import native as _native
from ipcmem.client.channels.queue import Queue
from ipcmem.client.channels.several import await_any, wait
from ipcmem.client.channels.topic import Subscription, Topic
from ipcmem.client.client import Client, connect
from ipcmem.client.fences.fences import capturing, synchronize
from ipcmem.client.memory import copying as _copying
from ipcmem.client.memory import pool as _pool
from ipcmem.client.memory.buffer import Buffer, buffer_of
from ipcmem.client.memory.handle import AllocationHandle
from ipcmem.client.memory.pool import Pool
from ipcmem.client.objects import arrays as _arrays
from ipcmem.client.objects import placing as _placing
from ipcmem.client.objects import standard as _standard
from ipcmem.client.objects import tensors as _tensors
from ipcmem.client.objects.shared import Shared
from ipcmem.client.objects.store import Store
from ipcmem.client.session import fork as _fork  # noqa: F401  (registers the fork hooks)
from ipcmem.client.session import session as _session
from ipcmem.protocol import PoolStats, QueueStats

__all__ = [
    "AllocationHandle",
    "Buffer",
    "Client",
    "Pool",
    "PoolStats",
    "Queue",
    "QueueStats",
    "Shared",
    "Store",
    "Subscription",
    "Topic",
    "await_any",
    "buffer_of",
    "capturing",
    "connect",
    "synchronize",
    "wait",
]

_native.install(Buffer, _session.find, _pool, _copying, _arrays, _placing, _tensors)
_standard.install()

# Pickle imports a function's module by name, on both sides of every hop, and a short name is quicker.
_load = _native.load_ticket
_load.__module__, _load.__qualname__, _load.__name__ = "ipcmem", "_load", "_load"
