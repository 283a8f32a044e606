"""A worker's side: the client, its pools and their buffers. Each folder uses only those before it in this list:

transport, gpu, references, fences, session, memory, objects, channels, datasets, calls
"""

import sys

from ipcmem.client.calls.service import Service
from ipcmem.client.channels.queue import Queue
from ipcmem.client.channels.several import await_any, wait
from ipcmem.client.channels.topic import Subscription, Topic
from ipcmem.client.client import Client, connect
from ipcmem.client.datasets.cache import Cache
from ipcmem.client.datasets.elements import load_array as _array
from ipcmem.client.datasets.packed import Packed
from ipcmem.client.fences.fences import capturing, synchronize
from ipcmem.client.memory.buffer import Buffer, buffer_of
from ipcmem.client.memory.handle import AllocationHandle
from ipcmem.client.memory.pool import Pool
from ipcmem.client.memory.tickets import load_ticket as _load
from ipcmem.client.objects import shared, standard  # noqa: F401  (the second joins multiprocessing)
from ipcmem.client.objects.shared import Shared
from ipcmem.client.session import fork  # noqa: F401  (registers the fork hooks)
from ipcmem.client.store import Store
from ipcmem.protocol import CacheStats, PoolStats, QueueStats

__all__ = [
    "AllocationHandle",
    "Buffer",
    "Cache",
    "CacheStats",
    "Client",
    "Packed",
    "Pool",
    "PoolStats",
    "Queue",
    "QueueStats",
    "Service",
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

# Pickle imports a function's module by name, on both sides of every hop, and a short name is quicker.
for _name, _function in ("_load", _load), ("_array", _array):
    _function.__module__, _function.__qualname__, _function.__name__ = "ipcmem", _name, _name
    setattr(sys.modules["ipcmem"], _name, _function)  # a pickler takes Ctrl-C in a lazy lookup for a missing name

# Values in the store may look for `unpack` and `load_reference` under this name.
sys.modules["ipcmem.client.native"] = shared
