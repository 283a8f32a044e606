"""Connecting, and what a connection offers."""

import time
from collections.abc import Iterable
from typing import Any, Literal
from uuid import UUID

from ipcmem import protocol
from ipcmem.client.calls.service import Service, open_service
from ipcmem.client.channels.queue import Queue, open_queue
from ipcmem.client.channels.topic import Topic, open_topic
from ipcmem.client.datasets.cache import Cache, Transform, open_cache
from ipcmem.client.datasets.packed import Packed, pack
from ipcmem.client.memory.base_pool import info_of
from ipcmem.client.memory.pool import Pool, built_in_pool, chosen_pool, find_pool, memory_limit, pool_for
from ipcmem.client.objects.shared import Shared
from ipcmem.client.session.session import Session, open_session
from ipcmem.client.store import Store
from ipcmem.client.transport.dialing import NoDaemon
from ipcmem.client.transport.limits import deadline
from ipcmem.daemon import launch
from ipcmem.errors import DaemonUnavailable
from ipcmem.settings.address import Address, AddressLike
from ipcmem.settings.checks import check_name, check_writable, explaining_default_kind, is_built_in, pool_settings
from ipcmem.system import driver

_REBIND_SECONDS = 2.0  # for a daemon that turned the new one away to bind its lost socket again


