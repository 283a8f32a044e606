"""The check that ends each test, on every daemon that it has used: no byte is in use, and the counts balance.

The daemon's sweep frees a block whose count is wrong, and would so hide the bug. But it tallies what it repairs, and
the dead account for that exactly: each reference that a process leaves behind is one count too high.
"""

import contextlib
import gc
import time

import ipcmem
from ipcmem.protocol import OWN_POOLS, Audit, Collect, DeleteCache, GetAudit, GetStatus

AT_START = Audit(repaired=0, reaped=0)
SECONDS = 20

test = None  # pytest's item for the one that is running


def _ask(client, request):
    return client._session.link.call(request)


def tallies(client):
    return _ask(client, GetAudit())


def assert_nothing_leaked(client, seconds=None):
    def in_use():
        pools = [*client.pools(), *map(client.pool, OWN_POOLS)]
        return {pool.name: used for pool in pools if (used := pool.stats().used)}

    deadline = time.monotonic() + (seconds or SECONDS)
    while leaked := in_use():
        assert time.monotonic() < deadline, f"bytes still in use: {leaked}"
        gc.collect()
        time.sleep(0.01)


def assert_counts_balance(client, before):
    """A count is repaired only as its block is freed, so this is for a daemon that has freed them all."""
    after = tallies(client)
    wrong = (after.repaired - before.repaired) - (after.reaped - before.reaped)
    assert not wrong, f"the counts were off by {wrong:+}, beyond what the dead have left"


def check(client, before=AT_START, *, server_may_die=False):
    assert_nothing_leaked(client)
    if _ask(client, GetStatus()).restarts:  # the tallies have ended with the server
        assert server_may_die, "the server crashed"
    elif test.get_closest_marker("kills_busy_workers"):
        _ask(client, Collect(0))  # or a ticket that was half written would be the next test's
    else:
        assert_counts_balance(client, before)


def _delete_names(client):
    client.store.clear()
    status = _ask(client, GetStatus())
    for queue in status.queues:
        if queue.name is not None:
            client.queue(queue.name).delete()
    for topic in status.topics:
        client.topic(topic.name).delete()
    for service in status.services:
        if service.name is not None:
            client.service(service.name).delete()
    for cache in status.caches:
        _ask(client, DeleteCache(cache.name, *map(int, cache.id.split("."))))


@contextlib.contextmanager
def audited(address, *, server_may_die=False):
    """For a daemon of the test's own. Whatever has a name may stay in it, and nothing else."""
    yield
    if not test.failed and not test.get_closest_marker("unaudited"):
        if "children" in test.fixturenames:
            test.funcargs["children"].end()
        client = ipcmem.connect(address)
        _delete_names(client)
        check(client, server_may_die=server_may_die)
