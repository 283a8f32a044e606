"""Connecting, and what a connection offers."""

import os
import time
from typing import Any
from uuid import UUID

from ipcmem import driver, launch, protocol
from ipcmem.address import Address, AddressLike
from ipcmem.client.link import NoDaemon
from ipcmem.client.pool import Pool, pool_for
from ipcmem.client.session import Session, find, open_session
from ipcmem.errors import DaemonUnavailable
from ipcmem.ledger import core
from ipcmem.settings import check_name, is_built_in, pool_settings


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
        name = str(key) if isinstance(key, UUID) else check_name(key, "pool")
        if name.startswith("cuda") and is_built_in(name):
            name = f"cuda:{driver.uuid_of(name)}"
        return pool_for(self._session, self._session.link.call(protocol.FindPool(name)))

    def register_pool(
        self,
        name: str,
        *,
        kind: protocol.Kind | None = None,
        capacity: int | str | None = None,
        device: object = None,
        uuid: UUID | str | None = None,
        backing: str | None = None,
        ticket_ttl: float | None = None,
    ) -> Pool:
        """Makes a pool, or returns the existing one if every setting that is given agrees with it.

        A new pool defaults to kind "device" on this process's first GPU, the capacity of the built-in pool of
        its kind, a random UUID, the kind's default backing, and a `ticket_ttl` of 600 seconds.
        """
        gpu = None if device is None else str(driver.parse_device(device))
        pool_settings(name, kind, capacity, gpu, uuid, backing, ticket_ttl)  # before any word about CUDA
        if gpu is None and kind in (None, "device") and not is_built_in(name):
            known = any(info.name == name or str(info.uuid) == str(uuid) for info in self._list_pools())
            gpu = None if known else "0"
        gpu = gpu and driver.uuid_of(gpu)
        settings = pool_settings(name, kind, capacity, gpu, uuid, backing, ticket_ttl)
        return pool_for(self._session, self._session.link.call(protocol.RegisterPool(settings)))

    def pools(self) -> list[Pool]:
        return [pool_for(self._session, info) for info in self._list_pools()]

    def _list_pools(self) -> list[protocol.PoolInfo]:
        return self._session.link.call(protocol.ListPools())

    def remove_pool(self, pool: Pool | str | UUID) -> None:
        """Removes a pool and gives its memory back. Raises PoolInUse while it has buffers."""
        if not isinstance(pool, Pool):
            pool = self.pool(pool)
        if pool._session is not self._session:
            raise ValueError(f"{pool!r} belongs to another daemon")
        self._session.collect()
        self._session.link.call(protocol.RemovePool(pool._info.id))
        self._session.pools.pop(pool._info.id, None)

    def __reduce__(self) -> Any:
        return _load_client, (self._session.identity, os.fsencode(self._session.link.address.path))

    def __repr__(self) -> str:
        return f"<ipcmem.Client of {self.address}>"


def _client_of(session: Session) -> Client:
    client: Client = vars(session).setdefault("client", Client(session))
    return client


def _load_client(identity: bytes, path: bytes) -> Client:
    return _client_of(find(identity, path, DaemonUnavailable))


def connect(address: "AddressLike | None" = None, *, timeout: float | None = 5) -> Client:
    """The client of the daemon at `address`, else at $IPCMEM_ADDRESS, else of the user's own daemon.

    It waits up to `timeout` seconds for the daemon to come up. Only the user's own is started if need be.
    """
    until = core.deadline(timeout)
    given = Address.given(address)
    place = given or Address.per_user()
    starts = 0 if given else 3  # one that was about to stop for idleness may take the first with it
    while True:
        try:
            return _client_of(open_session(place, max(until, time.monotonic() + 1)))
        except DaemonUnavailable as error:
            if starts and isinstance(error, NoDaemon):
                starts -= 1
                launch.start_per_user(place)
            elif time.monotonic() >= until:
                raise DaemonUnavailable(str(error)) from None
            else:
                time.sleep(0.02)