class Client:
    """A process's connection to a daemon, safe for threads. Get it from `connect`."""

    __module__ = "ipcmem"

    def __init__(self, session: Session) -> None:
        self._session = session

    @property
    def address(self) -> str:
        return str(self._session.link.address)

    def pool(self, key: str | UUID) -> Pool:
        """A pool by name or UUID. "host", "pinned" and "cuda:N" are made at first use."""
        return find_pool(self._session, key)

    def register_pool(
        self,
        name: str,
        *,
        kind: protocol.Kind | None = None,
        capacity: int | str | None = None,
        device: object = None,
        uuid: UUID | str | None = None,
        backing: str | None = None,
        ticket_ttl: float | str | None = None,
        keep: int | str | None = None,
    ) -> Pool:
        """Makes a pool, or returns the existing one if every setting that is given agrees with it.

        A new pool defaults to kind "device" on this process's first GPU, the capacity of the built-in pool of
        its kind, a random UUID, the kind's default backing, and a `ticket_ttl` of 600 seconds.
        Memory that has been idle for 30 seconds goes back to the machine, except for the amount to `keep`.
        """
        gpu = None if device is None else str(driver.parse_device(driver.current_if_bare(device)))
        pool_settings(name, kind, capacity, gpu, uuid, backing, ticket_ttl, keep)  # before any word about CUDA
        if gpu is None and kind in (None, "device") and not is_built_in(name):
            known = any(info.name == name or str(info.uuid) == str(uuid) for info in self._list_pools())
            gpu = None if known else "0"
        with explaining_default_kind(name, kind):
            gpu = gpu and driver.uuid_of(gpu)
        settings = pool_settings(name, kind, capacity, gpu, uuid, backing, ticket_ttl, keep)
        return pool_for(self._session, self._session.link.call(protocol.RegisterPool(settings)))

    def pools(self) -> list[Pool]:
        return [pool_for(self._session, info) for info in self._list_pools()]

    def _list_pools(self) -> list[protocol.PoolInfo]:
        return self._session.link.call(protocol.ListPools())

    def remove_pool(self, pool: Pool | str | UUID) -> None:
        """Removes a pool and gives its memory back. Raises PoolInUse while it has buffers."""
        chosen = chosen_pool(self._session, pool) or self.pool(pool)  # type: ignore[arg-type]
        self._session.collect()
        self._session.link.call(protocol.RemovePool(info_of(chosen).id))
        self._session.pools.pop(info_of(chosen).id, None)

    def share(
        self,
        obj: object,
        *,
        writable: bool | None = None,
        pool: Pool | str | None = None,
        timeout: float | None = 0,
        stream: object = None,
    ) -> Shared:
        """Wraps any picklable object, so that it arrives as itself with its arrays in shared memory.

        Buffers and their views travel by reference. Any other array is copied now, into `pool` or the built-in pool
        of its device. Each reader's writes to those are its own, unless `writable` is True or False.
        """
        check_writable(writable)
        with memory_limit(timeout):
            return Shared(self._session, obj, chosen_pool(self._session, pool), timeout, stream, writable)

    @property
    def store(self) -> Store:
        """Named objects that outlive every client."""
        return Store(self._session)

    def queue(
        self,
        name: str | None = None,
        *,
        maxsize: int | None = None,
        pool: Pool | str | None = None,
        max_deliveries: int | None = None,
        dead_letter: Queue | str | Literal[False] | None = None,
        overflow: Literal["block", "drop_oldest"] | None = None,
        owned: bool | None = None,
    ) -> Queue:
        """The queue of that name, which lasts until `delete()`; or a new one that lasts while it is referred to.

        A setting that is omitted attaches to what exists. A new queue defaults to 8 items and 3 deliveries, blocks
        when it is full, keeps failed items in a `dead_letter` queue of its own, and is not `owned` by this process.
        """
        name = None if name is None else check_name(name, "queue")
        chosen = chosen_pool(self._session, pool)
        return open_queue(self._session, name, maxsize, chosen, max_deliveries, dead_letter, overflow, owned)

    def topic(self, name: str | None = None, *, pool: Pool | str | None = None) -> Topic:
        """The topic of that name, or a new nameless one."""
        name = None if name is None else check_name(name, "topic")
        return open_topic(self._session, name, chosen_pool(self._session, pool))

    def service(
        self,
        name: str | None = None,
        *,
        maxsize: int | None = None,
        max_deliveries: int | None = None,
        pool: Pool | str | None = None,
    ) -> Service:
        """The service of that name, which lasts until `delete()`; or a new one that lasts while it is referred to.

        A setting that is omitted attaches to what exists. A new service holds 256 requests, and gives up on one once
        3 servers have died with it. `pool` takes the copies of the requests' values.
        """
        name = None if name is None else check_name(name, "service")
        return open_service(self._session, name, maxsize, max_deliveries, chosen_pool(self._session, pool))

    def pack(self, iterable: Iterable[object], *, pool: Pool | str | None = None, timeout: float | None = 0) -> Packed:
        """A read-only sequence of those host objects, which lies in shared memory once, in `pool` or the host's.

        `timeout` is how long to wait for memory, each time that it needs more.
        """
        return pack(iterable, chosen_pool(self._session, pool) or built_in_pool(self._session, -1), timeout)

    def cache(self, source: Any, capacity: int | str, *, name: str | None = None, transform: Transform = None) -> Cache:
        """A map-style dataset whose samples are kept as they are first read, up to `capacity`, and never evicted.

        `transform` is applied to each sample on its way out, so put what is random there. A named cache lasts until
        `delete()`, and serves every job that names it, whatever their sources give: put a version into the name.
        """
        return open_cache(self._session, source, capacity, name, transform)

    def __reduce__(self) -> Any:
        return _client_of, (self._session,)

    def __repr__(self) -> str:
        return f"<ipcmem.Client of {self.address}>"


def _client_of(session: Session) -> Client:
    client: Client = vars(session).setdefault("client", Client(session))
    return client


def session_of_client(client: Client | None = None) -> Session:
    """By default that of `connect()`."""
    return (client or connect())._session


def connect(address: "AddressLike | None" = None, *, timeout: float | None = 5) -> Client:
    """The client of the daemon at `address`, else at $IPCMEM_ADDRESS, else of the user's own daemon.

    It waits up to `timeout` seconds for the daemon to come up. Only the user's own is started if need be.
    """
    until = deadline(timeout)
    given = Address.given(address)
    place = given or Address.per_user()
    starts = 0 if given else 3  # one that was about to stop for idleness may take the first with it
    while True:
        try:
            return _client_of(open_session(place, max(until, time.monotonic() + 1)))
        except DaemonUnavailable as error:
            if starts and isinstance(error, NoDaemon):
                starts -= 1
                launch.start_per_user(place := Address.per_user())  # which makes the directory again
                until = max(until, time.monotonic() + _REBIND_SECONDS)
            elif time.monotonic() >= until:
                raise DaemonUnavailable(str(error)) from None
            else:
                time.sleep(0.02)
