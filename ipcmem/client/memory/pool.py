"""A source of buffers."""

import functools
import logging
import math
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NoReturn
from uuid import UUID

from ipcmem import protocol
from ipcmem.client.fences.order import Order
from ipcmem.client.gpu.contexts import active_devices
from ipcmem.client.memory import copying
from ipcmem.client.memory.base_pool import BasePool, info_of, session_of, take_from
from ipcmem.client.references.reference import Reference
from ipcmem.client.session.session import Session
from ipcmem.client.transport.limits import Limit, deadline, heed_shutdown
from ipcmem.errors import CudaUnavailable, NeverFits, PoolExhausted
from ipcmem.settings.checks import check_name, is_built_in
from ipcmem.settings.sizes import format_size
from ipcmem.system import driver

if TYPE_CHECKING:
    from ipcmem.client.memory.buffer import Buffer

log = logging.getLogger("ipcmem")

# How long to wait, whatever the timeout, for memory that awaits only a fence or an unmapping.
_GRACE_SECONDS = 10.0
_ASK_AGAIN_SECONDS = 0.1
LONG_WAIT_SECONDS = 10.0


class Complaint:
    """One wait for memory, which says once who holds that."""

    def __init__(self) -> None:
        self._due = time.monotonic() + LONG_WAIT_SECONDS

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def make_if_due(self, why_not: object) -> None:
        if why_not and self.is_due():
            self._due = math.inf
            log.warning("has waited %g s for memory, and waits on: %s", LONG_WAIT_SECONDS, str(why_not))


class Pool(BasePool):
    """Device, pinned or host memory that the daemon owns. Get one from `Client.pool` or `Client.register_pool`."""

    __module__ = "ipcmem"

    def __init__(self, session: Session, info: protocol.PoolInfo) -> None:
        super().__init__(session, info)
        self._session, self._info = session, info

    @property
    def uuid(self) -> UUID:
        return self._info.uuid

    @property
    def name(self) -> str:
        return self._own_name

    @functools.cached_property
    def _own_name(self) -> str:
        """A built-in device pool goes by this process's number for its GPU."""
        if not self._info.name.startswith("cuda:") or self._info.device is None:
            return self._info.name
        try:
            return f"cuda:{driver.devices_untouched().index(self._info.device)}"
        except (CudaUnavailable, ValueError):
            return f"cuda:{self._info.device}"

    @property
    def kind(self) -> protocol.Kind:
        return self._info.kind

    @property
    def capacity(self) -> int:
        return self._info.capacity

    def zeros(
        self,
        shape: int | Iterable[int],
        dtype: Any = "uint8",
        *,
        timeout: float | None = 0,
        stream: object = None,
    ) -> "Buffer":
        """As `empty`, with every byte zero."""
        with memory_limit(timeout):
            buffer = self.empty(shape, dtype, timeout=timeout, stream=stream)
            copying.clear(buffer, self._order_on(stream))
        return buffer

    def copy_from(self, array: Any, *, timeout: float | None = 0, stream: object = None) -> "Buffer":
        """A new buffer with the array's shape, dtype and elements, in C order. The copy is complete on return.

        It follows the GPU work that a send of the array would.
        """
        with memory_limit(timeout):
            source = copying.source(self._session, array, order := self._order_on(stream))
            buffer = self.empty(source.shape, source.dtype, timeout=timeout, stream=stream)
            copying.fill(buffer, source, order)
        return buffer

    def _order_on(self, stream: object) -> Order | None:
        return self._session.fences.order_on(stream) if stream is not None and active_devices() else None

    def memory_resource(self) -> Any:
        """A cuda.core MemoryResource that allocates here. `ipcmem.buffer_of` makes its buffers travel."""
        return self._resource

    @functools.cached_property
    def _resource(self) -> Any:
        from ipcmem.interop.cuda_core import PoolResource

        return PoolResource(self, self._info.device)

    def stats(self) -> protocol.PoolStats:
        self._session.collect()
        return self._session.link.call(protocol.GetStats(self._info.id))

    def trim(self) -> int:
        """Gives the segments that hold no buffer back to the machine, and returns their size."""
        self._session.collect()
        return self._session.link.call(protocol.Trim(self._info.id))

    def _make_room(self, size: int, timeout: float | None) -> Reference:
        if size > self._largest:
            refuse(self, size)
        session, until = self._session, deadline(timeout)
        give_up, urgent_from, complaint = None, time.monotonic() + _ASK_AGAIN_SECONDS, Complaint()
        while True:
            late, urgent = time.monotonic() >= until, time.monotonic() >= urgent_from
            room = session.link.call(protocol.MakeRoom(self._info.id, size, late or complaint.is_due(), urgent))
            if room.found:
                reference = take_from(self, size)
            else:
                heed_shutdown()
                if late:
                    give_up = give_up or time.monotonic() + _GRACE_SECONDS
                    if not room.soon or time.monotonic() > give_up:
                        if reference := take_from(self, size):
                            return reference
                        raise PoolExhausted(room.why_not)
                else:
                    complaint.make_if_due(room.why_not)
                left = _ASK_AGAIN_SECONDS / 10 if late else until - time.monotonic()
                reference = self._allocate_within(size, min(max(left, 0), _ASK_AGAIN_SECONDS))
            if reference is not None:
                return reference

    def __reduce__(self) -> Any:
        return pool_for, (self._session, self._info)

    def __repr__(self) -> str:
        return f"<ipcmem.Pool {self.name!r}: {self.kind}, {format_size(self.capacity)}, {self.uuid}>"


