"""Memory follows use, on a real daemon. test_growth.py has the policy's finer points."""

import collections
import json
import os
import pickle
import random
import re
import signal
from pathlib import Path

import numpy as np
import pytest

import ipcmem
from ipcmem import protocol
from ipcmem.backing.memfd import Memfd
from ipcmem.client.store import Store
from ipcmem.settings.sizes import parse_size
from tests.gpu import kernels
from tests.support import (
    KiB,
    MiB,
    cli,
    dumps,
    fill,
    finish,
    holds,
    linger,
    pattern,
    receive,
    spawn,
    start_lending,
    suspend,
    wait_until,
)

IMPATIENT = "from ipcmem.server.allocator import arena; arena.IDLE_SECONDS = 0.5\n"

# The host's segments then behave as pinned and device ones do: they go back whole, once everyone has unmapped them.
WHOLE = "from ipcmem.backing import memfd; memfd.punch = lambda *_: False\n"

# The segments of all pools must fit into 200 MiB.
CRAMPED = """
import ipcmem
from ipcmem.backing.memfd import Memfd, Memory

create, taken = Memfd.create, {}

def create_if_there_is_room(self, size):
    if size > self.room():
        raise ipcmem.PoolExhausted("the machine is full")
    taken[fd := (memory := create(self, size)).fd] = size
    return Memory(fd, lambda: (taken.pop(fd), memory.destroy()))

Memfd.create, Memfd.room = create_if_there_is_room, lambda self: (200 << 20) - sum(taken.values())
"""

on_gpu = [pytest.param(kind, marks=pytest.mark.gpu) for kind in ("pinned", "device")]
every_kind = pytest.mark.parametrize("kind", ["host", "host, whole", *on_gpu])


@pytest.fixture
def start_for(start, kind):
    """Starts a daemon for that kind of pool, and returns a function that registers one."""

    def start_for(setup=""):
        client = start(setup + WHOLE * ("whole" in kind), gpu="host" not in kind).client
        return lambda name="p", **settings: client.register_pool(name, kind=kind.partition(",")[0], **settings)

    return start_for


def host_pages(pid):
    """The bytes that a process has mapped of segments, and that are in memory."""
    regions = re.findall(r"ipcmem-segment.*?^Rss: +(\d+)", Path(f"/proc/{pid}/smaps").read_text(), re.S | re.M)
    return sum(map(int, regions)) * KiB


def allocated(buffer):
    """The bytes that the buffer's segment takes from the machine."""
    with buffer.allocation_handle() as handle:
        return os.fstat(handle.fd).st_blocks * 512


def needs_holes(pool):
    memory = Memfd("host", None).create(4 * KiB)
    memory.destroy()
    if memory.punch is None:
        pytest.skip("this kernel makes no holes in a memfd")
    return pool


def stop(process):
    suspend(process.pid)


def produce(pool, seed, sizes, live):
    held, rng = collections.deque(), random.Random(seed)
    for number in range(150):
        size = rng.randrange(*sizes)
        with live.get_lock():
            live[0] += size
            live[1] = max(live)
        held.append((pool.copy_from(np.broadcast_to(np.uint8(number), size)), number))
        if len(held) > 4:
            buffer, value = held.popleft()
            assert (buffer.copy_to_host() == value).all()
            size = buffer.nbytes
            del buffer
            ipcmem.synchronize()
            with live.get_lock():
                live[0] -= size


@every_kind
def test_several_producers_of_varying_sizes_stay_within_the_bound(start_for, children):
    pool, live, most = start_for()(), spawn.Array("q", 2), 0
    ranges = [(KiB, 200 * KiB), (MiB, 4 * MiB), (MiB, 12 * MiB)]
    producers = [children.start(produce, pool, seed, sizes, live) for seed, sizes in enumerate(ranges)]
    while any(process.is_alive() for process in producers):
        most = max(most, pool.stats().reserved)
        producers[-1].join(0.01)
    for process in producers:
        finish(process)
    assert 0 < most <= 2 * live[1] + 64 * MiB


