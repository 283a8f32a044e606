"""Each limit is well above real use, and going past it gets a clear refusal."""

import functools
import resource
import socket

import pytest

import ipcmem
from ipcmem import protocol as p
from ipcmem.server import ledger
from ipcmem.server.clients.members import MAX_CLIENTS
from ipcmem.system import linux
from tests.support import KiB, MiB, holds, pattern, receive, wait_until
from tests.support.raw_clients import Raw, answer, hear, read_to_the_end


@pytest.fixture
def many_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limits[1] < 2 * MAX_CLIENTS:
        pytest.skip(f"needs {2 * MAX_CLIENTS} descriptors, and the hard limit is {limits[1]}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_thousand_clients_are_served_at_once(many_descriptors, target, children):
    process, _pipe = children.talk(receive, method="fork")  # one life for them all
    crowd = [Raw(target, pages=1) for _ in range(1000)]
    with open(linux.pidfd_open(process.pid)) as pidfd:
        for raw in crowd:
            socket.send_fds(raw.connection, [p.encode(p.Born("one of many"))], [pidfd.fileno()])
            hear(raw.connection, p.Adopted)
            raw.dealer.send(raw.encode(p.ListPools()))
    assert {answer(raw.dealer) for raw in crowd} == {"Reply"}
    witness = Raw(target)
    assert witness.call(p.GetStatus()).clients == 1000
    process.kill()
    wait_until(lambda: witness.call(p.GetStatus()).clients == 0)
    target.serves_others()


def test_one_client_too_many_is_refused_until_another_leaves(many_descriptors, target):
    crowd = [Raw(target, pages=1) for _ in range(MAX_CLIENTS)]
    with pytest.raises(ipcmem.PoolExhausted, match="limit of 4,000 clients"):
        ipcmem.connect(target.address)
    read_to_the_end(crowd.pop().connection)
    target.serves_others()


def test_one_pool_too_many_is_refused_until_another_goes(target):
    register = functools.partial(target.client.register_pool, kind="host", capacity=MiB)
    pools = [register(f"pool {number}") for number in range(ledger.MAX_POOLS)]
    with pytest.raises(ipcmem.PoolExhausted, match="limit of 256 pools"):
        register("one more")
    target.client.remove_pool(pools[7])
    for pool in pools[:7]:  # whose places in the ledger the next must not take
        pool.zeros(4 * KiB)
    assert holds(register("one more").copy_from(pattern(4)), 4)
    for pool in "one more", pools[8]:  # the audit needs slots for the daemon's own pools
        target.client.remove_pool(pool)


def test_one_name_too_many_is_refused_until_another_goes(start):
    client = start("from ipcmem.server.names import names; names.MAX_NAMES = 50").client
    client.store.update({str(number): number for number in range(50)})
    for name_one in (client.queue, client.topic, lambda name: client.store.put(name, 0)):
        with pytest.raises(ipcmem.IpcMemError, match="limit of 50 names"):
            name_one("one more")
    client.store["0"] = "a replacement needs no new name"
    del client.store["1"]
    client.store["one more"] = 1


def test_the_daemon_checks_names_itself(target):
    raw = Raw(target)
    for name in ("", "x" * 256, "é" * 128, "new\nline"):
        for request in (p.Bind("store", name, 0, 1), p.RegisterPool(p.PoolSettings(name, "host"))):
            with pytest.raises(ValueError, match="1 to 255 bytes"):
                raw.call(request)
    assert raw.call(p.RegisterPool(p.PoolSettings("x" * 255, "host"))).name == "x" * 255


def test_an_object_nested_too_deeply_is_refused_and_keeps_nothing(client, host):
    def nested(depth):
        return functools.reduce(lambda inner, _: [inner], range(depth), host.copy_from(pattern(5)))

    queue = client.queue()
    for send in (client.share, queue.put, functools.partial(client.store.put, "deep")):
        with pytest.raises(RecursionError):
            send([host.empty(KiB), nested(200_000)])
    assert queue.empty() and "deep" not in client.store
    queue.put(nested(200))
    assert holds(functools.reduce(lambda outer, _: outer[0], range(200), queue.get()), 5)


def test_a_million_buffers_live_at_once(target):
    pool = target.client.register_pool("small", kind="host", capacity=512 * MiB)
    buffers = [pool.empty(512) for _ in range(1_000_000)]
    assert pool.stats().buffers == len(buffers)
    target.serves_others()
    buffers.clear()
    assert pool.stats().used == 0


def test_one_buffer_too_many_is_refused_until_another_goes(start):
    pool = start("from ipcmem.server import ledger; ledger.MAX_GROUPS = 16").client.pool("host")
    buffers = [pool.empty(1) for _ in range(16 * 64)]
    with pytest.raises(ipcmem.PoolExhausted, match="limit of 1,024 buffers"):
        pool.empty(1)
    buffers.pop()
    pool.empty(1)


def test_more_references_than_the_ledger_has_are_refused(target):
    with pytest.raises(ipcmem.PoolExhausted, match="limit of 16,777,216 references"):
        Raw(target).call(p.GrantPages(ledger.MAX_PAGES + 1))
    with pytest.raises(ipcmem.PoolExhausted, match="limit of 16,777,216 references"):
        Raw(target, pages=ledger.MAX_PAGES + 1)
    target.serves_others()
