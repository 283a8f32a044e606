"""A "mempool" pool's memory ends with its server. On the host, a memfd pool that is told to do the same stands in."""

import pickle
import types

import pytest

import ipcmem
from tests.conftest import gpu
from tests.support import KiB, MiB, cli, dumps, finish, holds, kill_server, pattern, status_of, wait_until
from tests.support.audit import audited
from tests.support.raw_clients import launch_holder

# Only pools with a capacity of 64 MiB, and so not the daemon's own.
STAND_IN = """
from ipcmem.server.memory.pools import Pools
open_pool = Pools._open
def open_mortal_pool(self, info, backing):
    backing.outlives_server = backing.gives_back = info.capacity != 64 << 20
    return open_pool(self, info, backing)
Pools._open = open_mortal_pool
"""


@pytest.fixture(params=["host", pytest.param("device", marks=gpu), pytest.param("pinned", marks=gpu)])
def lent(request, address):
    """A daemon, and a pool of it that cannot outlive a server."""
    on_gpu = request.param != "host"
    with launch_holder("" if on_gpu else STAND_IN, "--address", address) as holder:
        try:
            client = ipcmem.connect(address, timeout=60)
            backing = "mempool" if on_gpu else "memfd"
            pool = client.register_pool("lent", kind=request.param, backing=backing, capacity=64 * MiB)
            with audited(address, server_may_die=True):
                yield types.SimpleNamespace(address=address, client=client, pool=pool)
        finally:
            holder.kill()


def load_lost(ticket):
    with pytest.raises(ipcmem.StaleBuffer, match=r'server has restarted.*pool "lent"'):
        pickle.loads(ticket).copy_to_host()


def load_fresh(ticket):
    assert holds(pickle.loads(ticket), 3)


@pytest.mark.parametrize("how", ["crash", "forced restart"])
def test_mapped_buffers_stay_valid_and_any_other_use_names_the_cause(lent, children, how):
    pool, other = lent.pool, lent.client.pool("host").copy_from(pattern(9))
    held, spare = pool.copy_from(pattern(1)), pool.copy_from(pattern(2))
    ticket = dumps(held)
    kill_server(lent) if how == "crash" else cli("restart", "--force", "--address", lent.address)
    assert pool.stats().buffers == 2 and lent.client.pool("lent").uuid == pool.uuid
    assert holds(spare, 2)
    del spare  # its block is free now, and must serve nobody
    for use in (lambda: pool.empty(4 * KiB), lambda: pool.empty(MiB), held.allocation_handle):
        with pytest.raises(ipcmem.IpcMemError, match=r'server has restarted.*pool "lent"'):
            use()
    finish(children.start(load_lost, ticket))
    kill_server(lent)
    with pytest.raises(ipcmem.IpcMemError, match="server has restarted"):
        pool.empty(4 * KiB)
    assert holds(held, 1) and holds(other, 9)
    del held, use
    wait_until(lambda: not pool.stats().buffers)
    finish(children.start(load_fresh, dumps(pool.copy_from(pattern(3)))))


def test_restart_refuses_while_it_has_buffers_and_renews_it_otherwise(lent, children):
    held = lent.pool.copy_from(pattern(1))
    refused = cli("restart", "--address", lent.address, check=False)
    assert refused.returncode == 1 and '"lent" has 4 KiB' in refused.stderr and "--force" in refused.stderr
    assert not status_of(lent.address).restarts and holds(held, 1)
    del held
    wait_until(lambda: not lent.pool.stats().buffers)
    cli("restart", "--address", lent.address)
    finish(children.start(load_fresh, dumps(lent.pool.copy_from(pattern(3)))))
    wait_until(lambda: not lent.pool.stats().buffers)
    kill_server(lent)  # it has free blocks this time, and no buffer
    assert status_of(lent.address).restarts == 2
    finish(children.start(load_fresh, dumps(lent.pool.copy_from(pattern(3)))))
    lent.client.remove_pool(lent.pool)