def test_a_loan_counts_and_travels_as_its_own_size_and_its_tail_serves_others(make_pool):
    pool = make_pool(capacity=256 * KiB)
    start_lending(pool, 32 * KiB)
    loan = pool.copy_from(pattern(1, 9 * KiB))
    wait_until(lambda: pool.stats().used == 9 * KiB)
    others = fill(lambda seed: pool.copy_from(pattern(seed, KiB)))
    assert len(others) == 247 and holds(loan, 1)
    for seed, other in enumerate(others):
        assert holds(other, seed)
        if pool.kind != "device":  # the loan's addresses end where it does
            assert holds(pickle.loads(dumps(ipcmem.buffer_of(other.numpy()))), seed)
    del loan, other
    assert len(fill(lambda seed: pool.zeros(KiB))) == 9
    assert all(holds(other, seed) for seed, other in enumerate(others))


def touch_and_wait(pipe, pool, size, count):
    buffers = [pool.zeros(size) for _ in range(count)]
    pipe.send("holding")
    pipe.recv()
    buffers.clear()
    ipcmem.synchronize()
    pipe.send("dropped")
    pipe.send(holds(pipe.recv(), 1))
    linger()


def idle_peer(children, pool, size, count=1):
    """A process that has mapped so much of the pool, holds none of it, and will check the buffer that it is sent."""
    process, pipe = children.talk(touch_and_wait, pool, size, count)
    receive(pipe)
    pipe.send("drop")
    receive(pipe)
    return process, pipe


@every_kind
def test_idle_memory_goes_back_from_a_process_that_makes_no_call(start_for, children, kind):
    pool = start_for(IMPATIENT)()
    process, pipe = children.talk(touch_and_wait, pool, 16 * MiB, 16)
    receive(pipe)
    assert pool.stats().reserved >= 256 * MiB and (kind == "device" or host_pages(process.pid) >= 256 * MiB)
    pipe.send("drop")
    receive(pipe)
    wait_until(
        lambda: not pool.stats().reserved and "ipcmem-segment" not in Path(f"/proc/{process.pid}/maps").read_text()
    )
    pipe.send(pool.copy_from(pattern(1, 16 * MiB)))
    assert receive(pipe)


def test_the_pages_around_a_survivor_go_back_and_a_newcomer_does_not_bring_them_back(start, children):
    pool = needs_holes(start(IMPATIENT).client.pool("host"))
    pool.empty(64 * MiB)
    kept = pool.copy_from(pattern(1, 5 * MiB))
    wait_until(lambda: pool.stats().reserved == 5 * MiB == allocated(kept))
    _, pipe = idle_peer(children, pool, 0, 0)
    pipe.send(kept)
    assert receive(pipe) and allocated(kept) == 5 * MiB


@pytest.mark.gpu
def test_copies_from_the_gpu_arrive_in_host_segments_that_have_or_would_get_holes(start, torch):
    client = start(IMPATIENT, gpu=True).client
    sent = torch.arange(5 * MiB, device="cuda").byte()
    for name, holes_first in (("early", True), ("late", False)):
        pool = needs_holes(client.register_pool(name, kind="host", capacity="64MiB"))
        queue = client.queue(pool=pool)
        pool.empty(64 * MiB)
        queue.put(np.ones(5 * MiB, "uint8") if holes_first else sent)
        kept = queue.get()
        witness = client.register_pool(f"{name} witness", kind="host")
        witness.empty(MiB)
        wait_until(lambda witness=witness: not witness.stats().reserved)
        if holes_first:
            wait_until(lambda pool=pool: pool.stats().reserved == 5 * MiB)
            del kept
            queue.put(sent)
            kept = queue.get()
        assert torch.equal(kept, sent.cpu())
        assert allocated(ipcmem.buffer_of(kept)) == pool.stats().reserved == (5 if holes_first else 64) * MiB


