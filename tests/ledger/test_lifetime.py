"""Who keeps a buffer alive, and what a death, a stop or a stale pickle changes."""

import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import time

import pytest

import ipcmem
from ipcmem import protocol
from ipcmem.protocol import Collect
from tests.support import (
    PATIENCE,
    KiB,
    MiB,
    ask,
    churn,
    cli,
    descriptors,
    dumps,
    finish,
    holds,
    is_stopped,
    kill,
    linger,
    pattern,
    python,
    receive,
    server_of,
    status_of,
    suspend,
    wait_until,
)


def allocate_and_wait(pipe, pool):
    pipe.send(len(held := [pool.zeros(size) for size in (10, 5000, MiB)]))
    linger()
    return held


def test_a_hundred_kills_between_allocating_and_sending_leak_nothing(own_daemon, children):
    pool = ipcmem.connect(own_daemon.address).pool("host")
    pool.zeros(1)
    before = {pid: descriptors(pid) for pid in (own_daemon.pid, server_of(own_daemon))}
    for _ in range(100):
        process, pipe = children.talk(allocate_and_wait, pool, method="fork")
        assert receive(pipe) == 3
        kill(process)
        children.end()
    wait_until(lambda: pool.stats().used == 0)
    wait_until(lambda: all(descriptors(pid) <= count + 4 for pid, count in before.items()))


def connect_and_die(address):
    ipcmem.connect(address)
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_client_killed_right_after_connecting_is_forgotten(own_daemon, children):
    children.start(connect_and_die, own_daemon.address).join()
    wait_until(lambda: json.loads(cli("status", "--json", "--address", own_daemon.address).stdout)["clients"] == 0)


def check_when_told(pipe, buffer, seed):
    buffer.numpy()
    pipe.send("holding")
    pipe.recv()
    pipe.send(holds(buffer, seed))


def test_a_stopped_holder_loses_nothing(client, children):
    pool = client.register_pool("p", kind="host", ticket_ttl=0)
    process, pipe = children.talk(check_when_told, pool.copy_from(pattern(1)), 1)
    receive(pipe)
    suspend(process.pid)
    for _ in range(20):
        churn(pool)
        assert pool.stats().buffers == 1  # each call sweeps
    os.kill(process.pid, signal.SIGCONT)
    pipe.send("now")
    assert receive(pipe)


def hold_much(pipe, pool):
    held = [pool.empty(256 * MiB) for _ in range(8)] + [pool.empty(100) for _ in range(50_000)]
    pipe.send(len(held))
    linger()


def test_others_are_served_while_a_large_holder_is_cleaned_up(client, host, children):
    large = client.register_pool("large", kind="host", capacity="3GiB")
    process, pipe = children.talk(hold_much, large)
    receive(pipe)
    process.kill()
    trimming = threading.Thread(target=lambda: wait_until(lambda: large.trim() >= 0 and not large.stats().reserved))
    trimming.start()
    served = 0
    while trimming.is_alive():
        served += 1
        assert holds(host.copy_from(pattern(served, 64 * served % MiB + 1)), served)
    assert served and large.stats().reserved == 0


def test_a_discarded_pickle_shows_in_ls_and_goes_with_gc(daemon, host):
    ticket = dumps(host.empty(MiB))
    (holder,) = json.loads(cli("ls", "--json", "--address", daemon.address).stdout)["holders"]
    assert (holder["pid"], holder["pickles"], holder["pickled_bytes"]) == (os.getpid(), 1, MiB)
    assert "collected 0" in cli("gc", "--older-than", "10 Min", "--address", daemon.address).stdout
    assert "freed 1 MiB" in cli("gc", "--older-than", "0s", "--address", daemon.address).stdout
    assert host.stats().used == 0
    with pytest.raises(ipcmem.StaleBuffer):
        pickle.loads(ticket).numpy()


def pickle_and_wait(pipe, *pools):
    pipe.send([dumps(pool.copy_from(pattern(2))) for pool in pools])
    linger()


def test_expired_tickets_go_with_the_last_client(own_daemon):
    code = """
import pickle, sys, ipcmem
client = ipcmem.connect(sys.argv[1])
pickle.dumps(client.share([client.register_pool(str(ttl), kind="host", ticket_ttl=ttl).empty(1) for ttl in (0, 600)]))
"""
    python(code, own_daemon.address)
    wait_until(lambda: [pool.stats.buffers for pool in status_of(own_daemon.address).pools[:2]] == [0, 1])
    assert ask(own_daemon.address, Collect(0)).pickles == 1


