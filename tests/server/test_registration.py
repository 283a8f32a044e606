import os
import threading
import uuid
from pathlib import Path

import pytest

import ipcmem
from tests.support import GiB, MiB, finish, python, registered, server_of, spawn
from tests.support.audit import audited

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def snapshot(client):
    return [(pool.name, pool.uuid, pool.kind, pool.capacity) for pool in registered(client)]


def test_a_pool_is_found_by_name_and_by_uuid(client):
    identity = uuid.uuid4()
    pool = client.register_pool("frames", kind="host", capacity="8MiB", uuid=identity)
    assert snapshot(client) == [("frames", identity, "host", 8 * MiB)]
    assert client.pool("frames") is client.pool(identity) is client.pool(str(identity)) is pool
    with pytest.raises(LookupError, match=r'no pool "farmes".*"frames"'):
        client.pool("farmes")


def test_the_same_settings_give_the_same_pool(client):
    pool = client.register_pool("frames", kind="host", capacity="8MiB", ticket_ttl=5)
    assert client.register_pool("frames", kind="host", capacity=8 * MiB, uuid=str(pool.uuid)) is pool
    assert client.register_pool("frames") is client.register_pool("frames", keep="0 GiB") is pool


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("frames", {"uuid": uuid.UUID(int=2)}, "with uuid"),
        ("other", {"uuid": uuid.UUID(int=1)}, 'belongs to pool "frames"'),
        ("frames", {"capacity": "9MiB"}, "with capacity 8 MiB"),
        ("frames", {"kind": "pinned"}, "with kind host"),
        ("frames", {"backing": "mempool"}, "with backing memfd"),
        ("frames", {"ticket_ttl": 1}, "with ticket_ttl 600"),
        ("frames", {"keep": "1MiB"}, "with keep 0 B"),
        ("host", {"kind": "pinned"}, "with kind host"),
    ],
)
def test_any_difference_is_a_conflict_and_changes_nothing(client, name, settings, cause):
    client.register_pool("frames", kind="host", capacity="8MiB", uuid=uuid.UUID(int=1))
    before = snapshot(client)
    with pytest.raises(ipcmem.SettingsConflict, match=cause) as caught:
        client.register_pool(name, **settings)
    assert isinstance(caught.value, ValueError)
    assert snapshot(client) == before


def test_validation_holds_under_python_O_and_without_a_gpu():
    code = """
import sys, uuid, ipcmem
def outcome(call, *arguments, **settings):
    try:
        call(*arguments, **settings)
    except (ValueError, RuntimeError) as error:
        print(type(error).__name__, "CUDA_ERROR" in str(error) or "driver did not load" in str(error))
with ipcmem.Daemon() as daemon:
    client = ipcmem.connect(daemon.address)
    client.register_pool("a", kind="host")
    outcome(client.register_pool, "a", kind="host", uuid=uuid.uuid4())
    for kind in ("device", "pinned"):
        for backing in (None, "mempool"):
            outcome(client.register_pool, "b", kind=kind, backing=backing)
    outcome(client.pool, "cuda:0")
    outcome(client.pool, "pinned")
    print([pool.name for pool in client.pools()], sys.flags.optimize)
"""
    lines = python(code, env={**NO_GPU, "PYTHONOPTIMIZE": "1"}).stdout.splitlines()
    assert lines == ["SettingsConflict False", *["CudaUnavailable True"] * 6, "['a'] 1"]


@pytest.mark.parametrize(
    ("name", "settings", "named"),
    [
        ("", {}, "name ''"),
        ("a\nb", {}, r"name 'a\\nb'"),
        ("x" * 256, {}, "255 bytes"),
        (7, {}, "not 7"),
        (str(uuid.UUID(int=3)), {}, "reads as a UUID"),
        ("cuda:0", {}, "built-in"),
        ("a", {"kind": "gpu"}, "not 'gpu'"),
        ("a", {"capacity": "lots"}, "capacity 'lots'"),
        ("a", {"capacity": 0}, "capacity 0"),
        ("a", {"capacity": -5}, "capacity -5"),
        ("a", {"capacity": 1.5}, "not 1.5"),
        ("a", {"keep": "some"}, "keep 'some'"),
        ("a", {"keep": -1}, "keep -1"),
        ("a", {"keep": True}, "not True"),
        ("a", {"keep": "2GiB", "capacity": "1GiB"}, "keep 2 GiB is more than the pool's capacity of 1 GiB"),
        ("a", {"keep": "4TiB", "kind": "host"}, "keep 4 TiB is more than"),
        ("a", {"uuid": "nope"}, "uuid 'nope'"),
        ("a", {"kind": "host", "backing": "mempool"}, "for a host pool"),
        ("a", {"kind": "host", "device": 0}, "device is a setting"),
        ("a", {"device": "tpu"}, "device 'tpu'"),
        ("a", {"device": -1}, "device -1"),
        ("a", {"ticket_ttl": -1}, "ticket_ttl"),
        ("a", {"ticket_ttl": float("nan")}, "ticket_ttl"),
    ],
)
def test_a_bad_setting_is_named(client, name, settings, named):
    with pytest.raises((ValueError, TypeError), match=named):
        client.register_pool(name, **settings)
    assert not registered(client)


