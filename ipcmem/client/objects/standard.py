"""What ipcmem adds to the standard multiprocessing: tickets for buffers and tensors, and their return if unused."""

import functools
import sys
from multiprocessing.reduction import ForkingPickler
from typing import Any

from ipcmem.client.memory.buffer import Buffer
from ipcmem.client.memory.tickets import reduce_buffer, undoing_dump, undoing_send
from ipcmem.client.objects.parcel import reducer_override
from ipcmem.interop.importing import after_import


def _watch_connections() -> None:
    base = sys.modules["multiprocessing.connection"]._ConnectionBase
    base.send = functools.update_wrapper(undoing_send(base.send), base.send)


def _watch_simple_queues() -> None:
    simple = sys.modules["multiprocessing.queues"].SimpleQueue
    simple.put = functools.update_wrapper(undoing_send(simple.put), simple.put)


def _watch_pools() -> None:
    """Once a pool's workers have been ended, nobody can read the tasks that are still in its pipe."""
    pool = sys.modules["multiprocessing.pool"].Pool
    terminate = pool._terminate_pool.__func__

    @functools.wraps(terminate)
    def terminate_and_give_back(cls: type, taskqueue: Any, inqueue: Any, *others: Any) -> None:
        terminate(cls, taskqueue, inqueue, *others)
        if tickets := getattr(getattr(inqueue, "_writer", None), "_ipcmem_tickets", None):
            tickets.give_back()

    pool._terminate_pool = classmethod(terminate_and_give_back)


ForkingPickler.register(Buffer, reduce_buffer)
ForkingPickler.reducer_override = reducer_override  # type: ignore[method-assign]
ForkingPickler.dump = undoing_dump(ForkingPickler.dump)  # type: ignore[method-assign]
after_import("multiprocessing.connection", _watch_connections)
after_import("multiprocessing.queues", _watch_simple_queues)
after_import("multiprocessing.pool", _watch_pools)