def test_a_ticket_expires_only_after_its_senders_death_and_in_a_pool_that_is_short(client, children):
    brief, roomy = (client.register_pool(name, kind="host", capacity=8 * KiB, ticket_ttl=0) for name in "ab")
    patient = client.register_pool("patient", kind="host", capacity=4 * KiB)
    living, pipe = children.talk(pickle_and_wait, brief)
    (kept,) = receive(pipe)
    doomed, pipe = children.talk(pickle_and_wait, brief, roomy, patient)
    expired, *waiting = receive(pipe)
    kill(doomed)
    taken = [brief.empty(4 * KiB, timeout=PATIENCE), roomy.empty(4 * KiB)]
    for pool in (brief, patient):
        with pytest.raises(ipcmem.PoolExhausted, match="pickles"):
            pool.empty(4 * KiB, timeout=0.7)  # longer than the daemon's round
    assert living.is_alive() and all(holds(pickle.loads(ticket), 2) for ticket in (kept, *waiting)) and taken
    with pytest.raises(ipcmem.StaleBuffer, match="expires"):
        pickle.loads(expired).numpy()


def test_one_pickle_loads_many_times_from_many_threads(host):
    buffer = host.copy_from(pattern(3))
    ticket, results = dumps(buffer), []

    def load_twice():
        for _ in range(300):
            first, second = pickle.loads(ticket), pickle.loads(dumps(pickle.loads(ticket)))
            del first
            churn(host, count=2)
            results.append(holds(second, 3))

    threads = [threading.Thread(target=load_twice) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [True] * 2400
    assert host.stats().buffers == 1 and holds(buffer, 3)


def test_a_fanned_out_block_waits_for_its_slowest_reader(client, children):
    pool = client.register_pool("one block", kind="host", capacity=4 * KiB)
    buffer = pool.copy_from(pattern(4))
    readers = [children.talk(check_when_told, buffer, 4) for _ in range(3)]
    del buffer
    for process, pipe in readers:
        receive(pipe)
        with pytest.raises(ipcmem.PoolExhausted):
            pool.zeros(4 * KiB)
        pipe.send("now")
        assert receive(pipe)
        finish(process)
    assert pool.zeros(4 * KiB, timeout=60).nbytes == 4 * KiB


def test_a_used_pickle_never_gives_the_blocks_next_life(client):
    pool = client.register_pool("one block", kind="host", capacity=4 * KiB)
    ticket = dumps(pool.empty(4 * KiB))
    address = pickle.loads(ticket).ptr
    successor = pool.copy_from(pattern(5))
    assert successor.ptr == address
    with pytest.raises(ipcmem.StaleBuffer):
        pickle.loads(ticket).numpy()
    assert holds(successor, 5)


def test_a_used_pickle_that_is_loaded_again_does_not_use_up_a_later_one(host):
    buffer, used = host.empty(1), []
    for _ in range(2000):  # so that later tickets are written where these were
        used.append(dumps(buffer))
        pickle.loads(used[-1])
    later = [dumps(buffer) for _ in range(600)]
    for data in used:
        pickle.loads(data)
    assert host.stats().in_transit == len(later)
    for data in later:
        pickle.loads(data)


# Once the file exists, the server stops itself in a sweep's second look, when that has read every record.
STOPS_BEFORE_FREEING = """
import itertools, os, signal
from ipcmem.server.sweep import sweeper

Sweep = sweeper.Sweep

def stopping_sweep(ledger, pages, note_doomed):
    looks = itertools.count(1)
    def pages_and_stop():
        yield from pages()
        if next(looks) == 2 and os.path.exists({path!r}):
            os.unlink({path!r})
            os.kill(os.getpid(), signal.SIGSTOP)
    return Sweep(ledger, pages_and_stop, note_doomed)

sweeper.Sweep = stopping_sweep
"""


def test_a_reference_that_comes_as_the_sweep_is_about_to_free_its_block_keeps_it(start, tmp_path, children):
    target = start(STOPS_BEFORE_FREEING.format(path=str(tmp_path / "stop")))
    pool, server = target.client.pool("host"), target.pid
    used = dumps(pool.copy_from(pattern(1)))
    holder, pipe = children.talk(check_when_told, pickle.loads(used), 1, method="fork")
    receive(pipe)
    (tmp_path / "stop").touch()
    kill(holder)
    try:
        wait_until(lambda: is_stopped(server))
        buffer = pickle.loads(used)
    finally:
        os.kill(server, signal.SIGCONT)
    assert pool.stats().buffers == 1 and churn(pool) and holds(buffer, 1)


@pytest.mark.parametrize(("capacity", "reserved"), [(64 * MiB, 32 * MiB), (16 * MiB, 16 * MiB)])
def test_a_pool_that_was_short_grows_even_if_a_block_is_freed_meanwhile(client, capacity, reserved):
    pool = client.register_pool("p", kind="host", capacity=capacity)
    pool.empty(16 * MiB)  # as if it were dropped while the request below is on its way
    assert client._session.link.call(protocol.MakeRoom(pool._info.id, 16 * MiB, False)).found
    assert pool.stats().reserved == reserved


def test_the_steady_state_needs_no_daemon(own_daemon, children):
    pool = ipcmem.connect(own_daemon.address).pool("host")
    _, pipe = children.talk(echo_copies, pool)

    def hop(seed):
        pipe.send(pool.copy_from(pattern(seed)))
        assert holds(receive(pipe), seed)

    hop(0)
    server, before = server_of(own_daemon), descriptors()
    os.kill(server, signal.SIGSTOP)
    try:
        wait_until(lambda: is_stopped(server))
        for seed in range(2000):
            hop(seed)
    finally:
        os.kill(server, signal.SIGCONT)
    assert descriptors() <= before


def echo_copies(pipe, pool):
    while True:
        pipe.send(pool.copy_from(pipe.recv()))


def test_ctrl_c_leaks_no_reference(daemon):
    code = """
import pickle, signal, sys, ipcmem
from multiprocessing.reduction import ForkingPickler
pool = ipcmem.connect(sys.argv[1]).pool("host")
kept = pool.zeros(100)
ticket = bytes(ForkingPickler.dumps(kept))
pickle.loads(ticket)
signal.signal(signal.SIGALRM, signal.default_int_handler)
for _ in range(1000):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.0002)
        while True:
            pool.zeros(100).numpy()
            pickle.loads(ticket).numpy()
    except KeyboardInterrupt:
        pass
del kept
print(pool.stats().used)
"""
    done = subprocess.run([sys.executable, "-c", code, daemon.address], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("0\n", "")


def wait_for_room(pool, outcome):
    try:
        pool.empty(MiB, timeout=None)
    except ipcmem.DaemonUnavailable as error:
        outcome.append(error)


@pytest.mark.unaudited("it ends its daemon")
def test_held_buffers_outlive_the_daemon_and_waits_end(own_daemon):
    pool = ipcmem.connect(own_daemon.address).register_pool("p", kind="host", capacity=MiB)
    buffer, outcome = pool.copy_from(pattern(6, MiB)), []
    waiter = threading.Thread(target=wait_for_room, args=(pool, outcome))
    waiter.start()
    time.sleep(0.05)  # either order must work; this makes the harder one likely
    os.kill(own_daemon.pid, signal.SIGKILL)
    waiter.join()
    assert len(outcome) == 1
    with pytest.raises(ConnectionError, match="has stopped"):
        pool.stats()
    assert holds(buffer, 6) and holds(pickle.loads(dumps(buffer)), 6)

    address = f"{buffer.ptr:x}-"
    del buffer
    wait_until(lambda: not any(line.startswith(address) and "segment" in line for line in own_mappings()))


def own_mappings():
    with open("/proc/self/maps") as lines:
        return list(lines)


def test_a_session_whose_background_thread_fails_is_dead_and_says_why():
    code = """
import threading, ipcmem
with ipcmem.Daemon() as daemon:
    client = ipcmem.connect(daemon.address)
    q, spare, kept = client.queue(), client.register_pool("p", kind="host"), client.pool("host").copy_from([7])
    spare.zeros(1)
    client._session.segments.unmap = lambda segment: 1 / 0
    threading.Thread(target=spare.trim, daemon=True).start()
    try:
        q.get()
    except ipcmem.DaemonUnavailable as error:
        print(error, kept.numpy())
"""
    done = python(code)
    assert "background thread failed" in done.stdout and "ZeroDivisionError" in done.stderr and "[7]" in done.stdout
