"""Names for a daemon, a message and a pool that mean something on another node."""

import os
from dataclasses import dataclass

from msgspec.structs import replace

from ipcmem import protocol
from ipcmem.client.memory.base_pool import info_of
from ipcmem.client.memory.pool import Pool, named_pool, pool_for, pool_of
from ipcmem.client.objects.crossing import Name
from ipcmem.client.references.reference import Reference
from ipcmem.client.session import session as sessions
from ipcmem.client.session.session import Session
from ipcmem.errors import CudaUnavailable, PoolNotFound, StaleBuffer
from ipcmem.settings.checks import check_same, is_built_in
from ipcmem.system import driver

MEMORY_SECONDS = 10.0  # to wait for room in a pool, since Ray lets go of old results in the background


@dataclass(frozen=True)
class Site:
    """A daemon, and the node from which it can be reached. Two nodes on one machine may share a daemon."""

    node: str
    identity: bytes
    path: bytes

    @classmethod
    def of(cls, node: str, session: Session) -> "Site":
        return cls(node, session.identity, os.fsencode(session.link.address.path))

    def session(self) -> Session:
        try:
            session = sessions.find(self.identity, self.path)
        except StaleBuffer:
            session = None
        if session is None or session.dead:
            where = f"ipc://{os.fsdecode(self.path)} on node {self.node}"
            raise StaleBuffer(f"the daemon at {where} has stopped, or Ray's workers there cannot reach it")
        return session


@dataclass(frozen=True)
class Location:
    site: Site
    message: Name


def visible_gpus() -> list[str]:
    try:
        return driver.devices()
    except CudaUnavailable:
        return []


def home_of(reference: Reference) -> protocol.PoolSettings:
    """The block's pool, as another node should have it. Its device is this process's number for the GPU."""
    pool = info_of(pool_of(reference))
    seen = visible_gpus() if pool.device else []
    number = pool.device and str(seen.index(pool.device) if pool.device in seen else 0)
    return protocol.PoolSettings(
        pool.name, pool.kind, pool.capacity, number, None, pool.backing, pool.ticket_ttl, pool.keep
    )


def pool_at_home(session: Session, home: protocol.PoolSettings) -> Pool:
    """A node without a GPU, as a head node often is, takes the bytes into host memory."""
    gpus = [] if home.kind == "host" else visible_gpus()
    if home.kind != "host" and not gpus:
        return named_pool(session, "host")
    device = home.device and gpus[int(home.device) % len(gpus)]
    if is_built_in(home.name):
        return named_pool(session, f"cuda:{device}" if device else home.name)
    try:
        pool = named_pool(session, home.name)
    except PoolNotFound:
        pool = pool_for(session, session.link.call(protocol.RegisterPool(replace(home, device=device))))
    check_same(f'pool "{home.name}"', "kind", pool.kind, home.kind)
    return pool