@pytest.mark.parametrize("source", ["python", "flag", "file"])
def test_the_amount_to_keep_stays_until_a_trim(start, source, tmp_path):
    (tmp_path / "file").write_text('[[pool]]\nname = "p"\nkind = "host"\nkeep = "64 MiB"\n')
    options = {"python": [], "flag": ["--pool", "name=p,kind=host,keep=64m"], "file": ["--config", tmp_path / "file"]}
    target = start(IMPATIENT, *options[source])
    pool = target.client.register_pool("p", kind="host", keep="64MiB" if source == "python" else None)
    assert len([pool.empty(16 * MiB) for _ in range(8)]) == 8
    wait_until(lambda: pool.stats().reserved <= 64 * MiB)
    target.client.pool("host").empty(MiB)
    wait_until(lambda: not target.client.pool("host").stats().reserved)
    (shown,) = (
        p for p in json.loads(cli("status", "--json", "--address", target.address).stdout)["pools"] if p["keep"]
    )
    assert shown["keep"] == pool.stats().reserved == 64 * MiB == pool.trim()


def test_a_reserved_pool_keeps_all_unless_it_is_told_less(start):
    flags = [f"--pool=kind=host,capacity=64MiB,reserve=true,{rest}" for rest in ("name=a", "name=b,keep=0")]
    client = start(IMPATIENT, *flags).client
    wait_until(lambda: not client.pool("b").stats().reserved)
    assert client.register_pool("a", keep="64MiB").stats().reserved == 64 * MiB


def test_the_memory_behind_messages_shrinks_after_a_burst(start):
    client = start(IMPATIENT).client
    queue, messages = client.queue(maxsize=100), client.pool(protocol.MESSAGE_POOL)
    for number in range(100):
        queue.put(bytes(30_000 * number))
    assert messages.stats().reserved > 128 * MiB
    assert [len(queue.get()) for _ in range(100)] == [30_000 * number for number in range(100)]
    wait_until(lambda: messages.stats().reserved <= 8 * MiB)


@every_kind
def test_a_model_that_is_replaced_again_and_again_takes_two_copies(start_for, kind):
    pool = start_for()()
    store, weights = Store(pool._session), [np.zeros(MiB, "uint8") for _ in range(48)]
    if kind == "device":
        torch = pytest.importorskip("torch")
        weights = [torch.from_numpy(array).cuda() for array in weights]
    for _ in range(12):
        if kind == "device":
            kernels.sleep(0.025)  # the GPU falls behind
        for array in weights:
            array += 1
        store.put("model", weights, pool=pool)
        assert pool.stats().reserved <= 2 * 48 * MiB
    assert all(int(array[-1]) == 12 for array in store.pop("model"))


@every_kind
@pytest.mark.parametrize("size", [8 * MiB, 256 * MiB])
def test_a_stopped_process_that_holds_nothing_blocks_nobody(start_for, children, size):
    pool = start_for()(capacity="256MiB")
    process, pipe = idle_peer(children, pool, size)
    stop(process)
    pool.trim()
    whole = pool.zeros(250 * MiB)
    os.kill(process.pid, signal.SIGCONT)
    wait_until(lambda: pool.stats().reserved == 256 * MiB)
    del whole
    pipe.send(pool.copy_from(pattern(1, 8 * MiB)))
    assert receive(pipe)


def test_a_segment_that_goes_back_whole_stays_reserved_until_a_stopped_process_has_unmapped_it(start, children):
    pool = start(WHOLE).client.pool("host")
    process, _pipe = idle_peer(children, pool, 16 * MiB)
    stop(process)
    assert pool.trim() == 0 and pool.stats().reserved == 16 * MiB
    os.kill(process.pid, signal.SIGCONT)
    wait_until(lambda: pool.stats().reserved == 0)


def test_a_host_segment_goes_back_from_under_a_stopped_process(host, children):
    process, _pipe = idle_peer(children, needs_holes(host), 16 * MiB)
    stop(process)
    assert host_pages(process.pid) == 16 * MiB == host.trim()
    assert host_pages(process.pid) == host.stats().reserved == 0