def test_racing_registrations_agree(client):
    pools = []
    threads = [threading.Thread(target=lambda: pools.append(client.register_pool("a", kind="host"))) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(pools) == 8 and len({pool.uuid for pool in pools}) == 1


def attach_again_and_again(client, attached, stop):
    while not stop.is_set():
        try:
            buffer = client.pool("flicker").zeros(1000)
        except ipcmem.PoolNotFound:
            continue
        buffer.numpy()[:] = 5
        assert buffer.numpy().sum() == 5000
        del buffer
        attached.release()
        stop.wait(0.002)


def test_pools_come_and_go_while_clients_attach(client, children):
    attached, stop = spawn.Semaphore(0), spawn.Event()
    workers = [children.start(attach_again_and_again, client, attached, stop) for _ in range(2)]
    for _ in range(25):
        client.register_pool("flicker", kind="host", capacity=MiB)
        assert attached.acquire(timeout=60)
        while "flicker" in [pool.name for pool in client.pools()]:
            try:
                client.remove_pool("flicker")
            except ipcmem.PoolInUse:
                continue
        while attached.acquire(block=False):
            pass
    stop.set()
    for worker in workers:
        finish(worker)


def test_a_removed_pool_never_allocates_from_the_one_that_takes_its_slot(client):
    old = client.register_pool("old", kind="host", capacity=MiB)
    old.empty(10)
    client.remove_pool(old)
    while True:
        new = client.register_pool("new", kind="host", capacity=MiB)
        if new._info.id % 256 == old._info.id % 256:
            break
        client.remove_pool(new)
    new.empty(10)
    with pytest.raises(ipcmem.PoolNotFound):
        old.empty(10)


def test_more_than_the_machine_has_is_refused_at_the_call(client):
    pool = client.register_pool("huge", kind="host", capacity="4TiB")
    with pytest.raises(ipcmem.PoolExhausted, match="to spare"):
        pool.empty(4000 * GiB)
    assert pool.zeros(100).nbytes == 100


@pytest.fixture
def small_cgroup():
    """A child of this process's own memory cgroup, with a limit of 256 MiB."""
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    mount, limit = ("memory", "memory.limit_in_bytes") if "memory" in groups else ("", "memory.max")
    group = Path("/sys/fs/cgroup", mount, groups.get(mount, "").lstrip("/"), f"ipcmem-test-{os.getpid()}")
    try:
        group.mkdir()
    except OSError as error:
        pytest.skip(f"needs a cgroup of its own: {error}")
    try:
        if not (group / limit).exists():
            pytest.skip("needs the memory controller")
        (group / limit).write_text(str(256 * MiB))
        yield group
    finally:
        group.rmdir()


def test_more_than_the_cgroup_has_is_refused_and_nobody_is_killed(small_cgroup):
    with ipcmem.Daemon() as daemon, audited(daemon.address):
        (small_cgroup / "cgroup.procs").write_text(str(server_of(daemon)))
        client, held = ipcmem.connect(daemon.address), []
        assert client.pool("host").capacity == 128 * MiB
        pool = client.register_pool("greedy", kind="host", capacity="8GiB")
        with pytest.raises(ipcmem.PoolExhausted, match="cgroup"):
            while True:
                held.append(pool.zeros(8 * MiB))
        assert 16 <= len(held) < 32
        held.clear()
        assert client.pool("host").zeros(128 * MiB).nbytes  # the other pool's idle memory makes way


# A machine with room for one large segment. It is slow to give one back, and slower still to refuse the next.
CRAMPED = """
import time, ipcmem
from ipcmem.backing.memfd import Memfd, Memory

create, taken = Memfd.create, []

def create_if_there_is_room(self, size):
    if size < 64 << 20:
        return create(self, size)
    if taken:
        time.sleep(0.4)
        raise ipcmem.PoolExhausted("the machine is full")
    taken.append(memory := create(self, size))
    return Memory(memory.fd, lambda: (time.sleep(0.2), taken.pop().destroy()))

Memfd.create = create_if_there_is_room
"""


def test_memory_that_goes_back_during_a_refusal_is_asked_for_again(start):
    client = start(CRAMPED).client
    first, second = (client.register_pool(name, kind="host", capacity="64MiB") for name in "ab")
    first.zeros(64 * MiB)
    assert second.zeros(64 * MiB).nbytes == 64 * MiB
    assert first.stats().reserved == 0
