import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time

import pytest

import ipcmem
from ipcmem.client.references.base_session import sessions
from tests.support import (
    KiB,
    MiB,
    churn,
    dumps,
    finish,
    holds,
    is_running,
    kill,
    linger,
    pattern,
    receive,
    succeeds,
    wait_until,
)


def check_inherited(pipe, buffers, view):
    pipe.recv()
    pipe.send(all(holds(buffer, seed) for seed, buffer in enumerate(buffers)) and (view == pattern(0)).all())


def test_a_child_holds_what_it_inherited_though_the_parent_drops_it_at_once(host, children):
    buffers = [host.copy_from(pattern(seed)) for seed in range(3000)]
    child, pipe = children.talk(check_inherited, buffers, host.copy_from(pattern(0)).numpy(), method="fork")
    del buffers
    churn(host, count=3100)
    assert host.stats().buffers == 3001
    pipe.send("now")
    assert receive(pipe)
    finish(child)
    wait_until(lambda: host.stats().used == 0)


def drop_everything(buffers):
    buffers.clear()


def test_a_childs_drop_leaves_the_parents_reference(host, children):
    buffers = [host.copy_from(pattern(1))]
    finish(children.start(drop_everything, buffers, method="fork"))
    churn(host)
    assert host.stats().buffers == 1 and holds(buffers[0], 1)


def fork_then_hold_more(pipe, pool):
    inherited = pool.copy_from(pattern(2))
    if not os.fork():
        pipe.recv()
        pipe.send((os.getpid(), holds(inherited, 2)))
        pipe.recv()
        os._exit(0)
    only_mine = pool.empty(MiB)
    pipe.send(only_mine.nbytes)
    linger()


def test_killing_a_parent_returns_what_only_it_held(host, children):
    parent, pipe = children.talk(fork_then_hold_more, host)
    receive(pipe)
    kill(parent)
    wait_until(lambda: host.stats().used == 4 * KiB)
    churn(host)
    pipe.send("check")
    pid, intact = receive(pipe)
    assert intact
    pipe.send("exit")
    wait_until(lambda: not is_running(pid) and host.stats().used == 0)


def close_every_descriptor(pipe, buffer):
    os.closerange(3, pipe.fileno())
    os.closerange(pipe.fileno() + 1, 4096)
    pipe.send("closed")
    pipe.recv()
    pipe.send(holds(buffer, 3))
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_child_that_closes_its_sockets_is_not_dead(host, children):
    _, pipe = children.talk(close_every_descriptor, host.copy_from(pattern(3)), method="fork")
    receive(pipe)
    assert host.stats().buffers == 1
    churn(host)
    pipe.send("now")
    assert receive(pipe)


def check_latest(pipe, latest):
    pipe.recv()
    seed, buffer = latest[0]
    pipe.send(holds(buffer, seed))


def test_forks_race_with_a_thread_that_allocates(host, children):
    latest, stop = [(0, host.copy_from(pattern(0)))], threading.Event()

    def replace():
        seed = 0
        while not stop.is_set():
            seed += 1
            latest[0] = seed, host.copy_from(pattern(seed))

    thread, interval = threading.Thread(target=replace), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        for _ in range(25):
            _, pipe = children.talk(check_latest, latest, method="fork")
            churn(host, count=10)
            pipe.send("now")
            assert receive(pipe)
    finally:
        stop.set()
        thread.join()
        sys.setswitchinterval(interval)


def test_a_child_unmaps_the_segments_that_it_inherited(host, children):
    host.zeros(16 * MiB)
    children.start(linger, method="fork")
    host.trim()
    wait_until(lambda: host.stats().reserved == 0)


def read_without_a_daemon(pipe, pool, buffer):
    with pytest.raises(ipcmem.DaemonUnavailable):
        pool.empty(10)
    pipe.send(holds(buffer, 4))


@pytest.mark.unaudited("it ends its daemon")
def test_a_child_forked_after_the_daemons_death_can_still_read(own_daemon, children):
    pool = ipcmem.connect(own_daemon.address).pool("host")
    buffer = pool.copy_from(pattern(4))
    os.kill(own_daemon.pid, signal.SIGKILL)
    wait_until(lambda: pool._session.dead)
    _, pipe = children.talk(read_without_a_daemon, pool, buffer, method="fork")
    assert receive(pipe)


def test_what_the_child_destroys_before_any_hook_runs_is_not_the_parents_loss(client, host, children):
    """CPython clears the other threads' locals first thing in the child."""
    local, topic, q = threading.local(), client.topic(), client.queue()
    holding, forked, seen = threading.Event(), threading.Event(), []
    q.put("claimed")

    def keep_in_locals():
        local.buffer, local.subscription, local.claim = host.copy_from(pattern(5)), topic.subscribe(), q.claim()
        local.claim.__enter__()
        holding.set()
        forked.wait()
        seen.extend([holds(local.buffer, 5), local.subscription.get(timeout=0)])
        local.claim.__exit__(None, None, None)

    (thread := threading.Thread(target=keep_in_locals)).start()
    holding.wait()
    try:
        finish(children.start(os.getpid, method="fork"))
        assert host.stats().buffers == 1 and q.empty()
        churn(host)
        topic.publish("still subscribed")
    finally:
        forked.set()
        thread.join()
    assert seen == [True, "still subscribed"]


def close_sockets_and_dawdle():
    for session in sessions.values():
        session.link.connection.shutdown(socket.SHUT_WR)
    time.sleep(0.3)


@pytest.mark.parametrize("before_exec", [os.setsid, close_sockets_and_dawdle])
def test_a_child_that_becomes_another_program_holds_nothing(host, before_exec):
    buffer = host.empty(MiB)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, preexec_fn=before_exec) as program:
        del buffer
        wait_until(lambda: host.stats().used == 0)
        assert program.poll() is None


class Forks:
    """While it is pickled. In the child, the pickling then fails."""

    def __reduce__(self):
        if not (child := os.fork()):
            raise ChildProcessError
        return bool, (succeeds(child),)


def test_a_pickle_that_fails_in_a_child_keeps_the_tickets_that_its_parent_had_written(host):
    try:
        data = dumps([host.copy_from(pattern(1)), Forks()])
    except ChildProcessError:
        os._exit(0)
    assert host.stats().in_transit == 1 and churn(host)
    buffer, child_succeeded = pickle.loads(data)
    assert child_succeeded and holds(buffer, 1)