def refuse(pool: Pool, size: int) -> NoReturn:
    """A size that the pool could never serve."""
    info = info_of(pool)
    session_of(pool).link.call(protocol.FindPool(info.id))  # a removed pool says so instead
    limit = format_size(info.largest_buffer)
    if size <= info.capacity and info.backing == "mempool":
        why = f'the "mempool" backing cannot share a buffer over {limit}. Use the default backing.'
    else:
        why = f"its whole capacity is {limit}. Register a larger pool."
    raise NeverFits(f'cannot allocate {format_size(size)} from "{pool.name}": {why}')


def memory_limit(timeout: float | None) -> Limit:
    """For a call whose `timeout` is how long to wait for memory."""
    return Limit(deadline(timeout), PoolExhausted, patient=not timeout)


def pool_for(session: Session, info: protocol.PoolInfo) -> Pool:
    """The one Pool object that this process has for it."""
    pool: Pool = session.pools.get(info.id) or session.pools.setdefault(info.id, Pool(session, info))
    return pool


def pool_by_id(session: Session, pool_id: int) -> Pool:
    pool: Pool | None = session.pools.get(pool_id)
    return pool or pool_for(
        session, session.segments.pools.get(pool_id) or session.link.call(protocol.FindPool(pool_id))
    )


def pool_of(reference: Reference) -> Pool:
    pool_id = reference.place[0]  # first, since one with an error has no session
    return pool_by_id(reference.session, pool_id)


def named_pool(session: Session, name: str) -> Pool:
    """Asks the daemon, except for a built-in pool that this process has met before. A GPU is named by its UUID."""
    pool: Pool | None = session.pools.get(name)
    if pool is None:
        pool = pool_for(session, session.link.call(protocol.FindPool(name)))
        if is_built_in(name):
            session.pools[name] = pool
    return pool


def built_in_pool(session: Session, gpu: int) -> Pool:
    """That of a GPU, or for -1 the host's."""
    pool: Pool | None = session.built_in_pools.get(gpu)
    if pool is None:
        pool = session.built_in_pools[gpu] = named_pool(session, "host" if gpu < 0 else f"cuda:{driver.devices()[gpu]}")
    return pool


def message_pool(session: Session) -> Pool:
    return named_pool(session, protocol.MESSAGE_POOL)


def find_pool(session: Session, key: object) -> Pool:
    name = str(key) if isinstance(key, UUID) else check_name(key, "pool")
    if name.startswith("cuda") and is_built_in(name):
        name = f"cuda:{driver.uuid_of(driver.current_if_bare(name))}"
    return named_pool(session, name)


def chosen_pool(session: Session, pool: object) -> Pool | None:
    """What a `pool=` argument names."""
    if not isinstance(pool, Pool):
        return None if pool is None else find_pool(session, pool)
    if session_of(pool) is not session:
        raise ValueError(f"{pool!r} belongs to another daemon")
    return pool