def test_a_full_machine_uses_again_what_a_stopped_process_has_mapped(start, children):
    client = start(CRAMPED).client
    first, second = (client.register_pool(name, kind="host") for name in "ab")
    process, pipe = idle_peer(children, first, 160 * MiB)
    stop(process)
    kept = second.copy_from(pattern(1, 100 * MiB))
    assert (first.stats().reserved, second.stats().reserved) == (0, 160 * MiB)
    pipe.send(kept[: 4 * KiB])
    os.kill(process.pid, signal.SIGCONT)
    assert receive(pipe) and holds(kept, 1)


def test_a_full_machine_takes_back_even_what_pools_were_to_keep(start):
    client = start(CRAMPED).client
    pools = [client.register_pool(name, kind="host", keep="1GiB") for name in "abc"]
    kept = pools[0].empty(32 * MiB), [pool.empty(48 * MiB).nbytes for pool in pools]
    assert pools[2].empty(160 * MiB).nbytes
    with pytest.raises(ipcmem.PoolExhausted, match=r"machine is full.* 0 B is idle.* would fit is 160 MiB"):
        pools[0].empty(180 * MiB)
    assert [pool.stats().reserved for pool in pools] == [kept[0].nbytes, 0, 0]


@pytest.mark.gpu
def test_a_gpus_refusal_takes_back_idle_memory_and_names_a_size_that_is_free(client, device):
    pool = client.register_pool("huge", capacity="4TiB")
    device.empty(64 * MiB)
    with pytest.raises(ipcmem.PoolExhausted, match="out of memory") as caught:
        pool.empty(1 << 40)
    largest = parse_size(re.search(r"would fit is (.*?B)", str(caught.value))[1])
    assert 64 * MiB < largest <= device.capacity
    assert device.stats().reserved == 0


# The promise of a block to another client lapses just after it has stood in the way.
SLOW_TO_REFUSE = """
import time
from ipcmem.server.allocator.arena import Arena

merge, Arena.merge_anywhere = Arena.merge_anywhere, lambda *arguments: (merge(*arguments), time.sleep(1.1))
"""


def test_a_block_that_its_client_never_took_does_not_cause_a_refusal(start):
    client = start(SLOW_TO_REFUSE).client
    pool = client.register_pool("p", kind="host", capacity="64MiB")
    assert client._session.link.call(protocol.MakeRoom(pool._info.id, 48 * MiB, False)).found
    assert pool.empty(32 * MiB).nbytes


@every_kind
def test_a_refusal_says_what_is_live_what_is_idle_and_what_would_fit(start_for):
    pool = start_for()(capacity="8MiB")
    held = [pool.empty(MiB) for _ in range(8)]
    held = sorted(held, key=lambda buffer: buffer.ptr)[::3]
    with pytest.raises(ipcmem.PoolExhausted, match=r"live buffers have 3 MiB of 8 MiB.* 5 MiB is idle") as caught:
        pool.empty(6 * MiB)
    largest = parse_size(re.search(r"largest size that would fit is (.*?B)", str(caught.value))[1])
    with pytest.raises(ipcmem.PoolExhausted):
        pool.empty(largest + 1)
    assert largest >= 2 * MiB and pool.empty(largest).nbytes


@pytest.mark.gpu
def test_giving_back_pinned_memory_does_not_hold_launches_up_behind_a_long_kernel(start, torch):
    client = start(IMPATIENT, gpu=True).client
    pinned, stream = client.pool("pinned"), kernels.side_stream()
    target, total = client.pool("cuda:0").empty(KiB, stream=stream), torch.zeros(1, device="cuda") + 1
    assert total.item() == 1  # the first read allocates pinned memory of torch's own
    buffer = pinned.zeros(16 * MiB, stream=torch.cuda.current_stream())
    kernels.fill_late(target, 1, 4, stream)
    del buffer
    wait_until(lambda: pinned._session.segments._retired)
    assert not pinned.trim() and (total + 1).item() == 2 and kernels.is_busy(stream)
    wait_until(lambda: not pinned.stats().reserved)
